"""Repetition, presence and frequency penalties on logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flagops.kernels.common import (
    as_table,
    as_vector,
    element,
    load_indices,
    row_programs,
    warps_for,
)
from flagops.kernels.rows import own_place
from flagops.runtime.plan import Launch, Launches, Scratch, Target, ceil_div
from flagops.runtime.spec import FLOATS, INDICES, TensorSpec


@triton.jit
def discourage(logit, penalty):
    return logit * tl.where(logit > 0, tl.math.div_rn(1.0, penalty), penalty)


@triton.jit
def _apply_repetition_penalties_kernel(
    logits_ptr,  # [batch, vocab], overwritten
    prompt_mask_ptr,  # [batch, vocab] bytes
    output_mask_ptr,  # [batch, vocab] bytes
    penalties,  # a Vector [batch]
    vocab,
    logits_strides,
    prompt_mask_strides,
    output_mask_strides,
    BLOCK: tl.constexpr,
):
    """One program covers BLOCK tokens of a row. Few tokens are seen, and only theirs are read."""
    row, start = own_place(vocab, BLOCK)
    tokens = (start + tl.arange(0, BLOCK)).to(tl.int64)
    in_prompt = prompt_mask_ptr + row * prompt_mask_strides[0] + tokens * prompt_mask_strides[1]
    in_output = output_mask_ptr + row * output_mask_strides[0] + tokens * output_mask_strides[1]
    seen = (tl.load(in_prompt, tokens < vocab, 0) | tl.load(in_output, tokens < vocab, 0)) != 0
    penalty = tl.load(element(penalties, row)).to(tl.float32)
    logits = logits_ptr + row * logits_strides[0] + tokens * logits_strides[1]
    tl.store(logits, discourage(tl.load(logits, seen).to(tl.float32), penalty), seen)


def apply_repetition_penalties(
    target: Target,
    logits: TensorSpec,
    prompt_mask: TensorSpec,
    output_mask: TensorSpec,
    repetition_penalties: TensorSpec,
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    prompt_mask.expect(torch.bool, batch, vocab)
    output_mask.expect(torch.bool, batch, vocab)
    repetition_penalties.expect((torch.float32, logits.dtype), batch)
    block = target.tile("BLOCK", cpu=(16384, 4096, 65536), gpu=(2048, 4096))
    yield Launch(
        _apply_repetition_penalties_kernel,
        (batch * ceil_div(vocab, block),),
        work=logits.numel // 2,
        num_warps=warps_for(target, block),
        logits=logits,
        prompt_mask=prompt_mask.as_dtype(torch.int8),
        output_mask=output_mask.as_dtype(torch.int8),
        penalties=as_vector(repetition_penalties),
        vocab=vocab,
        BLOCK=block,
    )


def apply_repetition_penalties_ref(
    logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    penalty, x = repetition_penalties.float()[:, None], logits.float()
    penalised = torch.where(x > 0, x / penalty, x * penalty)
    logits.copy_(torch.where(prompt_mask | output_mask, penalised, x))


@triton.jit
def _history(history, row, start, vocab, BLOCK: tl.constexpr):
    """BLOCK token ids, and which of them are real."""
    tokens = load_indices(history, row, start + tl.arange(0, BLOCK))
    return tokens, (tokens >= 0) & (tokens < vocab)


@triton.jit
def _reset_counts(counts_ptr, history, row, vocab, BLOCK: tl.constexpr):
    for start in range(0, history.width, BLOCK):
        tokens, real = _history(history, row, start, vocab, BLOCK)
        tl.atomic_and(counts_ptr + tokens, 0, real, sem="relaxed", scope="cta")


@triton.jit
def _penalise(logits_ptr, stride, counts_ptr, history, row, vocab, penalties, BLOCK: tl.constexpr):
    presence, frequency, repetition = penalties
    for start in range(0, history.width, BLOCK):
        tokens, real = _history(history, row, start, vocab, BLOCK)
        # Of the lanes that hold one token, only the first to take its count writes the logit.
        # An exchange would say so more plainly, but Triton 3.6 cannot compile one for AMD.
        count = tl.atomic_or(counts_ptr + tokens, -1, real, sem="relaxed", scope="cta")
        elected = real & (count >= 0)
        logits = logits_ptr + tokens.to(tl.int64) * stride
        logit = discourage(tl.load(logits, elected).to(tl.float32), repetition)
        tl.store(logits, logit - frequency * count - tl.where(count > 0, presence, 0.0), elected)


@triton.jit(do_not_specialize=["batch"])
def _apply_penalties_kernel(
    logits_ptr,  # [batch, vocab], overwritten
    prompt,  # a Table of each row's tokens; ids outside the vocabulary are padding
    output,  # likewise
    presence,  # a Vector [batch], like the next two
    frequency,
    repetition,
    counts_ptr,  # [programs, vocab] scratch, touched only at the history's tokens
    batch,
    vocab,
    logits_strides,
    BLOCK: tl.constexpr,
):
    """One program covers whole rows, in turn."""
    counts_ptr += tl.program_id(0).to(tl.int64) * vocab
    for row in range(tl.program_id(0).to(tl.int64), batch, tl.num_programs(0)):
        _reset_counts(counts_ptr, prompt, row, vocab, BLOCK)
        _reset_counts(counts_ptr, output, row, vocab, BLOCK)
        tl.debug_barrier()
        for start in range(0, output.width, BLOCK):
            tokens, real = _history(output, row, start, vocab, BLOCK)
            tl.atomic_add(counts_ptr + tokens, 1, real, sem="relaxed", scope="cta")
        tl.debug_barrier()
        penalties = (
            tl.load(element(presence, row)).to(tl.float32),
            tl.load(element(frequency, row)).to(tl.float32),
            tl.load(element(repetition, row)).to(tl.float32),
        )
        row_ptr = logits_ptr + row * logits_strides[0]
        _penalise(row_ptr, logits_strides[1], counts_ptr, prompt, row, vocab, penalties, BLOCK)
        _penalise(row_ptr, logits_strides[1], counts_ptr, output, row, vocab, penalties, BLOCK)
        tl.debug_barrier()


def apply_penalties(
    target: Target,
    logits: TensorSpec,
    prompt_tokens: TensorSpec,
    output_tokens: TensorSpec,
    presence: TensorSpec,
    frequency: TensorSpec,
    repetition: TensorSpec,
) -> Launches:
    batch, vocab = logits.expect(FLOATS, "batch", "vocab")
    _, prompt_length = prompt_tokens.expect(INDICES, batch, "length")
    _, output_length = output_tokens.expect(INDICES, batch, "length")
    for penalty in (presence, frequency, repetition):
        penalty.expect((torch.float32, logits.dtype), batch)
    programs = row_programs(target, batch, per_worker=1)
    yield Launch(
        _apply_penalties_kernel,
        (programs,),
        work=32 * batch * (prompt_length + output_length),  # each token costs a cache line
        logits=logits,
        prompt=as_table(prompt_tokens),
        output=as_table(output_tokens),
        presence=as_vector(presence),
        frequency=as_vector(frequency),
        repetition=as_vector(repetition),
        counts=Scratch(torch.int32, (programs, vocab)),
        batch=batch,
        vocab=vocab,
        BLOCK=target.tile("BLOCK", cpu=(32, 128), gpu=(1024, 256)),
        num_warps=8,
    )


def _counts_ref(tokens: Tensor, vocab: int) -> Tensor:
    ids = torch.where((tokens >= 0) & (tokens < vocab), tokens, vocab).long()
    counts = torch.zeros(len(tokens), vocab + 1, device=tokens.device)
    return counts.scatter_add_(1, ids, torch.ones_like(ids, dtype=torch.float32))[:, :vocab]


def apply_penalties_ref(
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> None:
    x, vocab = logits.float(), logits.shape[1]
    counts = _counts_ref(output_tokens, vocab)
    apply_repetition_penalties_ref(x, _counts_ref(prompt_tokens, vocab) > 0, counts > 0, repetition)
    logits.copy_(x - frequency.float()[:, None] * counts - presence.float()[:, None] * (counts > 0))
