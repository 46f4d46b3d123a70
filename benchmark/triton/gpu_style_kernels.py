"""Four kernels as they are usually written for a GPU, with a GPU's tiles, and their launchers."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(out, x, stride, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * stride + columns
    row = tl.load(x + at, columns < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), columns < width)


def softmax(x):
    out, (rows, width) = torch.empty_like(x), x.shape
    _softmax[(rows,)](out, x, x.stride(0), width, triton.next_power_of_2(width), num_warps=8)
    return out


@triton.jit
def _layer_norm(out, x, weight, bias, stride, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * stride + columns, columns < width
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row, 0) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / width + epsilon)
    result = centred * scale * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + at, result, inside)


def layer_norm(x, weight, bias):
    out, (rows, width) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(width)
    _layer_norm[(rows,)](out, x, weight, bias, x.stride(0), width, 1e-5, block, num_warps=8)
    return out


@triton.autotune(
    [triton.Config({"ROWS": 128, "COLUMNS": 128, "DEPTH": d}, num_stages=3) for d in (64, 32)],
    key=["M", "N", "K"],
)
@triton.jit
def _matmul(
    c, a, b, M, N, K, a_row, a_column, b_row, b_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    m = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    k, total = tl.arange(0, DEPTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    left = a + (m % M)[:, None] * a_row + k[None, :] * a_column
    right = b + k[:, None] * b_row + (n % N)[None, :] * b_column
    for step in range(tl.cdiv(K, DEPTH)):
        inside = k < K - step * DEPTH
        x, y = tl.load(left, inside[None, :], other=0.0), tl.load(right, inside[:, None], other=0.0)
        total = tl.dot(x, y, total)
        left += DEPTH * a_column
        right += DEPTH * b_row
    tl.store(c + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    def grid(meta):
        return (triton.cdiv(m, meta["ROWS"]) * triton.cdiv(n, meta["COLUMNS"]),)

    _matmul[grid](c, a, b, m, n, k, *a.stride(), *b.stride())
    return c


@triton.jit
def _attention(out, q, k, v, tokens, scale, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Causal, with a running softmax. The keys are loaded transposed."""
    head, first = tl.program_id(1) * tokens * SIZE, tl.program_id(0) * BLOCK
    rows, d = first + tl.arange(0, BLOCK), tl.arange(0, SIZE)
    at, inside = head + rows[:, None] * SIZE + d[None, :], rows[:, None] < tokens
    queries = tl.load(q + at, inside, other=0.0)
    top, mass = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, SIZE), tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        n = start + tl.arange(0, BLOCK)
        keys = tl.load(k + head + n[None, :] * SIZE + d[:, None], n[None, :] < tokens, other=0.0)
        logits = tl.where(rows[:, None] >= n[None, :], tl.dot(queries, keys) * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp(logits - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + head + n[:, None] * SIZE + d[None, :], n[:, None] < tokens, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        top, mass = higher, mass * decay + tl.sum(weights, 1)
    tl.store(out + at, total / mass[:, None], inside)


def attention(q, k, v):
    out, (_, heads, tokens, size) = torch.empty_like(q), q.shape
    _attention[triton.cdiv(tokens, 64), heads](out, q, k, v, tokens, size**-0.5, size, 64)
    return out


@triton.jit
def add(out, x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)
