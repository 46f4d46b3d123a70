"""Kernels that use one family of constructs each, on x and y of [ROWS, COLUMNS] float32.

Run as a script, it saves what Triton's interpreter makes of them.
"""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def reductions(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = _grid(ROWS, COLUMNS)
    x = tl.load(x_ptr + at, tl.arange(0, COLUMNS)[None, :] < n, -1.0)
    y = tl.sum(x, 0)[None, :] + tl.max(x, 1)[:, None] + tl.min(x) + tl.min(x, 0)[None, :]
    tl.store(y_ptr + at, y + tl.argmax(x, 1)[:, None] + tl.argmin(x, 0)[None, :])


@triton.jit
def scans(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = _grid(ROWS, COLUMNS)
    x = tl.load(x_ptr + at)
    y = tl.cumsum(x, 1) + tl.cumsum(x, 0) + tl.cumsum(x, 1, reverse=True) + tl.cumprod(x / 4, 1)
    tl.store(y_ptr + at, y + tl.cumsum((x > 0).to(tl.int32), 1))


@triton.jit
def histograms(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, ROWS * COLUMNS))
    bins = tl.abs(x * n).to(tl.int32) % COLUMNS
    counts = tl.histogram(bins, COLUMNS) + 100 * tl.histogram(bins, COLUMNS, x > 0)
    tl.store(y_ptr + tl.arange(0, COLUMNS), counts)


@triton.jit
def dots(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    x = tl.load(x_ptr + _grid(ROWS, COLUMNS))
    square = tl.load(x_ptr + _grid(COLUMNS, COLUMNS) % (ROWS * COLUMNS)) / 8
    y = tl.dot(x, tl.trans(square), input_precision="ieee")
    y = tl.dot(x, square, y, input_precision="ieee")
    y += tl.dot(x.to(tl.float16), tl.trans(square.to(tl.float16)))
    tl.store(y_ptr + _grid(ROWS, COLUMNS), y)


@triton.jit
def rearrangements(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = _grid(ROWS, COLUMNS)
    x = tl.load(x_ptr + at)
    even, odd = tl.split(tl.reshape(x, (ROWS, COLUMNS // 2, 2)))
    tl.store(y_ptr + at, tl.interleave(odd, even * 2) + tl.reshape(tl.trans(x), (ROWS, COLUMNS)))


@triton.jit
def control_flow(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = _grid(ROWS, COLUMNS)
    a = tl.load(x_ptr + at)
    b = a * 0 + 1
    for step in range(n, 0, -2):
        a, b = b, a + b / 2 if step % 3 else a - tl.sum(b, 1)[:, None] / COLUMNS
    while tl.max(tl.abs(a)) > 0.5:
        a /= 2
    tl.store(y_ptr + at, a + b)
    if n > 2:
        return
    tl.store(y_ptr + at, a)


@triton.jit
def in_place(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Loads must see memory as it was when they ran, however late they are evaluated."""
    at = _grid(ROWS, COLUMNS)
    tl.store(y_ptr + at, tl.load(x_ptr + at))
    tl.debug_barrier()
    tl.store(y_ptr + at, tl.load(y_ptr + (ROWS * COLUMNS - 1 - at)))
    tl.debug_barrier()
    old = tl.load(y_ptr + at)
    for _ in range(n):
        tl.store(y_ptr + at, tl.load(y_ptr + at) + old)


@triton.jit
def sparse_access(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.arange(0, ROWS * COLUMNS)
    x = tl.load(x_ptr + i)
    tl.store(y_ptr + i, tl.load(x_ptr + i * 7 % (ROWS * COLUMNS), i % 3 > 0, 5.0), x > 1)
    tl.debug_barrier()
    tl.store(y_ptr + tl.cumsum((x < -1).to(tl.int32)), x, x < -1)
    tl.debug_barrier()
    tl.atomic_add(y_ptr + i % n, x, i > 1)


@triton.jit
def random_numbers(x_ptr, y_ptr, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tl.store(y_ptr + _grid(ROWS, COLUMNS), tl.rand(n, _grid(ROWS, COLUMNS)))


KERNELS = {
    kernel.fn.__name__: kernel
    for kernel in (
        *(reductions, scans, dots, rearrangements, control_flow, in_place, sparse_access),
        *(random_numbers, histograms),
    )
}
SHAPES = [(2, 4), (4, 32), (16, 64)]


def arguments(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return x, torch.zeros(shape), min(shape[1] - 1, 13), *shape


if __name__ == "__main__":
    results = {}
    for name, kernel in KERNELS.items():
        for shape in SHAPES:
            given = arguments(shape)
            kernel[(1,)](*given)
            results[name, shape] = given[1]
    torch.save(results, sys.argv[1])
