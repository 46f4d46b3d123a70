"""Cases for the block copies. `tokens` counts the slots of the copied blocks."""

from flagops.kernels.cases import Arguments, Cases, Inputs, Model, Shape, at_sizes


def _copy(
    inputs: Inputs,
    tokens: int,
    kv_heads: int,
    head_size: int,
    layers: int = 2,
    block_size: int = 16,
) -> Arguments:
    pairs = -(-tokens // block_size)
    shape = (2 * pairs + 1, block_size, kv_heads, head_size)
    keys, values = ([inputs.normal(*shape) for _ in range(layers)] for _ in range(2))
    return keys, values, inputs.place(inputs.distinct(shape[0], 2 * pairs).view(pairs, 2))


def _swap(
    inputs: Inputs, tokens: int, kv_heads: int, head_size: int, block_size: int = 16
) -> Arguments:
    pairs = -(-tokens // block_size)
    src, dst = (inputs.normal(pairs + extra, block_size, kv_heads, head_size) for extra in (3, 1))
    mapping = inputs.distinct(pairs + 1, pairs)[:, None].repeat(1, 2)
    mapping[:, 0] = inputs.distinct(pairs + 3, pairs)
    return src, dst, inputs.place(mapping)


def _heads(model: Model) -> Shape:
    return {"kv_heads": model.kv_heads, "head_size": model.head_size}


_ACCURACY = [
    {"tokens": 48, "kv_heads": 3, "head_size": 64},
    {"tokens": 96, "kv_heads": 7, "head_size": 112, "block_size": 48},
]
_RANGES = {"tokens": range(100), "kv_heads": (3, 4), "head_size": (40, 64), "block_size": (9, 16)}

copy_blocks = Cases(
    make=_copy,
    accuracy=_ACCURACY,
    benchmark=at_sizes(
        lambda model: {**_heads(model), "layers": model.layers},
        {"SmolLM2-135M": (64, 16), "Llama-3-8B": (512,)},
    ),
    ranges={**_RANGES, "layers": range(1, 4)},
    traffic=lambda keys, values, pairs: 2 * len(pairs) * sum(x[0].nbytes for x in keys + values),
    exact=True,
    touched=lambda keys, values, pairs: dict.fromkeys(("key_caches", "value_caches"), pairs[:, 1]),
)

swap_blocks = Cases(
    make=_swap,
    accuracy=_ACCURACY,
    benchmark=at_sizes(_heads, {"Llama-3-8B": (512, 16, 32768)}),
    ranges=_RANGES,
    traffic=lambda src, dst, pairs: 2 * len(pairs) * src[0].nbytes,
    exact=True,
    touched=lambda src, dst, pairs: {"dst": pairs[:, 1]},
)
