"""Real models' sizes, for benchmark shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from flagops.cases.description import Shape


@dataclass(frozen=True)
class Model:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int


MODELS = {
    "SmolLM2-135M": Model(49152, 576, 1536, 9, 3, 64, 30),
    "Llama-3-8B": Model(128256, 4096, 14336, 32, 8, 128, 32),
    "Qwen3-8B": Model(151936, 4096, 12288, 32, 8, 128, 36),
    # Its attention is latent: these are the rotary part's heads.
    "DeepSeek-V3": Model(129280, 7168, 18432, 128, 1, 64, 61),
}


def at_sizes(
    shape: Callable[[Model], Shape], sizes: Mapping[str, Sequence[int]], note: str = ""
) -> dict[str, Shape]:
    """Benchmark shapes: for each named model, `shape(model)` at each number of tokens."""
    return {
        f"{name}{note and ' ' + note}, {tokens} token{'s' * (tokens != 1)}": {
            "tokens": tokens,
            **shape(MODELS[name]),
        }
        for name, counts in sizes.items()
        for tokens in counts
    }
