"""Penalties from per-request state, as vLLM keeps it from 0.35: prompt bits and output counts."""

import torch
import triton
import triton.language as tl

from flagops.kernels.common import as_vector, element, require_below
from flagops.kernels.rows import own_place
from flagops.kernels.sampling.penalties import apply_repetition_penalties_ref, discourage
from flagops.runtime.plan import Launch, Launches, Target, ceil_div
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit(do_not_specialize=["num_requests"])
def _apply_packed_penalties_kernel(
    logits_ptr,  # [batch, vocab], overwritten
    requests,  # a Vector [batch]; negative skips the row
    token_ids,  # likewise: each row's input token
    draft_counts,  # likewise: how many of the input tokens, up to the row's own, are drafts
    repetitions,  # a Vector [num_requests], like the next two
    frequencies,
    presences,
    bits_ptr,  # [num_requests, ceil(vocab / 32)] int32; token t is bit t % 32
    counts_ptr,  # [num_requests, vocab] int32
    vocab,
    num_requests,
    logits_strides,
    bits_strides,
    counts_strides,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK tokens of a row. Few tokens are seen, and only theirs are read."""
    row, start = own_place(vocab, BLOCK)
    request = tl.load(element(requests, row)).to(tl.int64)
    known = (request >= 0) & (request < num_requests)
    repetition = tl.load(element(repetitions, request), known, 1.0)
    frequency = tl.load(element(frequencies, request), known, 0.0)
    presence = tl.load(element(presences, request), known, 0.0)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        tokens = start + tl.arange(0, BLOCK)
        at = request * counts_strides[0] + tokens.to(tl.int64) * counts_strides[1]
        counts = tl.load(counts_ptr + at, tokens < vocab, 0)
        drafts = tl.minimum(tl.load(element(draft_counts, row)), row + 1)
        for back in range(drafts):
            draft = tl.load(element(token_ids, row - back))
            counts += (tokens == tl.where(draft < vocab, draft, -1).to(tl.int32)).to(tl.int32)
        words = start // 32 + tl.arange(0, BLOCK // 32)
        at_word = request * bits_strides[0] + words.to(tl.int64) * bits_strides[1]
        packed = tl.load(bits_ptr + at_word, words < tl.cdiv(vocab, 32), 0)
        bits = tl.reshape((packed[:, None] >> tl.arange(0, 32)[None, :]) & 1, (BLOCK,))
        seen = ((bits | counts) > 0) & (tokens < vocab)
        logits = logits_ptr + row * logits_strides[0] + tokens.to(tl.int64) * logits_strides[1]
        logit = discourage(tl.load(logits, seen).to(tl.float32), repetition)
        tl.store(logits, logit - frequency * counts - tl.where(counts > 0, presence, 0.0), seen)


def apply_packed_penalties(
    target: Target,
    logits: TensorSpec,
    requests: TensorSpec,
    token_ids: TensorSpec,
    drafts: TensorSpec,
    repetition: TensorSpec,
    frequency: TensorSpec,
    presence: TensorSpec,
    prompt_bits: TensorSpec,
    output_counts: TensorSpec,
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    for integers in (requests, token_ids, drafts):
        integers.expect(INDICES, batch)
    count, _ = output_counts.expect(torch.int32, "requests", vocab)
    prompt_bits.expect(torch.int32, count, ceil_div(vocab, 32))
    for penalty in (repetition, frequency, presence):
        penalty.expect(torch.float32, count)
    yield from require_below(target, requests, count, padded=True)
    block = target.tile("BLOCK", cpu=(2048, 8192), gpu=(2048, 4096))
    yield Launch(
        _apply_packed_penalties_kernel,
        (batch * ceil_div(vocab, block),),
        work=logits.numel,
        logits=logits,
        requests=as_vector(requests),
        token_ids=as_vector(token_ids),
        draft_counts=as_vector(drafts),
        repetitions=as_vector(repetition),
        frequencies=as_vector(frequency),
        presences=as_vector(presence),
        bits=prompt_bits,
        counts=output_counts,
        vocab=vocab,
        num_requests=count,
        BLOCK=block,
    )


def apply_packed_penalties_ref(
    logits: torch.Tensor,
    requests: torch.Tensor,
    token_ids: torch.Tensor,
    drafts: torch.Tensor,
    repetition: torch.Tensor,
    frequency: torch.Tensor,
    presence: torch.Tensor,
    prompt_bits: torch.Tensor,
    output_counts: torch.Tensor,
) -> None:
    (batch, vocab), own = logits.shape, requests.clamp(min=0).long()
    rows = torch.arange(batch, device=logits.device)
    back = rows[:, None] - rows
    drafted = (back >= 0) & (back < drafts[:, None]) & (token_ids >= 0) & (token_ids < vocab)
    ids = token_ids.long().clamp(0, vocab - 1).expand(batch, -1)
    counts = output_counts[own].scatter_add(1, ids, drafted.int())
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    in_prompt = ((prompt_bits[own][..., None] >> shifts) & 1).flatten(1)[:, :vocab].bool()
    x = logits.float().clone()
    apply_repetition_penalties_ref(x, in_prompt, counts > 0, repetition[own])
    x = x - frequency[own, None] * counts - presence[own, None] * (counts > 0)
    logits.copy_(torch.where(requests[:, None] >= 0, x, logits))
