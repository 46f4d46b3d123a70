"""The code that ops.yaml names."""

import torch
import triton
import triton.language as tl

from flagops.authoring import Cases, Launch, UnsupportedError


def silu_and_mul(out, input):
    """A plain function gets the tensors, and may launch anything."""
    gate, up = input.float().chunk(2, -1)
    out.copy_(gate * gate.sigmoid() * up)


@triton.jit
def _cap_kernel(logits_ptr, count, limit, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + places, places < count)
    tl.store(logits_ptr + places, tl.minimum(x, limit), places < count)


def cap_logits(target, logits, limit):
    """A generator gets descriptions of the tensors, and its launches run on a GPU or a CPU."""
    _, vocab = logits.expect(torch.float32, "batch", "vocab")
    if logits.strides != (vocab, 1):
        raise UnsupportedError(
            f"logits: expected a contiguous tensor, got strides {logits.strides}"
        )
    block = target.tile("BLOCK", cpu=(4096, 1024), gpu=(1024, 4096))
    grid, count = (triton.cdiv(logits.numel, block),), logits.numel
    yield Launch(
        _cap_kernel, grid, work=count, logits=logits, count=count, limit=limit, BLOCK=block
    )


def cap_logits_ref(logits, limit):
    logits.clamp_(max=limit)


def _make(inputs, tokens: int, vocab: int):
    return inputs.normal(tokens, vocab), 0.5


cap_logits_cases = Cases(
    make=_make,
    accuracy=[{"tokens": 3, "vocab": 1000}],
    benchmark={"32 tokens": {"tokens": 32, "vocab": 49152}},
)
