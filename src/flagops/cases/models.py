"""Real models' sizes, for benchmark shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    activation: str = "silu"  # as transformers names it
    gated: bool = True
    clamps: bool = False  # the activation's inputs
    rotary_dim: int = 0  # if only a part of each head turns
    multimodal_rotary: bool = False
    latent: int = 0  # the width of latent attention's cache, without the rotary part
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    expert_groups: int = 1
    kept_groups: int = 1


MODELS = {
    "SmolLM2-135M": Model(49152, 576, 1536, 9, 3, 64, 30),
    "Llama-3-8B": Model(128256, 4096, 14336, 32, 8, 128, 32),
    "Qwen3-8B": Model(151936, 4096, 12288, 32, 8, 128, 36),
    # Its attention is latent: these are the rotary part's heads.
    "DeepSeek-V3": Model(
        *(129280, 7168, 18432, 128, 1, 64, 61),
        latent=512,
        experts=256,
        top_k=8,
        expert_width=2048,
        expert_groups=8,
        kept_groups=4,
    ),
    "Qwen3-30B-A3B": Model(
        151936, 2048, 6144, 32, 4, 128, 48, experts=128, top_k=8, expert_width=768
    ),
}


class Sized(dict[str, Any]):
    """A benchmark shape that can be remade for another model, by `flagops tune --model`."""

    # By label: none if that model cannot use the op, and several if its layers differ.
    for_model: Callable[[Model], Mapping[str, Shape]]


def _label(tokens: int, *words: str) -> str:
    return f"{' '.join(filter(None, words))}, {tokens} {'token' if tokens == 1 else 'tokens'}"


def sized(shape: Shape, for_model: Callable[[Model], Mapping[str, Shape]]) -> Shape:
    made = Sized(shape)
    made.for_model = for_model
    return made


def at_sizes(
    shape: Callable[[Model], Shape],
    sizes: Mapping[str, Sequence[int]],
    note: str = "",
    *,
    needs: Callable[[Model], object] = lambda model: True,
    layers: Callable[[Model, int], Mapping[str, Shape]] = lambda model, tokens: {"": {}},
) -> dict[str, Shape]:
    """Benchmark shapes: for each named model, `shape(model)` at each number of tokens.

    A user's model gets them if it meets `needs`: once for each of `layers`, with its changes.
    """

    def for_model(tokens: int, model: Model) -> dict[str, Shape]:
        return {
            _label(tokens, "model", note, layer): {"tokens": tokens, **shape(model), **changes}
            for layer, changes in (layers(model, tokens) if needs(model) else {}).items()
        }

    return {
        _label(tokens, name, note): sized(
            {"tokens": tokens, **shape(MODELS[name])}, partial(for_model, tokens)
        )
        for name, counts in sizes.items()
        for tokens in counts
    }
