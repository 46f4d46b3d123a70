"""conch's ops. None has a gradient but `bev_pool`."""

import itertools

import torch
import torch.nn.functional as F
from cases import BF16, F16, F32, case, forward, randn
from conch.ops.activation.gelu_tanh_and_mul import gelu_tanh_and_mul
from conch.ops.activation.silu_and_mul import silu_and_mul
from conch.ops.attention import paged_attention as paged
from conch.ops.attention import varlen_attention as varlen
from conch.ops.embedding.rotary_embedding import rotary_embedding
from conch.ops.normalization import rms_norm as norms
from conch.ops.normalization.gemma_rms_norm import gemma_rms_norm
from conch.ops.quantization import fp8, gemm, int8
from conch.ops.quantization.bitsandbytes import functional as blockwise
from conch.ops.vision import bev_pool as pooling
from conch.ops.vision import nms as suppression
from conch.ops.vision.voxelization import VoxelizationParameter, generate_voxels
from conch.ops.vllm import copy_blocks as copying
from conch.ops.vllm import reshape_and_cache as caching
from conch.reference.embedding import rotary_embedding as rotary_ref
from conch.reference.quantization import fp8 as fp8_ref
from conch.reference.quantization import int8 as int8_ref
from conch.reference.quantization.bitsandbytes import dequantize_blockwise as dequantize_ref
from conch.reference.quantization.bitsandbytes import quantize_blockwise as quantize_ref
from conch.reference.vision import bev_pool as pooling_ref
from conch.reference.vision import nms as suppression_ref
from conch.reference.vision import voxelization as stable
from conch.third_party.vllm import unified_attention as unified
from conch.third_party.vllm.quant_utils import pack_rows

EPS = 1e-6
WIDTH = 1100
ROWS = (7, WIDTH)


@case(F32, BF16)
def activations(dtype):
    (x,) = randn(dtype, (7, 2 * WIDTH))
    gate, up = x.double().chunk(2, -1)
    yield silu_and_mul(x), F.silu(gate) * up
    yield gelu_tanh_and_mul(x), F.gelu(gate, approximate="tanh") * up


@case(F32, F16)
def rms_norms(dtype):
    def reference(x, weight):
        return F.rms_norm(x, (WIDTH,), weight, EPS)

    x, residual, weight = randn(dtype, ROWS, ROWS, WIDTH)
    yield from forward(lambda *inputs: norms.rms_norm(*inputs, EPS), reference, x, weight)
    yield from forward(
        lambda *inputs: norms.fused_add_rms_norm(*inputs, EPS),
        lambda x, residual, weight: (reference(x + residual, weight), x + residual),
        *(x, residual, weight),
    )
    yield gemma_rms_norm(x.clone(), weight, EPS), reference(x.double(), 1 + weight.double())


@case(F32)
def rotary(dtype):
    positions, table = torch.randint(50, (7,)), rotary_ref.compute_cos_sin_cache(10000, 20, 50)
    return forward(
        lambda *heads: rotary_embedding(positions, *heads, 24, table),
        lambda *heads: rotary_ref.rotary_embedding(positions, *heads, table, 20, 24),
        *randn(dtype, (7, 6 * 24), (7, 3 * 24)),
    )


def _attention(dtype, query_lengths, lengths):
    """Queries, paged caches and their table, and causal attention with a soft cap of 5."""
    blocks = -(-max(lengths) // 16)
    cache = (len(lengths) * blocks, 16, 3, 40)
    query, keys, values = randn(dtype, (sum(query_lengths), 6, 40), cache, cache)
    table = torch.randperm(cache[0], dtype=torch.int32).view(-1, blocks)
    outputs = []
    for q, row, length in zip(query.double().split(query_lengths), table, lengths, strict=True):
        k, v = (
            x[row].flatten(0, 1)[:length].repeat_interleave(2, 1).double() for x in (keys, values)
        )
        scores = 5 * (torch.einsum("qhd,khd->hqk", q, k) / 40**0.5 / 5).tanh()
        future = torch.ones(len(q), length, dtype=torch.bool).triu(length - len(q) + 1)
        shares = scores.masked_fill(future, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", shares, v))
    starts = torch.tensor([0, *itertools.accumulate(query_lengths)], dtype=torch.int32)
    layout = starts, max(query_lengths), torch.tensor(lengths, dtype=torch.int32), max(lengths)
    return (query, keys, values), table, layout, torch.cat(outputs)


@case(F32, BF16)
def paged_attention(dtype):
    inputs, table, (_, _, lengths, _), expected = _attention(dtype, [1, 1, 1], [301, 5, 77])
    yield paged.paged_attention(*inputs, table, lengths, softcap=5.0), expected


@case(F32)
def varlen_attention(dtype):
    # Prompts come whole, since conch's causal mask puts the first query at the first key.
    # A long decoding step is split, and then merged by a second kernel.
    for lengths in (([37, 1, 19], [37, 70, 19]), ([1, 1], [4101, 1500])):
        inputs, table, layout, expected = _attention(dtype, *lengths)
        yield varlen.varlen_attention(*inputs, *layout, table, causal=True, softcap=5.0), expected


@case(F32, F16)
def unified_attention(dtype):
    inputs, table, layout, expected = _attention(dtype, [37, 1, 19], [37, 70, 45])
    output = torch.zeros_like(inputs[0])
    options = 40**-0.5, True, (-1, -1), table, 5.0, None, None, None
    unified.unified_attention(*inputs, output, *layout, *options)
    yield output, expected


@case(F32)
def reshape_and_cache(dtype):
    key, value, *caches = randn(dtype, (7, 3, 40), (7, 3, 40), (5, 16, 3, 40), (5, 16, 3, 40))
    slots = torch.randperm(80)[:7]
    expected = [
        cache.flatten(0, 1).index_copy(0, slots, x).view_as(cache)
        for cache, x in zip(caches, (key, value), strict=True)
    ]
    caching.reshape_and_cache(key, value, *caches, slots)
    return zip(caches, expected, strict=True)


@case(F32)
def copy_blocks(dtype):
    caches, pairs = randn(dtype, *[ROWS] * 6), torch.tensor([[0, 6], [3, 1], [0, 2]])
    expected = [cache.index_copy(0, pairs[:, 1], cache[pairs[:, 0]]) for cache in caches]
    copying.copy_blocks(caches[:3], caches[3:], pairs)
    return zip(caches, expected, strict=True)


@case(F32)
def static_quantisation(dtype):
    (x,), scale = randn(dtype, ROWS, scale=60), torch.tensor([0.3])
    yield int8.scaled_int8_quant(x, scale)[0], int8_ref.scaled_int8_quant(x, scale)
    yield fp8.scaled_fp8_quant(x, scale)[0], fp8_ref.scaled_fp8_quant(x, scale)


@case(F32)
def blockwise_quantisation(dtype):
    size = 3 * 64 + 22
    (x,) = randn(dtype, size)
    for kind, code in (("nf4", None), ("fp4", None), ("fp8", blockwise._create_dynamic_map())):
        packed, state = blockwise.quantize_blockwise(x, code=code, quant_type=kind)
        options = code, 64, size, kind
        expected = quantize_ref.quantize_blockwise_launcher(
            x, torch.zeros(4), torch.zeros_like(packed), *options
        )
        yield from zip((packed, state.absmax), expected, strict=True)
        yield (
            blockwise.dequantize_blockwise(packed, state, quant_type=kind),
            dequantize_ref.dequantize_blockwise_launcher(
                packed.flatten(), state.absmax, torch.zeros(size), *options
            ),
        )


# conch reads its weights without a mask, so their sizes are multiples of its tile's 64.


@case(F16)
def four_bit_matmul(dtype):
    x, scales = randn(dtype, (131, 192), (3, 128), scale=0.3)
    weight = torch.randint(16, (192, 128))
    yield (
        gemm.mixed_precision_gemm(x, pack_rows(weight, 4, 192, 128), scales, None, 4, 8, 64),
        x.double() @ ((weight - 8) * scales.double().repeat_interleave(64, 0)),
    )


@case(F32)
def eight_bit_matmul(dtype):
    x_scales, weight_scales = randn(dtype, (131, 1), (128, 1))
    for narrow in (torch.int8, torch.float8_e4m3fn):
        x, weight = randn(narrow, (131, 192), (192, 128), scale=20)
        yield (
            gemm.scaled_gemm(x, weight, x_scales, weight_scales, dtype),
            x.double() @ weight.double() * x_scales * weight_scales.T,
        )


@case(F32)
def nms(dtype):
    corners = 10 * torch.rand(141, 2, dtype=dtype)
    boxes, scores = torch.cat([corners, corners + 1 + 3 * torch.rand(141, 2)], 1), torch.rand(141)
    yield suppression.nms(boxes, scores, 0.3), suppression_ref.nms(boxes, scores, 0.3)


@case(F32)
def bev_pool(dtype):
    grid = batch, depth, width, height = 2, 3, 5, 7
    lengths = torch.randint(1, 6, (71,), dtype=torch.int32)
    cells = torch.stack(
        torch.unravel_index(torch.randperm(210)[:71], (width, height, depth, batch))
    )
    points = cells.T.int().repeat_interleave(lengths, 0).contiguous()
    layout = points, lengths.cumsum(0).int() - lengths, lengths
    features, seed = randn(dtype, (len(points), 19), (*grid, 19))
    yield pooling.bev_pool(features, *layout, *grid), pooling_ref.bev_pool(features, *layout, *grid)
    expected = pooling_ref.bev_pool_backward(seed, *layout, *grid)
    yield pooling.bev_pool_backward(seed, *layout), expected


@case(F32)
def voxels(dtype):
    points = 8 * torch.rand(601, 4, dtype=dtype) - 0.5
    # No voxel fills up, since a full one keeps whichever points come first.
    space = VoxelizationParameter((0.0, 0.0, 0.0), (7.0, 6.0, 7.0), (1.0, 1.0, 1.0), 11)

    def stable_voxels(use_triton):
        counts, members, indices = stable.voxelization_stable(points, space, use_triton)
        return indices, *stable.collect_point_features(points, counts, members, space, use_triton)

    indices, features, counts = expected = stable_voxels(use_triton=False)
    yield from zip(stable_voxels(use_triton=True), expected, strict=True)

    filled, *unordered = generate_voxels(points, space)
    found_features, places, found_counts = (x[: filled.item()] for x in unordered)
    found_indices, order = ((places[:, 2] * 6 + places[:, 1]) * 7 + places[:, 0]).sort()
    yield found_indices, indices
    yield found_counts[order], counts
    yield found_features[order].sort(1).values, features.sort(1).values
