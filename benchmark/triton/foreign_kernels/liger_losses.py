"""Liger-Kernel's losses."""

from unittest import mock

import torch
import torch.nn.functional as F
from cases import BF16, F32, both_ways, case, randn
from liger_kernel import ops
from liger_kernel.ops.fused_ce_tvd import LigerFusedCETVDFunction
from liger_kernel.ops.fused_linear_kl_div import LigerFusedLinearKLDivFunction
from liger_kernel.ops.fused_linear_score_centering import fused_linear_score_centering
from liger_kernel.ops.grpo_loss import GrpoLossFunction
from liger_kernel.ops.vocab_parallel_cross_entropy import LigerVocabParallelCEFunction

TOKENS, HIDDEN, VOCABULARY = 7, 19, 211
LOGITS = (TOKENS, VOCABULARY)
IGNORED = -100
LABELS = torch.tensor([3, 210, IGNORED, 0, 77, IGNORED, 128])
KEPT = LABELS != IGNORED


def _head(dtype):
    return randn(dtype, (TOKENS, HIDDEN), (VOCABULARY, HIDDEN), scale=0.6)


def _kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _jsd(student, teacher, beta=0.3):
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return (beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture))[KEPT].mean()


@case(F32, BF16)
def cross_entropy(dtype):
    def capped(x):
        options = None, IGNORED, 0.0, 0.1, "mean", 5.0
        return ops.LigerCrossEntropyFunction.apply(x, LABELS, *options)[0]

    def by_row_in_place(x):
        options = None, IGNORED, 0.0, 0.0, "none", None, False, False, False, None, True
        return ops.LigerCrossEntropyFunction.apply(x, LABELS, *options)[0]

    yield from both_ways(
        capped,
        lambda x: F.cross_entropy(5 * (x / 5).tanh(), LABELS, label_smoothing=0.1),
        *randn(dtype, LOGITS, scale=3),
    )
    yield from both_ways(
        by_row_in_place,
        lambda x: F.cross_entropy(x, LABELS, reduction="none"),
        *randn(dtype, (TOKENS, 32768 + 77), scale=3),
    )


@case(F32)
def vocab_parallel_cross_entropy(dtype):
    options = None, IGNORED, 0.1, "pytorch", "global"
    return both_ways(
        lambda x: LigerVocabParallelCEFunction.apply(x[:, None], LABELS[:, None], *options)[:, 0],
        lambda x: F.cross_entropy(x, LABELS, reduction="none", label_smoothing=0.1),
        *randn(dtype, LOGITS),
    )


@case(F32)
def cross_entropy_and_tvd(dtype):
    student, teacher = randn(dtype, LOGITS, LOGITS)

    def reference(x):
        distance = (x.softmax(-1) - teacher.double().softmax(-1)).abs().sum(-1) / 2
        return F.cross_entropy(x, LABELS, reduction="none"), distance * KEPT

    return both_ways(
        lambda x: LigerFusedCETVDFunction.apply(x, teacher, LABELS), reference, student
    )


@case(F32)
def tvd(dtype):
    p, q = (x.softmax(-1) for x in randn(dtype, LOGITS, LOGITS))
    return both_ways(
        lambda p: ops.LigerTVDLossFunction.apply(p, q, LABELS),
        lambda p: (p - q).abs().sum(-1)[KEPT].mean() / 2,
        p,
    )


@case(F32)
def kl_div(dtype):
    student, teacher = (x.log_softmax(-1) for x in randn(dtype, LOGITS, LOGITS))
    return both_ways(
        lambda x: ops.LigerKLDivLossFunction.apply(x, teacher.exp()),
        lambda x: _kl(teacher.double(), x).mean(),
        student,
    )


@case(F32)
def kl_div_scaled(dtype):
    with mock.patch("liger_kernel.ops.kl_div.infer_device", lambda: "cuda"):
        yield from kl_div(dtype)


@case(F32)
def jsd(dtype):
    student, teacher = (x.log_softmax(-1) for x in randn(dtype, LOGITS, LOGITS))
    return both_ways(
        lambda x: ops.LigerJSDFunction.apply(x, teacher, LABELS, 0.3),
        lambda x: _jsd(x, teacher.double()),
        student,
    )


@case(F32)
def linear_jsd(dtype):
    teacher = _head(dtype)

    def log_shares(x, weight):
        return (x.double() @ weight.double().T / 1.5).log_softmax(-1)

    options = LABELS, 0.3, IGNORED, 1.5
    return both_ways(
        lambda *student: ops.LigerFusedLinearJSDFunction.apply(*student, *teacher, *options),
        lambda *student: _jsd(log_shares(*student), log_shares(*teacher)),
        *_head(dtype),
    )


@case(F32)
def linear_kl_div(dtype):
    teacher = torch.randn(LOGITS).log_softmax(-1)
    options = LABELS, "batchmean", IGNORED, 1.5
    return both_ways(
        lambda *student: LigerFusedLinearKLDivFunction.apply(*student, teacher.exp(), *options),
        lambda x, weight: _kl(teacher.double(), (x @ weight.T / 1.5).log_softmax(-1))[KEPT].mean(),
        *_head(dtype),
    )


@case(F32)
def score_centering(dtype):
    tokens, advantages = LABELS.clamp(min=0)[:, None], torch.randn(TOKENS)
    sampler = torch.randn(LOGITS).log_softmax(-1)
    top = sampler.topk(5)
    batch = tokens[:, 0], KEPT, advantages, sampler.gather(1, tokens)[:, 0], top.indices, top.values

    def reference(x, weight):
        log_p = (x @ weight.T).log_softmax(-1)
        log_top = log_p.gather(1, top.indices)
        with torch.no_grad():
            p, q = log_top.exp(), top.values.double().exp()
            tail_ratio = (1 - q.sum(-1)) / (1 - p.sum(-1))
            residual = q - tail_ratio[:, None] * p
            baseline = tail_ratio * -(log_p.exp() * log_p).sum(-1)
        scores = log_p.gather(1, tokens)[:, 0] - (residual * log_top).sum(-1) + baseline
        return -(advantages * scores)[KEPT].mean()

    def function(x, weight):
        return fused_linear_score_centering(x[None], weight, *(part[None] for part in batch))[0]

    return both_ways(function, reference, *_head(dtype))


def _grpo(dtype, level):
    (logits,) = randn(dtype, (3, 6, 4096 + 77))
    tokens, advantages = torch.randint(4096 + 77, (3, 5)), torch.tensor([0.7, -1.1, 0.4])
    mask = (torch.arange(5) < torch.tensor([[5], [2], [4]])).int()

    def log_shares(x):
        return (x[:, :-1] / 0.9).log_softmax(-1).gather(2, tokens[..., None])[..., 0]

    old, frozen = (log_shares(logits.float()) + 0.3 * torch.randn(3, 5) for _ in range(2))

    def reference(x):
        log_p = log_shares(x)
        log_ratio = log_p - old
        if level == "sequence":
            log_ratio = (log_ratio * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
        ratio, gain = log_ratio.exp(), advantages[:, None]
        penalty = (frozen - log_p).exp() - (frozen - log_p) - 1
        return (0.04 * penalty - torch.minimum(ratio * gain, ratio.clamp(0.8, 1.3) * gain)) * mask

    batch = old, frozen, tokens, advantages, mask
    options = 0.9, 0.04, 0.2, 0.3, True, "grpo", None, False, level
    return both_ways(lambda x: GrpoLossFunction.apply(x, *batch, *options)[0], reference, logits)


@case(F32)
def grpo_by_token(dtype):
    return _grpo(dtype, "token")


@case(F32)
def grpo_by_sequence(dtype):
    return _grpo(dtype, "sequence")
