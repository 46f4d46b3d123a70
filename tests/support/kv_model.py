"""What the KV cache's tests compare with: dense attention, plain rotation and a ledger audit."""

import contextlib
import inspect
import sys
from collections import Counter
from pathlib import Path

import torch

import flagops
from flagops.errors import FlagopsError
from flagops.kv import KVCache, Rope
from flagops.kv.layers import Layers

HEADS, SIZE = 2, 8
ROPE = Rope.from_base(100.0, SIZE)


def make(num_blocks=16, block_size=4, layers=2, heads=HEADS, size=SIZE, **options):
    """A cache whose unused slots hold NaN."""
    cache = KVCache(layers, heads, size, num_blocks, block_size, **{"rope": ROPE, **options})
    storage = cache._store.storage
    pages = [tensor for pages in storage.shapes for tensor in pages.tensors]
    for tensor in pages + [pool[1:] for pool in storage.states.values()]:
        tensor.view(torch.uint8).fill_(255)
    return cache


def encoded(raw, positions, rope=ROPE):
    """[..., tokens, heads, head_size], turned as complex numbers in float64."""
    result = raw.double().clone()
    if rope is not None:
        pairs = torch.arange(len(rope.inv_freq))
        a, b = (pairs, pairs + len(pairs)) if rope.is_neox else (2 * pairs, 2 * pairs + 1)
        angles = torch.as_tensor(positions).double()[:, None, None] * rope.inv_freq.double()
        turned = torch.complex(result[..., a], result[..., b]) * torch.exp(1j * angles)
        result[..., a], result[..., b] = turned.real, turned.imag
    return result.float()


def fill(cache, seq, count):
    """Append tokens whose values are their keys before rotation, and return those."""
    start = cache._store.next_position(seq)
    generator = torch.Generator().manual_seed(1000 * seq + start)
    raw = torch.randn(cache.num_layers, count, HEADS, SIZE, generator=generator)
    keys = [
        encoded(raw[i], range(start, start + count), x) for i, x in enumerate(cache._store.ropes)
    ]
    dtype = cache.dtype if cache.dtype.itemsize > 1 else torch.float32
    cache.append(seq, torch.stack(keys).to(dtype), raw.to(dtype))
    return raw


def drop(cache, seq, layer, tokens):
    """Evict tokens from one layer, by their places from oldest to newest."""
    layers = Layers(cache)
    layers.split()
    order = layers.held(seq, layer).order()
    layers.evict(seq, {layer: [order[token] for token in tokens]})


def attention(query, position, keys, values, positions, window=None, soft_cap=0.0, scale=None):
    """One query [heads, head_size] over [tokens, kv_heads, head_size]."""
    seen = (positions <= position) & (positions > position - (window or 2**40))
    keys, values = (x[seen].repeat_interleave(len(query) // HEADS, 1) for x in (keys, values))
    logits = torch.einsum("hd,nhd->hn", query, keys) * (scale or SIZE**-0.5)
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    return torch.einsum("hn,nhd->hd", logits.softmax(-1), values)


def digest(tokens, dtype, state=0):
    """A state that depends on each token and their order, and is exact in its dtype."""
    for token in tokens:
        state = (state * 31 + token) % (251 if dtype.is_floating_point else 2**31 - 1)
    return state


def advance(state, tokens):
    """As a `recurrent` op does: each run reads one row, and writes another."""
    pool, *tables = state
    sources, starts, goes_on, destinations = (x.tolist() for x in tables)
    assert starts[-1] == len(tokens) and not {*sources} & {*destinations}
    for run, source in enumerate(sources):
        (before,) = pool[source].unique().tolist()
        assert goes_on[run] or not (before or pool[destinations[run]].any())
        pool[destinations[run]] = digest(tokens[starts[run] : starts[run + 1]], pool.dtype, before)


def pending(cache, seq):
    ledger = cache._store.ledgers[0]
    view = ledger.view(seq)
    places = (divmod(slot, ledger.size) for slot in view.slots(view.order()))
    return [ledger.shifts[block][i] if block in ledger.shifts else 0 for block, i in places]


def books(cache):
    """Every layer's tables, to show that nothing has changed."""
    ledgers = [*map(cache._store.ledger, range(cache.num_layers)), cache._store.ledgers[-1]]
    return [
        (x.pool.free, {s: (list(v.blocks), list(v.positions), v.next) for s, v in x.views.items()})
        for x in ledgers
    ]


def audit(cache):
    """The invariants: above all, no page has leaked."""
    for ledger in (ledgers := cache._store.ledgers):
        views = [view for x in ledgers if x.pool is ledger.pool for view in x.views.values()]
        held = Counter(block for view in views for block in view.blocks)
        total = cache.num_states if ledger is cache._store.states else cache.num_blocks
        total *= ledger.pool.heads
        assert list(ledger.pool.refs) == [held[block] for block in range(total)]
        assert list(ledger.pool.taken) == [block in held for block in range(total)]
        assert ledger.pool.free == total - len(held)
        assert set(ledger.shifts) <= set(held)
        tokens = {}
        for view in ledger.views.values():
            entries = [i for i, position in enumerate(view.positions) if position >= 0]
            live = [view.positions[i] for i in entries]
            assert (view.count, view.top) == (len(live), max(live, default=-1))
            assert len(view.ages) == len(view.positions) == max(entries, default=-1) + 1
            assert (
                len({i // view.size for i in entries}) == len(set(view.blocks)) == len(view.blocks)
            )
            assert not view.ordered or live == sorted(live)
            if view.dense:
                assert list(view.positions) == list(range(view.top + 1 - len(live), view.top + 1))
            for i, slot in zip(entries, view.slots(entries), strict=True):
                token = view.positions[i], view.ages[i]
                assert ledger is cache._store.states or tokens.setdefault(slot, token) == token


_TRACED = tuple(str(Path(flagops.__file__).with_name(name)) for name in ("kv", "eviction"))


@contextlib.contextmanager
def interrupted(point, error=KeyboardInterrupt):
    """Raises at the cache's `point`-th line or return from 0, if any. Yields the points passed."""
    passed, earlier = [], sys.gettrace()

    def trace(frame, event, _):
        code = frame.f_code
        if event == "call":
            return trace if code.co_filename.startswith(_TRACED) else None
        if event == "line" or (event == "return" and not code.co_flags & inspect.CO_GENERATOR):
            passed.append((code, frame.f_lineno, event))
            if len(passed) - 1 == point:
                raise error
        return trace

    sys.settrace(trace)
    try:
        yield passed
    finally:
        sys.settrace(earlier)


def refuses(cache):
    try:
        cache.seq_pos_max(0)
    except FlagopsError as error:
        assert isinstance(error, RuntimeError) and "interrupted" in str(error)
        return True
    return False
