"""Liger-Kernel's activations, norms, rotations, attention and matrix products."""

from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from cases import BF16, F16, F32, both_ways, case, forward, randn
from liger_kernel import ops
from liger_kernel.ops import mhc
from liger_kernel.ops.experimental import mm_int8int2
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.ops.mlp import LigerMLPFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

EPS = 1e-6
WIDTH = 77
ROWS = (3, 5, WIDTH)


def _rms(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _swiglu(gate, up):
    return F.silu(gate) * up


@case(F32, BF16)
def swiglu(dtype):
    yield from both_ways(ops.LigerSiLUMulFunction.apply, _swiglu, *randn(dtype, ROWS, ROWS))
    yield from both_ways(
        LigerFusedGateUpSiLUMulFunction.apply,
        lambda x: _swiglu(*x.chunk(2, -1)),
        *randn(dtype, (7, 2 * WIDTH)),
    )


@case(F32)
def swiglu_tiled(dtype):
    with mock.patch("liger_kernel.ops.swiglu.infer_device_arch", lambda: "blackwell"):
        inputs = randn(dtype, (3, 8201), (3, 8201))
        yield from both_ways(ops.LigerSiLUMulFunction.apply, _swiglu, *inputs)


@case(F32, BF16)
def geglu(dtype):
    return both_ways(
        ops.LigerGELUMulFunction.apply,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        *randn(dtype, ROWS, ROWS),
    )


@case(F32)
def relu_squared(dtype):
    function = ops.LigerReLUSquaredFunction.apply
    return both_ways(function, lambda x: x.relu().square(), *randn(dtype, ROWS))


@case(F32)
def softmax(dtype):
    for shape in (ROWS, (2, 65536 + 77)):  # the second takes several blocks a row
        inputs = randn(dtype, shape)
        yield from both_ways(ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), *inputs)


@case(F32)
def sparsemax(dtype):
    def reference(x):
        ranks = torch.arange(1, WIDTH + 1)
        thresholds = (x.sort(descending=True).values.cumsum(-1) - 1) / ranks
        return (x - thresholds.amax(-1, keepdim=True)).relu()

    inputs = randn(dtype, ROWS, scale=0.3)
    return both_ways(lambda x: ops.LigerSparsemaxFunction.apply(x, -1), reference, *inputs)


@case(F32)
def dyt(dtype):
    properties = SimpleNamespace(multi_processor_count=3)
    with (
        mock.patch("liger_kernel.ops.dyt.infer_device", lambda: "cuda"),
        mock.patch("torch.cuda.get_device_properties", lambda _: properties),
    ):
        yield from both_ways(
            ops.LigerDyTFunction.apply,
            lambda x, alpha, weight, bias: (alpha * x).tanh() * weight + bias,
            *randn(dtype, (7, 1100), 1, 1100, 1100),
        )


@case(F32, BF16)
def rms_norm(dtype):
    for shape in (ROWS, (32768 + 5, 11)):  # the second takes several rows a block
        yield from both_ways(
            lambda x, weight: ops.LigerRMSNormFunction.apply(x, weight, EPS),
            lambda x, weight: _rms(x) * weight,
            *randn(dtype, shape, shape[-1]),
        )


@case(F32, F16)
def fused_add_rms_norm(dtype):
    return both_ways(
        lambda *inputs: ops.LigerFusedAddRMSNormFunction.apply(*inputs, EPS, 1.0, "gemma"),
        lambda x, residual, weight: (_rms(x + residual) * (1 + weight), x + residual),
        *randn(dtype, ROWS, ROWS, WIDTH),
    )


@case(F32)
def modulated_rms_norm(dtype):
    return both_ways(
        lambda *inputs: ops.LigerModulatedRMSNormFunction.apply(*inputs, EPS),
        lambda x, weight, scale, shift: _rms(x) * weight * (1 + scale) + shift,
        *randn(dtype, ROWS, WIDTH, (3, 1, WIDTH), (3, 1, WIDTH)),
    )


@case(F32, BF16)
def layer_norm(dtype):
    return both_ways(
        lambda *inputs: ops.LigerLayerNormFunction.apply(*inputs, EPS),
        lambda x, weight, bias: F.layer_norm(x, (WIDTH,), weight, bias, EPS),
        *randn(dtype, ROWS, WIDTH, WIDTH),
    )


@case(F32, BF16)
def group_norm(dtype):
    return both_ways(
        lambda *inputs: ops.LigerGroupNormFunction.apply(*inputs, 6, 2, EPS),
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias, EPS),
        *randn(dtype, (3, 6, 37), 6, 6),
    )


@case(F32)
def poly_norm(dtype):
    return both_ways(
        lambda *inputs: ops.LigerPolyNormFunction.apply(*inputs, EPS),
        lambda x, weight, bias: sum(weight[i] * _rms(x ** (3 - i)) for i in range(3)) + bias,
        *randn(dtype, ROWS, 3, ()),
    )


@case(F32)
def attention_residual(dtype):
    def reference(blocks, query, weight):
        scores = (_rms(blocks) * weight * query).sum(-1, keepdim=True)
        return (scores.softmax(0) * blocks).sum(0)

    return both_ways(
        lambda *inputs: ops.LigerAttnResFunction.apply(*inputs, EPS),
        reference,
        *randn(dtype, (3, 2, 5, WIDTH), WIDTH, WIDTH, scale=0.4),
    )


def _rotated(x, angles):
    """Turns pairs that lie half the rotated width apart, and passes the rest of the head."""
    half = angles.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos, sin = angles.double().cos(), angles.double().sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _tables(angles, dtype):
    doubled = torch.cat([angles, angles], -1)
    return doubled.cos().to(dtype), doubled.sin().to(dtype)


@case(F32, BF16)
def rope(dtype):
    angles = torch.randn(1, 7, 12)
    return both_ways(
        lambda *heads: ops.LigerRopeFunction.apply(*heads, *_tables(angles, dtype)),
        lambda *heads: [_rotated(x, angles) for x in heads],
        *randn(dtype, (2, 6, 7, 24), (2, 3, 7, 24)),
    )


@case(F32)
def strided_rope(dtype):
    angles = torch.randn(7, 10)
    return both_ways(
        lambda *heads: LigerStridedRopeFunction.apply(*heads, angles.cos(), angles.sin()),
        lambda *heads: [_rotated(x, angles[:, None, None]) for x in heads],
        *randn(dtype, (7, 2, 6, 26), (7, 2, 3, 26)),
    )


@case(F32)
def multimodal_rope(dtype):
    angles, sections = torch.randn(3, 2, 7, 12), [3, 5, 4]
    chosen = torch.cat([part[i] for i, part in enumerate(angles.split(sections, -1))], -1)
    tables = _tables(angles, dtype)
    return both_ways(
        lambda *heads: ops.LigerQwen2VLMRopeFunction.apply(*heads, *tables, sections),
        lambda *heads: [_rotated(x, chosen[:, None]) for x in heads],
        *randn(dtype, (2, 6, 7, 24), (2, 3, 7, 24)),
    )


@case(F32)
def llama4_rope(dtype):
    turns = torch.polar(torch.ones(7, 20), torch.randn(7, 20))

    def turned(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2)

    return both_ways(
        lambda *heads: ops.LigerLlama4RopeFunction.apply(*heads, turns),
        lambda *heads: map(turned, heads),
        *randn(dtype, (2, 7, 6, 40), (2, 7, 3, 40)),
    )


@case(F32)
def neighborhood_attention(dtype):
    distances = (torch.arange(71)[:, None] - torch.arange(71)).abs()
    near = (distances <= 6) & (distances % 2 == 0)
    return both_ways(
        lambda *inputs: ops.LigerFusedNeighborhoodAttentionFunction.apply(*inputs, 7, 2),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, near),
        *randn(dtype, *[(2, 3, 71, 24)] * 3),
    )


@case(F32)
def multi_token_attention(dtype):
    def reference(scores, weight, bias):
        future = torch.ones(71, 71, dtype=torch.bool).triu(1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        return F.conv2d(F.pad(shares, (1, 1, 2, 0)), weight, bias).tril()

    return both_ways(
        lambda *inputs: ops.LigerMultiTokenAttentionFunction.apply(*inputs, 1, 1),
        reference,
        *randn(dtype, (2, 3, 71, 71), (3, 3, 3, 3), 3),
    )


@case(F32)
def embedding(dtype):
    tokens = torch.randint(19, (3, 47))
    return both_ways(
        lambda table: LigerEmbeddingFunction.apply(table, tokens),
        lambda table: table[tokens],
        *randn(dtype, (19, 50)),
    )


@case(F32)
def ternary_matmul(_):
    x = torch.randint(-128, 128, (37, 512), dtype=torch.int8)
    weight = torch.randint(-1, 2, (512, 45))
    yield mm_int8int2.matmul(x, mm_int8int2.pack_weights(weight.clone())), x.long() @ weight


@case(F32, BF16)
def mlp(dtype):
    def reference(x, gate, up, down):
        return _swiglu(x @ gate.T, x @ up.T) @ down.T

    inputs = randn(dtype, (2, 71, 72), (136, 72), (136, 72), (72, 136), scale=0.3)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        yield from both_ways(LigerMLPFunction.apply, reference, *inputs)
        yield from forward(LigerMLPFunction.apply, reference, *inputs)  # inference has its own


@case(F32, BF16)
def mixture_of_experts(dtype):
    chosen = torch.rand(301, 5).topk(3).indices.int()

    def reference(x, gate_up, down, shares):
        hidden = _swiglu(*torch.einsum("th,eih->tei", x, gate_up).chunk(2, -1))
        outputs = torch.einsum("tei,ehi->teh", hidden, down)
        return (outputs[torch.arange(301)[:, None], chosen] * shares[..., None]).sum(1)

    return both_ways(
        lambda x, up, down, shares: ops.LigerFusedMoEFunction.apply(x, up, down, chosen, shares),
        reference,
        *randn(dtype, (301, 75), (5, 2 * 41, 75), (5, 75, 41), (301, 3), scale=0.3),
    )


SINKHORN_STEPS = 5


def _sinkhorn(logits):
    matrix = logits.softmax(-1) + EPS
    for step in range(SINKHORN_STEPS):
        if step:
            matrix = matrix / (matrix.sum(-1, keepdim=True) + EPS)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + EPS)
    return matrix


@case(F32)
def hyper_connection_weights(dtype):
    def reference(x, phi, bias, *alphas):
        parts = (_rms(x.flatten(1)) @ phi).split([4, 4, 16], -1), alphas, bias.split([4, 4, 16])
        pre, post, residual = (mix * alpha + b for mix, alpha, b in zip(*parts, strict=True))
        return pre.sigmoid() + EPS, 2 * post.sigmoid(), _sinkhorn(residual.view(-1, 4, 4))

    options = True, SINKHORN_STEPS, EPS, EPS, EPS, 2.0
    return both_ways(
        lambda *inputs: mhc.LigerMHCCoeffsFunction.apply(*inputs, *options),
        reference,
        *randn(dtype, (37, 4, WIDTH), (4 * WIDTH, 24), 24, (), (), (), scale=0.3),
    )


@case(F32)
def sinkhorn_without_history(dtype):
    mix, bias, alpha, seed = randn(dtype, (37, 24), 24, (), (37, 4, 4))
    logits = (mix * alpha + bias)[:, 8:].double().view(-1, 4, 4).requires_grad_()
    yield (
        mhc.mhc_sinkhorn_bwd(mix, bias, alpha, seed, tmax=SINKHORN_STEPS, sinkhorn_eps=EPS),
        *torch.autograd.grad(_sinkhorn(logits), logits, seed.double()),
    )


@case(F32)
def hyper_connection_mixing(dtype):
    streams = (37, 4, 131)
    yield from both_ways(
        mhc.LigerMHCPreFunction.apply,
        lambda x, pre: (x * pre[..., None]).sum(1),
        *randn(dtype, streams, (37, 4)),
    )
    yield from both_ways(
        mhc.LigerMHCPostResFunction.apply,
        lambda x, output, post, residual: residual @ x + post[..., None] * output[:, None],
        *randn(dtype, streams, (37, 131), (37, 4), (37, 4, 4)),
    )
