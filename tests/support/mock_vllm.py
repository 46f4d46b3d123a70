"""A stand-in for vLLM: its module names and signatures, with plain PyTorch behind them."""

import sys
import textwrap
from collections import Counter

import torch

_WRITE = (
    "(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor k_scale, Tensor v_scale{}) -> ()"
)
_ROTARY = (
    "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox{}) -> ()"
)
_NEWER_ROTARY = _ROTARY.format(", int rope_dim_offset=0, bool inverse=False")
_PENALTIES = "(Tensor! logits, Tensor prompt_mask, Tensor output_mask, Tensor penalties) -> ()"

SCHEMAS = {
    "0.32": {"_C::rotary_embedding": _NEWER_ROTARY},
    "0.36": {
        "_C::apply_repetition_penalties_": _PENALTIES,
        "_C::rotary_embedding": _NEWER_ROTARY,
        "_C_cache_ops::reshape_and_cache": _WRITE.format(", bool interleaved_v=False"),
        "_C_cache_ops::reshape_and_cache_flash": _WRITE.format(""),
        "_C_cache_ops::swap_blocks": (
            "(Tensor src, Tensor! dst, int block_size_in_bytes, Tensor block_mapping) -> ()"
        ),
    },
}

_SOURCES = {
    "__init__": "__version__ = RELEASE",
    "platforms": """
        import torch
        import mock_vllm

        class current_platform:
            device_type = "cpu"

            def is_cpu():
                return False  # it has no model runner to record

            def fp8_dtype():
                return torch.float8_e4m3fn

        current_platform.import_kernels = mock_vllm.current.load_extension
    """,
    "_custom_ops": """
        import torch
        import mock_vllm
        mock_vllm.current.load_extension()

        def apply_repetition_penalties(logits, prompt_mask, output_mask, repetition_penalties):
            mock_vllm.current.ran["apply_repetition_penalties"] += 1

        def scaled_fp8_quant(input, scale=None, num_token_padding=None, scale_ub=None,
                             use_per_token_if_dynamic=False, output=None):
            mock_vllm.current.ran["scaled_fp8_quant"] += 1
            scale = input.abs().max().view(1) / 448 if scale is None else scale
            output = input.new_full((num_token_padding or len(input), input.shape[1]), 7)
            output[: len(input)] = input / scale
            return output.to(torch.float8_e4m3fn), scale
    """,
    "config": """
        class VllmConfig:
            if RELEASE == "0.36":
                def compile_factors(self):
                    return {"model": "0123456789"}
            else:
                def compute_hash(self):
                    return "0123456789"
    """,
    "model_executor/layers/activation": """
        import torch
        import mock_vllm

        class CustomOp(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self._forward_method = self.forward_native

            def forward(self, *arguments, **keywords):
                if not torch.compiler.is_compiling():
                    mock_vllm.current.ran[type(self).__name__] += 1
                return self._forward_method(*arguments, **keywords)

        class SiluAndMul(CustomOp):
            @staticmethod
            def forward_native(x):
                gate, up = x.chunk(2, -1)
                return torch.nn.functional.silu(gate) * up

        class GeluAndMul(CustomOp):
            approximate = "tanh"

            def forward_native(self, x):
                gate, up = x.chunk(2, -1)
                return torch.nn.functional.gelu(gate, approximate=self.approximate) * up

        class MulAndSilu(CustomOp):
            def forward_native(self, x, bias):
                pass
    """,
    "v1/worker/gpu/sample/min_p": """
        def apply_min_p(logits, expanded_idx_mapping, min_p):
            pass
    """,
    "v1/worker/gpu/sample/penalties": """
        def apply_penalties(logits, expanded_idx_mapping, token_ids, expanded_local_pos,
                            repetition_penalty, frequency_penalty, presence_penalty,
                            prompt_bin_mask, output_bin_counts):
            pass
    """,
    "model_executor/layers/utils": """
        import mock_vllm

        def apply_penalties(logits, prompt_tokens_tensor, output_tokens_tensor,
                            presence_penalties, frequency_penalties, repetition_penalties):
            mock_vllm.current.ran["apply_penalties"] += 1
            return logits
    """,
    "v1/sample/ops/topk_topp_sampler": """
        import torch
        import mock_vllm

        def apply_top_k_top_p(TOP_K_PARAMETERS):
            # Like vLLM's sort, this keeps every tie and returns a new tensor.
            mock_vllm.current.ran["apply_top_k_top_p"] += 1
            cut = logits.sort(descending=True).values.gather(1, k.long()[:, None] - 1)
            return logits.masked_fill(logits < cut, -torch.inf)

        class Sampler(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.apply_top_k_top_p = apply_top_k_top_p

            def forward(self, logits, k):
                return self.apply_top_k_top_p(logits, k, None)
    """,
    "v1/sample/rejection_sampler": """
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
    """,
    "v1/worker/utils": """
        def copy_kv_cache_blocks_inplace(kv_caches, num_blocks, kv_cache_block_copies):
            pass
    """,
    "exceptions": """
        class VLLMValidationError(Exception):
            pass
    """,
    "v1/engine/input_processor": """
        class InputProcessor:
            def process_inputs(self, request):
                return request
    """,
    "v1/engine/async_llm": """
        class AsyncLLM:
            def shutdown(self):
                pass
    """,
    "v1/worker/worker_base": """
        class WorkerBase:
            compile_or_warm_up_model = load_model = shutdown = None

        class WorkerWrapperBase:
            def __init__(self, worker):
                self.worker = worker

            def __getattr__(self, name):
                return getattr(self.worker, name)
    """,
}

current = None


class MockVllm:
    """Importable as `vllm` from `folder`. `ran` counts the calls that reach its own code."""

    def __init__(self, folder, release, schemas=None, top_k_parameters=None):
        global current
        current = self
        self.schemas = SCHEMAS[release] if schemas is None else schemas
        self.ran = Counter()
        self.kernels = {}  # what a dispatcher op does besides counting
        self._libraries = []
        usual = "logits, k, p" + ", has_topp_only_rows=True" * (release == "0.36")
        for name, source in _SOURCES.items():
            source = textwrap.dedent(source).replace("RELEASE", repr(release))
            path = folder / "vllm" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            source = source.replace("import mock_vllm", f"import {__name__} as mock_vllm")
            path.write_text(source.replace("TOP_K_PARAMETERS", top_k_parameters or usual))

    def load_extension(self):
        if self._libraries:
            return
        for target, schema in self.schemas.items():
            namespace, name = target.split("::")
            library = torch.library.Library(namespace, "FRAGMENT")
            library.define(name + schema)

            def kernel(*arguments, target=target):
                self.ran[target] += 1
                self.kernels.get(target, lambda *_: None)(*arguments)

            # Through the C++ object, as a real extension goes: torch.library keeps no record then.
            library.m.impl(name, "CPU", kernel, False)
            self._libraries.append(library)

    def remove(self):
        for library in self._libraries:
            library._destroy()
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]
