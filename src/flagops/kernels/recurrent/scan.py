"""The recurrence that delta nets and Mamba2 share, on a state S of [rows, dims] for each head:

    S = decay * S;  u = strength * (v - S k);  S = S + u k^T;  out = S q

Mamba2 has no `- S k`, and calls q, k and v C, B and x. A lone token is bound by memory, and goes
through `_step_kernel`. More are bound by arithmetic, which `_chunk_kernel` turns into products.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flagops.errors import UnsupportedError
from flagops.kernels.common import Strided, Vector, element, strided
from flagops.kernels.recurrent.batch import Addressing, destination, locate, plan_batch
from flagops.kernels.rows import load_tile, store_tile
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, TensorSpec

L2_EPSILON = tl.constexpr(1e-6)
_MOST_DIMS = 256


class DeltaGates(NamedTuple):
    steps: Strided  # [tokens, heads]
    step_bias: Vector
    log_rates: Vector
    strengths: Strided
    DELTA: tl.constexpr = tl.constexpr(True)


class MambaGates(NamedTuple):
    steps: Strided
    step_bias: Vector
    rates: Vector
    skips: Vector
    low: float
    high: float
    DELTA: tl.constexpr = tl.constexpr(False)


@triton.jit
def _of_head(vector, head):
    return tl.load(element(vector, head)).to(tl.float32)


@triton.jit
def _of_tokens(matrix, tokens, head, real):
    at = tokens * matrix.strides[0] + head * matrix.strides[1]
    return tl.load(matrix.ptr + at, real, 0.0).to(tl.float32)


@triton.jit
def _softplus(x):
    """The quotient undoes the rounding of the sum, which would swamp a small step."""
    small = tl.exp(-tl.abs(x))
    whole = 1 + small
    return tl.where(x > 0, x, 0.0) + tl.where(
        whole == 1, small, tl.log(whole) * small / (whole - 1)
    )


@triton.jit
def _gated(gates, tokens, head, real):
    """The logarithm of the decay, and the strength."""
    step = _softplus(_of_tokens(gates.steps, tokens, head, real) + _of_head(gates.step_bias, head))
    if gates.DELTA:
        rate = -tl.exp(_of_head(gates.log_rates, head))
        strength = 1 / (1 + tl.exp(-_of_tokens(gates.strengths, tokens, head, real)))
    else:
        step = tl.where(step < gates.low, gates.low, tl.where(step > gates.high, gates.high, step))
        rate, strength = _of_head(gates.rates, head), step
    return rate * step, strength


@triton.jit
def _head_row(x, token, head, width):
    return x.ptr + token * x.strides[0] + head * x.strides[1], x.strides[2], width


@triton.jit
def _is_stepped(batch, count):
    return (count == 1) | (batch.accepted.size > 0)


@triton.jit
def _state_tile(states, slot, head, rows, dims):
    at = slot * states.strides[0] + head * states.strides[1]
    at += rows.to(tl.int64) * states.strides[2]
    return states.ptr + at + dims.to(tl.int64) * states.strides[3]


@triton.jit
def _dot(a, b, start=None):
    return tl.dot(a, b, start, input_precision="ieee")


@triton.jit
def _products(state, query, key, CPU: tl.constexpr):
    """S q, and S k if there is a key. A CPU's thin product reads ahead, and sums rows together."""
    if key is None:
        if CPU:
            of_query = tl.sum(_dot(query[None, :], tl.trans(state)), 0)
        else:
            of_query = tl.sum(state * query[None, :], 1)
        of_key = 0.0
    elif CPU:
        is_key = tl.arange(0, 2)[:, None] == 1
        both = _dot(tl.where(is_key, key[None, :], query[None, :]), tl.trans(state))
        of_query, of_key = (
            tl.sum(tl.where(is_key, 0.0, both), 0),
            tl.sum(tl.where(is_key, both, 0.0), 0),
        )
    else:
        of_query, of_key = tl.sum(state * query[None, :], 1), tl.sum(state * key[None, :], 1)
    return of_query, of_key


@triton.jit
def _rewrite(source, read, destination, written, decay, update, key):
    state = tl.load(source, read, 0.0).to(tl.float32)
    tl.store(destination, decay * state + update[:, None] * key[None, :], written)


@triton.jit(do_not_specialize=["group"])
def _step_kernel(
    out,  # Strided [tokens, heads, num_rows], overwritten
    q,  # [tokens, heads / group, num_dims]
    k,  # like q
    v,  # like out
    states,  # [slots, heads, num_rows, num_dims], updated
    gates,
    batch,
    group,
    num_rows,
    num_dims,
    CPU: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers some tiles of one head's rows. Drafts pass their states through memory."""
    head, seq = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_head = (tl.program_id(0) // group).to(tl.int64)
    first, count, source, resumes = locate(batch, seq)
    dims = tl.arange(0, DIMS)[None, :]
    for place in range(tl.where(_is_stepped(batch, count), count, 0)):
        token, slot = first + place, tl.cast(-1, tl.int64)
        if source >= 0:
            slot = destination(batch, seq, place)
        query = load_tile(_head_row(q, token, key_head, num_dims), 0, DIMS)
        key = load_tile(_head_row(k, token, key_head, num_dims), 0, DIMS)
        if gates.DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + L2_EPSILON) * num_dims)
            key *= tl.rsqrt(tl.sum(key * key) + L2_EPSILON)
        log_decay, strength = _gated(gates, token, head, True)
        decay, overlap = tl.exp(log_decay), tl.sum(query * key)
        read, written = num_dims * (resumes & (source >= 0)), num_dims * (slot >= 0)
        for start in range(tl.program_id(2) * ROWS, num_rows, tl.num_programs(2) * ROWS):
            rows = (start + tl.arange(0, ROWS))[:, None]
            tile, old = (
                _state_tile(states, source, head, rows, dims),
                (rows < num_rows) & (dims < read),
            )
            state = tl.load(tile, old, 0.0).to(tl.float32)
            of_query, of_key = _products(state, query, key if gates.DELTA else None, CPU)
            value = load_tile(_head_row(v, token, head, num_rows), start, ROWS)
            update = strength * (value - decay * of_key)
            result = decay * of_query + update * overlap
            if not gates.DELTA:
                result += _of_head(gates.skips, head) * value
            result = tl.where(source >= 0, result, 0.0)
            new = (rows < num_rows) & (dims < written)
            if slot == source:  # through one pointer, a CPU needs no copy of the tile
                _rewrite(tile, old, tile, new, decay, update, key)
            else:
                moved = _state_tile(states, slot, head, rows, dims)
                _rewrite(tile, old, moved, new, decay, update, key)
            store_tile(_head_row(out, token, head, num_rows), start, result)
        source, resumes = slot, True
        tl.debug_barrier()


@triton.jit
def _deep_dot(a, b, CPU: tl.constexpr, FORM: tl.constexpr):
    """A GPU's thread holds the whole depth of a float32 product, so it gets that in slices."""
    if CPU:
        product = _dot(a, b)
    else:
        slices = tl.permute(tl.reshape(a, (a.shape[0], a.shape[1] // 16, 16)), (1, 0, 2))
        others = tl.reshape(b, (b.shape[0] // 16, 16, b.shape[1]))
        product = tl.sum(tl.dot(slices, others, input_precision=FORM), 0)
    return product


@triton.jit
def _inverse(lower, CHUNK: tl.constexpr):
    """Of the identity plus a strictly lower triangle, from blocks that double in size.

    A series of powers needs as many products, and cancels badly where keys repeat.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, -lower, 0.0)
        inverse = _dot(_dot(inverse, corners), inverse, inverse)
    return inverse


@triton.jit
def _chunk_of(x, tokens, head, columns):
    at = tokens[:, None] * x.strides[0] + head * x.strides[1]
    return x.ptr + at + columns[None, :].to(tl.int64) * x.strides[2]


@triton.jit
def _fetch(x, tokens, head, columns, mask, CPU: tl.constexpr):
    """Tokens lie too far apart for a CPU to see them coming. There, this load is a prefetch."""
    if CPU:
        tl.load(_chunk_of(x, tokens, head, columns), mask, volatile=True)


@triton.jit(do_not_specialize=["group"])
def _chunk_kernel(
    out,
    q,
    k,
    v,
    states,
    gates,
    batch,
    group,
    num_rows,
    num_dims,
    CPU: tl.constexpr,
    FORM: tl.constexpr,  # of the deep products, which keep float32's precision
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """One program covers ROWS rows of one head, and holds them transposed, CHUNK tokens a turn."""
    head, seq = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_head = (tl.program_id(0) // group).to(tl.int64)
    first, count, source, resumes = locate(batch, seq)
    rows, dims = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)
    places = tl.arange(0, CHUNK)
    i, j = places[:, None], places[None, :]
    is_row, is_dim = rows[None, :] < num_rows, dims[None, :] < num_dims
    if _is_stepped(batch, count):
        return
    if source < 0:
        for start in range(0, count, CHUNK):
            zeroed = _chunk_of(out, first + start + places, head, rows)
            tl.store(zeroed, 0.0, (i < count - start) & is_row)
        return
    tile = _state_tile(states, source, head, rows[None, :], dims[:, None])
    state = tl.load(tile, (dims[:, None] < num_dims * resumes) & is_row, 0.0).to(tl.float32)
    for start in range(0, count, CHUNK):
        tokens, real = first + start + places, places < count - start
        now, soon = i < count - start, i < count - start - CHUNK
        # A CPU copies a volatile load once, and would otherwise repeat it for each product.
        query = tl.load(_chunk_of(q, tokens, key_head, dims), now & is_dim, 0.0, volatile=CPU)
        key = tl.load(_chunk_of(k, tokens, key_head, dims), now & is_dim, 0.0, volatile=CPU)
        wide_query, wide_key = query.to(tl.float32), key.to(tl.float32)
        log_decay, strength = _gated(gates, tokens, head, real)
        _fetch(out, tokens, head, rows, now & is_row, CPU)
        # -inf would be NaN in a product.
        log_decay = tl.where(real, tl.where(log_decay < -1e4, -1e4, log_decay), 0.0)
        # From token j to token i, summed anew: a difference of running sums would cancel.
        since = tl.where(i > j, log_decay[:, None], 0.0)
        between = tl.exp(_dot(tl.where(i >= j, 1.0, 0.0), since))
        before, after = tl.exp(tl.cumsum(log_decay)), tl.exp(tl.sum(since, 0))
        scores = _deep_dot(query, tl.trans(key), CPU, FORM) * between
        q_scale = tl.full((CHUNK,), 1.0, tl.float32)
        if gates.DELTA:
            q_scale = tl.rsqrt((tl.sum(wide_query * wide_query, 1) + L2_EPSILON) * num_dims)
        _fetch(q, tokens + CHUNK, key_head, dims, soon & is_dim, CPU)
        result = _deep_dot(wide_query, state, CPU, FORM) * (before * q_scale)[:, None]
        _fetch(k, tokens + CHUNK, key_head, dims, soon & is_dim, CPU)
        value = tl.load(_chunk_of(v, tokens, head, rows), now & is_row, 0.0).to(tl.float32)
        if gates.DELTA:
            k_scale = tl.rsqrt(tl.sum(wide_key * wide_key, 1) + L2_EPSILON)
            likeness = _deep_dot(key, tl.trans(key), CPU, FORM) * between * k_scale[None, :]
            lower = tl.where(i > j, likeness * (strength * k_scale)[:, None], 0.0)
            missing = value - _deep_dot(wide_key, state, CPU, FORM) * (before * k_scale)[:, None]
            # With the keys' scales, so that the keys can stay as they came.
            mixing = _inverse(lower, CHUNK) * strength[None, :] * k_scale[:, None]
            update = _dot(mixing, missing)
        else:
            update = value * strength[:, None]
            result += _of_head(gates.skips, head) * value
        result = _dot(tl.where(i >= j, scores * q_scale[:, None], 0.0), update, result)
        _fetch(v, tokens + CHUNK, head, rows, soon & is_row, CPU)
        faded = state * tl.exp(tl.sum(log_decay))
        state = _dot(tl.trans(wide_key), update * after[:, None], faded)
        tl.store(_chunk_of(out, tokens, head, rows), result, now & is_row)
    slot = destination(batch, seq, 0)
    written = (rows[:, None] < num_rows * (slot >= 0)) & is_dim
    tl.store(
        _state_tile(states, slot, head, rows[:, None], dims[None, :]), tl.trans(state), written
    )


def check_heads(out: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec) -> tuple[int, int]:
    """Gives the tokens and the heads."""
    tokens, heads, _ = v.expect(FLOATS, "tokens", "heads", "head_size")
    out.expect(v.dtype, *v.shape)
    _, groups, dims = k.expect(v.dtype, tokens, "groups", "state_size")
    q.expect(v.dtype, *k.shape)
    if not (groups and dims) or heads % groups:
        raise k.error(f"heads that are not empty, in a number that divides {heads}", k.shape)
    if dims > _MOST_DIMS:
        raise UnsupportedError(f"{k.name}: expected heads of at most {_MOST_DIMS}, got {dims}")
    return tokens, heads


def scan(
    target: Target,
    out: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    states: TensorSpec,
    gates: DeltaGates | MambaGates,
    given: Addressing,
) -> Launches:
    (tokens, heads, rows), (_, groups, dims) = v.shape, k.shape
    slots, *_ = states.expect(FLOATS, "slots", heads, rows, dims)
    batch = yield from plan_batch(target, given, tokens, slots)
    seqs, most_rows = batch.sources.size, max(power_of_two(rows), 16)
    tensors = {"out": out, "q": q, "k": k, "v": v, "states": states}
    shared: dict[str, Any] = {
        **{name: strided(x) for name, x in tensors.items()},
        "gates": gates,
        "batch": batch,
        "group": heads // groups,
        "num_rows": rows,
        "num_dims": dims,
        "CPU": not target.gpu_tiles,
        "DIMS": max(power_of_two(dims), 16),
    }
    tile = min(target.tile("STEP_ROWS", cpu=(64, 128, 32), gpu=(16, 32)), most_rows)
    yield Launch(
        _step_kernel,
        (heads, seqs, ceil_div(rows, tile) if target.gpu_tiles else 1),
        work=seqs * heads * rows * dims,
        uneven=tokens > seqs,
        ROWS=tile,
        **shared,
    )
    if given.query_starts and not given.num_accepted:
        tile = min(target.tile("ROWS", cpu=(128, 64), gpu=(16, 32)), most_rows)
        yield Launch(
            _chunk_kernel,
            (heads, seqs, ceil_div(rows, tile)),
            work=(tokens + seqs) * heads * rows * dims,
            uneven=True,
            num_warps=8,
            num_stages=1,
            FORM="tf32x3" if target.arch.startswith("sm_") else "ieee",  # there, ieee spills
            CHUNK=16,
            ROWS=tile,
            **shared,
        )
