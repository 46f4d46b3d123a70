"""Code that a user's registry file may name by the place that it had in the first release."""

# Modules of flagops.kernels, and where in flagops each is now.
_MODULES = {
    "activation": "kernels.activation.activations",
    "activation_cases": "kernels.activation.cases",
    "attention": "kernels.attention.paged",
    "attention_cases": "kernels.attention.cases",
    "attention_mass": "kernels.scoring.mass",
    "attention_merge": "kernels.attention.merge",
    "block_copy": "kernels.cache.block_copy",
    "block_copy_cases": "kernels.cache.cases",
    "cache_write": "kernels.cache.write",
    "cache_write_cases": "kernels.cache.cases",
    "cases": "cases",
    "compare": "cases.compare",
    "draw": "kernels.sampling.draw",
    "draw_cases": "kernels.sampling.cases",
    "group_quantisation": "kernels.quantisation.grouped",
    "key_similarity": "kernels.scoring.similarity",
    "latent_cache": "kernels.cache.latent",
    "latent_cache_cases": "kernels.cache.cases",
    "moe": "kernels.moe.routing",
    "moe_cases": "kernels.moe.cases",
    "norm": "kernels.norm.rms",
    "norm_cases": "kernels.norm.cases",
    "packed_penalties": "kernels.sampling.packed_penalties",
    "peer_adapters": "bench.peers.gpu_libraries",
    "penalties": "kernels.sampling.penalties",
    "penalties_cases": "kernels.sampling.cases",
    "pooling": "kernels.scoring.pooling",
    "qk_norm_rope": "kernels.norm.qk_norm_rope",
    "quantisation": "kernels.quantisation.scaled",
    "quantisation_cases": "kernels.quantisation.cases",
    "rotary": "kernels.rotary.rotation",
    "rotary_cases": "kernels.rotary.cases",
    "scoring_cases": "kernels.scoring.cases",
    "shortlist": "kernels.sampling.shortlist",
    "top_k_top_p": "kernels.sampling.top_k_top_p",
    "top_k_top_p_cases": "kernels.sampling.cases",
    "vllm_adapters": "vllm.adapters",
    "vllm_layers": "vllm.layer_adapters",
    "vllm_peers": "bench.peers.vllm",
}
_NAMES = {
    "flagops.kernels.peer_adapters:contiguous_sdpa": "flagops.bench.peers.sdpa:contiguous_sdpa"
}


def current(name: str) -> str:
    """A `module:attribute` name as it is today."""
    module, _, attribute = name.partition(":")
    package, _, stem = module.rpartition(".")
    if package == "flagops.kernels" and stem in _MODULES:
        return _NAMES.get(name, f"flagops.{_MODULES[stem]}:{attribute}")
    return name
