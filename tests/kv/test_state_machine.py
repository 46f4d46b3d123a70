"""Seeded random operations, failures and interrupts, against lists of tokens.

For a long run:
PYTHONPATH=tests/support python tests/kv/test_state_machine.py STEPS [FIRST_SEED [WORD_OF_KINDS]]
"""

import contextlib
import copy
import pickle
import random
import re
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from kv_model import (
    HEADS,
    ROPE,
    SIZE,
    advance,
    audit,
    books,
    digest,
    drop,
    interrupted,
    make,
    refuses,
)

from flagops import ops
from flagops.errors import FileFormatError, UnsupportedError
from flagops.eviction import Eviction
from flagops.eviction.driver import EvictionDriver
from flagops.kv import Batch, CacheFullError, Status
from flagops.kv.layers import Layers

SEQS, LAYERS, BLOCKS = range(4), range(2), 14
MOVERS = ("copy_blocks", "swap_blocks", "rotary_shift", "reshape_and_cache_flash")
ROWS = 8000
RAW = np.random.default_rng(0).standard_normal((2, ROWS, HEADS, SIZE), np.float32)
RAW[:, 0] = 0  # what a skipped layer holds
PAIRS = RAW[..., : SIZE // 2] + 1j * RAW[..., SIZE // 2 :]
HEAD = np.arange(HEADS)
TURNS = np.exp(1j * np.r_[:ROWS, -ROWS:0][:, None] * ROPE.inv_freq.double().numpy())  # by position
TURNS = TURNS.astype(np.complex64)
TOKENS = {"granularity": "per_token", "start_tokens": 1, "recent_tokens": 2}
GROUPS = {"group_size": 2, "start_tokens": 2, "recent_tokens": 2}
KINDS = {  # the layers' windows, and the eviction
    "plain": ((None, None), None),
    "one window": ((None, 6), None),
    "windows": ((5, 5), None),
    "h2o": ((None, None), Eviction.preset("h2o", 7, **TOKENS)),
    "groups": ((None, 6), Eviction.preset("adaptive-rkv", 8, **GROUPS)),
    "rerotate": ((None, None), Eviction.preset("snapkv", 7, rerotate=True, **TOKENS)),
    "per head": ((None, None), Eviction.preset("rkv-paper", 6, window_size=2, buffer=2)),
    "hybrid": ((None, None), None),
    "hybrid with a window": ((None, 6), None),
}
# Layer 1 has a state beside its pages, 2 has states alone, and 3 reads the pages of 0.
STATES = {(1, "scan"): ((2, 3), torch.int64), (2, "conv"): ((3,), torch.bfloat16)}
STATES[2, "delta"] = (2, 2, 2), torch.float32
WEIGHTS = {"append": 7, "decode": 3, "remove": 6, "copy": 6, "cut_fork": 2, "add": 4, "divide": 2}
WEIGHTS |= {"keep": 0.5, "tidy": 2, "read": 1, "drop": 0.5, "skip": 0.7, "grow": 0.02}
WEIGHTS |= {"reload": 0.3, "duplicate": 0.3}


class InjectedError(UnsupportedError):
    """As an op refuses: before it writes."""


@contextlib.contextmanager
def failing(name, survivors):
    """One call of the op fails, after `survivors` have succeeded."""
    real, calls = getattr(ops, name), iter(range(10**6))

    def op(*arguments):
        if next(calls) == survivors:
            raise InjectedError
        real(*arguments)

    setattr(ops, name, op)
    try:
        yield
    finally:
        setattr(ops, name, real)


def tensors(tokens, layers, pending=0):
    """Positions, keys and values. The keys have yet to turn by `pending`."""
    table = np.fromiter(chain.from_iterable(tokens), np.int64).reshape(-1, 5)
    rows, at = table[:, 2:4], (table[:, 0] - pending)[:, None] + table[:, 4:] * HEAD
    turned = PAIRS[layers, rows, HEAD] * TURNS[at]
    keys = np.concatenate([turned.real, turned.imag], -1, dtype=np.float32)
    return table[:, 0], keys, RAW[layers, rows, HEAD]


def close(got, wanted, tolerance=1e-4):
    return got.shape == wanted.shape and abs(got - wanted).max(initial=0) <= tolerance


class Machine:
    """A token is (position, age, each head's row of RAW, how far the second head's key is ahead).

    A rule puts what it expects in `after` before it calls the cache. If that call fails, the cache
    must match `model`, and if it is interrupted, either of them or refuse all use.
    """

    refusals, decodes = "unequal n", ("decode",)
    weights = WEIGHTS

    def __init__(self, seed, kind, path):
        self.random, self.path = random.Random(seed), path
        self.windows, self.eviction = KINDS[kind]
        self.per_head = kind == "per head"
        self.use(self.make())
        self.model = self.after = {(seq, layer): [] for seq in SEQS for layer in LAYERS}
        self.rows = self.age = 0
        self.outcomes, self.lengths = Counter(), {}

    def make(self):
        return make(BLOCKS, 4, window=self.windows)

    def use(self, cache):
        self.cache, self.watcher = cache, self.eviction and EvictionDriver(cache, self.eviction)

    def view(self, seq, layer):
        store = self.cache._store
        return store.ledgers[store.served[layer]].view(seq)

    def following(self, seq, model=None):
        """Evicted tokens still count, so a sequence that has lost some can stand further on."""
        lists = [(model or self.model)[seq, layer] for layer in LAYERS]
        views = [self.view(seq, layer) for layer in LAYERS]
        return max([0, *(x[-1][0] + 1 for x in lists if x), *(x.next for x in views if x.evicted)])

    def span(self, seq):
        end = self.following(seq) + 1
        p0, p1 = self.random.randint(-3, end), self.random.randint(-3, end)
        return p0, p1, lambda position: p0 <= position and (p1 < 0 or position < p1)

    def change(self, seq, move):
        for layer in LAYERS:
            tokens = [(move(t[0]), *t[1:]) for t in self.model[seq, layer]]
            self.after[seq, layer] = sorted(t for t in tokens if t[0] >= 0)

    def token(self, position):
        self.rows, self.age = self.rows % (ROWS - 1) + 1, self.age + 1
        return position, self.age, self.rows, self.rows, 0

    def reached(self):
        """A rule of several calls has finished one."""
        self.model, self.after, self.progressed = self.after, dict(self.after), True

    def append(self, seq):
        start = self.following(seq)
        tokens = [self.token(start + i) for i in range(self.random.randint(1, 9))]
        _, keys, values = tensors(tokens, np.array(LAYERS)[:, None, None])
        for layer in LAYERS:
            self.after[seq, layer] = self.model[seq, layer] + tokens
        self.cache.append(seq, torch.from_numpy(keys), torch.from_numpy(values))

    def decode(self, _, given=()):
        following, owners = {s: self.following(s) for s in SEQS}, [*given]
        rerotates = (
            self.eviction and self.eviction.rerotate
        )  # between micro-batches, it parts owners
        size, share = self.random.randint(1, 5), 0 if rerotates else 0.5
        for _ in range(0 if given else self.random.randint(1, 7)):
            first = self.random.choice(SEQS)
            level = [s for s in SEQS if s != first and following[s] == following[first]]
            owners.append((first, *(s for s in level if self.random.random() < share)))
            following.update(dict.fromkeys(owners[-1], following[first] + 1))

        self.owners = owners

        def compute(ubatch):
            if self.after != self.model:
                self.reached()
            model, tokens = self.expired(self.model), []
            for i, position in zip(ubatch.indices, ubatch.positions.tolist(), strict=True):
                tokens.append(self.token(position))
                for seq in owners[i]:
                    assert position == standing[seq]
                    standing[seq] += 1
                    for layer in LAYERS:
                        model[seq, layer] = [*model[seq, layer], tokens[-1]]
            watcher = self.watcher
            with watcher.deciding(ubatch, ()) if watcher else contextlib.nullcontext() as decisions:
                for layer in LAYERS:
                    held = [model[owners[i][0], layer] for i in ubatch.indices]
                    self.attend(ubatch, layer, tokens, held)
            if watcher:
                watcher.schedule(ubatch, decisions)
                for seq, layers, (_, seen, keep) in decisions:
                    for row, layer in enumerate(layers if keep is not None else ()):
                        kept = seen.pages.order[row][keep[row]].tolist()
                        model[seq, layer] = self.survivors(model[seq, layer], seq, layer, kept)
                        standing[seq] = len(kept) if rerotates else standing[seq]
            if self.may_fail and self.random.random() < 0.1:
                raise InjectedError
            self.after, self.computed = model, True
            return torch.tensor(ubatch.indices)

        split, self.computed = self.random.choice(["simple", "equal", "seq"]), False
        standing = {s: self.following(s) for s in SEQS}
        try:
            result = self.cache.decode(Batch(owners), compute, size, split)
        except (CacheFullError, UnsupportedError):
            if self.computed:
                self.reached()
            raise
        assert result.tolist() == list(range(len(owners)))

    def attend(self, ubatch, layer, tokens, held, reader=None):
        """Each token asks with its own key, over the list that `held` has for it."""
        count, window = len(tokens), self.windows[layer] or 2**40
        at, keys, values = tensors([*tokens, *(t for own in held for t in own)], layer)
        query, value = torch.from_numpy(keys[:count]), torch.from_numpy(values[:count])
        given = (reader, query) if reader else (layer, query, query, value)
        out = ubatch.attend(*given).numpy()
        rows = np.arange(count)
        behind = at[:count, None] - at[count:]
        own = rows[:, None] == rows.repeat([len(x) for x in held])
        logits = np.einsum("qhd,nhd->hqn", keys[:count], keys[count:]) * SIZE**-0.5
        weights = np.exp(logits) * (own & (behind >= 0) & (behind < window))
        weights /= weights.sum(2, keepdims=True)
        assert close(out, np.einsum("hqn,nhd->qhd", weights, values[count:]), 2e-4)

    def survivors(self, tokens, seq, layer, entries):
        """The choice is the policy's. What is checked is that the cache carries it out."""
        self.outcomes["evictions"] += 1
        token = dict(zip(self.view(seq, layer).order(), tokens, strict=True))
        if self.per_head:
            pairs = [(token[a], token[b]) for a, b in zip(*entries, strict=True)]
            kept = sorted((*a[:3], b[3], b[0] + b[4] - a[0]) for a, b in pairs)
        else:
            kept = sorted(token[entry] for entry in entries)
        assert len(kept) <= self.eviction.max_tokens
        return [(i, *t[1:]) for i, t in enumerate(kept)] if self.eviction.rerotate else kept

    def skip(self, seq):
        """By hand, attending in no layer."""
        start = self.following(seq)
        tokens = [self.token(start + i) for i in range(self.random.randint(1, 5))]
        state = self.cache.init_batch(Batch([seq] * len(tokens)))
        if state.status == Status.SUCCESS:
            state.apply()
            for i in LAYERS:
                self.after[seq, i] = self.model[seq, i] + [(*t[:2], 0, 0, 0) for t in tokens]
            state.next()

    def remove(self, seq):
        p0, p1, inside = self.span(seq)
        everyone = self.random.random() < 0.1
        for one in SEQS if everyone else [seq]:
            self.change(one, lambda p: -1 if inside(p) else p)
        assert self.cache.seq_rm(-1 if everyone else seq, p0, p1)

    def cut(self, seq, p0, p1):
        self.change(seq, lambda p: -1 if p0 <= p < p1 else p)
        self.cache.seq_rm(seq, p0, p1)
        self.reached()

    def copy(self, seq, to=None):
        whole, (p0, p1, inside) = to is not None or self.random.random() < 0.5, self.span(seq)
        to = self.random.choice(SEQS) if to is None else to
        # Forks that were evicted per head hold different keys under one token's name.
        if to != seq and (whole or self.per_head):
            self.cut(to, 0, 2**30)
        if whole:
            p0, p1, inside = -1, -1, lambda p: True
        for layer in LAYERS:
            held = self.model[to, layer]
            names = {t[:2] for t in held}
            added = [t for t in self.model[seq, layer] if inside(t[0]) and t[:2] not in names]
            self.after[to, layer] = sorted(held + added)
        self.cache.seq_cp(seq, to, p0, p1)

    def cut_fork(self, seq):
        """Cut the middle, fork, and cut the end of one of the two."""
        to = self.random.choice([other for other in SEQS if other != seq])
        p0, p1, end = sorted(self.random.randint(0, self.following(seq)) for _ in range(3))
        self.cut(seq, p0, p1)
        self.copy(seq, to)
        self.reached()
        self.cut(self.random.choice([seq, to]), end, 2**30)

    def keep(self, seq):
        for other in set(SEQS) - {seq}:
            self.change(other, lambda p: -1)
        self.cache.seq_keep(seq)

    def add(self, seq):
        (p0, p1, inside), delta = self.span(seq), self.random.randint(-5, 5)
        self.change(seq, lambda p: p + delta if inside(p) else p)
        self.cache.seq_add(seq, p0, p1, delta)

    def divide(self, seq):
        (p0, p1, inside), divisor = self.span(seq), self.random.randint(1, 3)
        self.change(seq, lambda p: p // divisor if inside(p) else p)
        self.cache.seq_div(seq, p0, p1, divisor)

    def tidy(self, _):
        self.progressed, free = True, self.cache.free_blocks
        self.random.choice([self.cache.update, self.cache.defrag])()
        assert self.cache.free_blocks >= free

    def grow(self, _):
        Layers(self.cache).grow(1)

    def read(self, seq, cache=None):
        for layer in LAYERS:
            if tokens := self.model[seq, layer]:
                got = (cache or self.cache).read(seq, layer)
                for x, y, tolerance in zip(got, tensors(tokens, layer), (0, 1e-4, 0), strict=True):
                    assert close(x.numpy(), y, tolerance)

    def duplicate(self, _):
        pickles = self.random.random() < 0.7
        self.use(pickle.loads(pickle.dumps(self.cache)) if pickles else copy.deepcopy(self.cache))

    def reload(self, seq):
        if not (ages := [t[1] for layer in LAYERS for t in self.model[seq, layer]]):
            return
        to = self.random.choice(SEQS)
        self.cache.save(seq, self.path)
        if self.random.random() < 0.2:
            whole, at = self.path.read_bytes(), -self.random.randint(1, 64)
            flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at:][1:]
            self.path.write_bytes(self.random.choice([whole[: 9 * at], flipped]))
            with pytest.raises(FileFormatError, match="truncated, damaged"):
                self.cache.load(to, self.path)
            raise InjectedError
        offset = self.age + 1 - min(ages)
        self.age = max(ages) + offset
        for layer in LAYERS:
            self.after[to, layer] = [(t[0], t[1] + offset, *t[2:]) for t in self.model[seq, layer]]
        self.cache.load(to, self.path)

    def drop(self, seq):
        """From the first layer only."""
        tokens = self.model[seq, 0]
        if self.windows[1] is None:
            gone = [i for i in range(len(tokens) - 1) if self.random.random() < 0.4]
            self.after[seq, 0] = [t for i, t in enumerate(tokens) if i not in gone]
            drop(self.cache, seq, 0, gone)

    def expired(self, model):
        """Less the oldest tokens that the cache has let go of, if they are outside the window."""
        model, step = dict(model), self.cache._store.open_ubatch
        for (seq, layer), tokens in model.items():
            if window := self.windows[layer]:
                placed = sum(len(r.positions) for r in step.runs if seq in r.owners) if step else 0
                gone = len(tokens) + placed - self.view(seq, layer).count
                if gone > 0 and tokens[gone - 1][0] <= tokens[-1][0] + 1 - window:
                    model[seq, layer] = tokens[gone:]
        return model

    def matches(self, model, checked):
        """Looks into the pool, since reading would apply the shifts that should pile up.

        Lists that are in `checked` are passed over.
        """
        store, tokens, places, pending = self.cache._store, [], [], []
        for (seq, layer), own in model.items():
            if own == checked.get((seq, layer)):
                continue
            ledger = store.ledgers[store.served[layer]]
            view = ledger.views.get(seq)
            order = view.order() if view else ()
            if [view.positions[i] for i in order] != [t[0] for t in own]:
                return False
            tokens += own
            for entry in order:
                block, offset = view.blocks[entry >> 2], entry & 3
                places += layer, block, offset
                pending.append(ledger.shifts[block][offset] if block in ledger.shifts else 0)
        if not tokens:
            return True
        layers, blocks, offsets = np.array(places, dtype=np.int64).reshape(-1, 3).T
        _, *wanted = tensors(tokens, layers[:, None], np.array(pending, dtype=np.int64))
        got = [x.numpy()[layers, blocks, :, offsets] for x in store.storage.pages[0].tensors]
        for blank, slots in store.storage.pages[0]._blanks.items():
            zeros = np.isin(layers, blank) & np.isin(blocks * 4 + offsets, list(slots))
            got[0][zeros] = got[1][zeros] = 0
        return close(got[0], wanted[0]) and close(got[1], wanted[1], 0)

    def step(self, name, faults, interrupts, whole):
        self.after, self.progressed, self.may_fail = dict(self.model), False, True
        chance, age, fault = self.random.random(), self.cache._store.age, contextlib.nullcontext()
        if chance < faults:
            fault = failing(self.random.choice(MOVERS), self.random.randint(0, 1))
        elif chance < faults + interrupts and name not in (
            "skip",
            "abandon",
        ):  # they leave a micro-batch open
            error = self.random.choice([KeyboardInterrupt, TimeoutError])
            fault = interrupted(self.random.randint(0, self.lengths.get(name, 200)), error)
            self.may_fail = False
        before, passed, checked = books(self.cache), None, {} if whole else self.model
        try:
            with fault as passed:
                getattr(self, name)(self.random.choice(SEQS))
            outcome, allowed = "done", [self.after]
        except (CacheFullError, UnsupportedError) as error:
            cause = "has let go of" if any(self.windows) else None
            assert type(error) is not UnsupportedError or re.search(
                f"{self.refusals}|{cause}", str(error)
            )
            outcome, allowed, self.error = type(error).__name__, [self.model], str(error)
            # A decode that has room may defragment before its first micro-batch fails.
            planned = name not in self.decodes or str(error).startswith("decode: ")
            assert self.progressed or not planned or books(self.cache) == before
        except (KeyboardInterrupt, TimeoutError):
            if not passed:
                raise
            outcome, allowed, checked = "interrupted", [self.model, self.after], {}
            if self.cache._store.age != age:  # a load can change nothing but ages
                allowed.reverse()
        if passed:
            self.lengths[name] = len(passed) * (1 + (outcome == "interrupted")) + 50
        if refuses(self.cache):
            # An op that fails while a final micro-batch evicts leaves that half done.
            assert outcome == "interrupted" or (outcome == "InjectedError" and self.watcher)
            self.cache.clear()
            outcome, allowed = "refused all use", [{key: [] for key in self.model}]
        assert self.cache._store.open_ubatch is None
        if name in ("append", "skip", *self.decodes):
            allowed = map(self.expired, allowed)
        self.model = next((model for model in allowed if self.matches(model, checked)), None)
        assert self.model, f"the cache is wrong after {name}: {outcome}"
        self.outcomes[outcome] += 1
        self.outcomes[name] += 1
        return outcome

    def run(self, steps, weights, faults, interrupts, thorough):
        """Unless `thorough`, sequences that a step should leave alone are checked one step in 4."""
        for i, name in enumerate(self.random.choices(list(weights), [*weights.values()], k=steps)):
            outcome = self.step(name, faults, interrupts, whole=thorough or i % 4 == 3)
            if thorough or i % 16 == 15 or outcome == "interrupted":
                audit(self.cache)
                for seq in SEQS:
                    lists = [self.model[seq, layer] for layer in LAYERS]
                    top = max((x[-1][0] for x in lists if x), default=-1)
                    assert self.cache.seq_pos_max(seq) == top
            if thorough:
                list(map(partial(self.read, cache=copy.deepcopy(self.cache)), SEQS))
        self.cache.seq_rm(-1)
        assert (self.cache.free_blocks, self.cache.bytes_in_use) == (self.cache.num_blocks, 0)
        return self.outcomes


class HybridMachine(Machine):
    """Layer 0 has all of a sequence's tokens, so its states must be the digest of that list."""

    refusals, decodes = "recurrent state", ("decode", "append", "together")
    weights = WEIGHTS | {"drop": 0, "cut_fork": 0.5, "grow": 1, "reload": 2, "duplicate": 1}
    weights |= {"decode": 6, "together": 2, "restart": 2, "slide": 2, "abandon": 1}

    def make(self):
        states = [{n: x for (i, n), x in STATES.items() if i == layer} for layer in range(4)]
        return make(
            BLOCKS, 4, 4, [HEADS, HEADS, None, None], window=[*self.windows, None, None],
            reads=[None, None, None, 0], states=states, num_states=5,
        )  # fmt: skip

    def attend(self, ubatch, layer, tokens, held):
        super().attend(ubatch, layer, tokens, held)
        if not layer:
            super().attend(ubatch, 0, tokens, held, reader=3)
        for name in list(STATES)[layer::2]:
            with ubatch.state(*name) as state:
                advance(state, [token[2] for token in tokens])
                if self.may_fail and self.random.random() < 0.02:
                    raise InjectedError

    def append(self, seq):
        self.decode(seq, [(seq,)] * self.random.randint(1, 9))

    def together(self, seq):
        """Forks share some tokens, and then part."""
        forks = [other for other in SEQS if self.model[other, 0] == self.model[seq, 0]]
        self.decode(seq, [tuple(forks)] * 2 + [(other,) for other in forks])

    def restart(self, seq):
        self.cut(seq, 0, 2**30)

    def slide(self, seq):
        delta = self.random.randint(-2, 4)
        self.change(seq, lambda p: p + delta)
        self.cache.seq_add(seq, -1, -1, delta)

    def abandon(self, seq):
        """Another change comes before the micro-batch has written all its states."""
        state = self.cache.init_batch(Batch([seq] * 3))
        if state.status == Status.SUCCESS:
            state.apply()
            with state.ubatch.state(2, "conv") as conv:
                advance(conv, [1, 2, 3])
            self.cache.seq_rm(len(SEQS))

    def grow(self, _):
        layers, cache = Layers(self.cache), self.cache
        self.progressed = True
        if cache.free_states > 2:
            layers.shrink(cache.num_states - 2, states=True)
        else:
            layers.grow(1, states=self.random.random() < 0.7)

    def wanted(self, tokens, dtype):
        """A micro-batch that attended in no layer has left zeros."""
        rows = [0] + [token[2] for token in tokens]
        return digest(rows[len(rows) - rows[::-1].index(0) :], dtype)

    def matches(self, model, checked):
        store = self.cache._store
        for seq in SEQS:
            view, tokens = store.states.view(seq), model[seq, 0]
            if (view.first, view.top) != ((tokens[0][0], tokens[-1][0]) if tokens else (0, -1)):
                return False
            for pool in store.storage.states.values() if tokens else ():
                if (pool[view.blocks[-1] + 1] != self.wanted(tokens, pool.dtype)).any():
                    return False
        return super().matches(model, checked)

    def read(self, seq, cache=None):
        super().read(seq, cache)
        for (layer, name), (shape, dtype) in STATES.items() if self.model[seq, 0] else ():
            wanted = torch.full(shape, self.wanted(self.model[seq, 0], dtype), dtype=dtype)
            assert torch.equal((cache or self.cache).read_state(seq, layer)[name], wanted)

    def can_follow(self, before, name):
        """Whether each sequence would be empty or a whole one, with its distances unchanged."""
        if name in self.decodes:
            lists = {seq: tuple(before[seq, 0]) for seq in SEQS}
            for i, owners in enumerate(self.owners):
                if len({lists[seq] for seq in owners}) > 1:
                    return False
                lists |= dict.fromkeys(owners, i)
            return True

        def form(tokens):
            return [(t[0] - tokens[0][0], t[1] - tokens[0][1], t[2]) for t in tokens]

        wholes = [form(before[seq, 0]) for seq in SEQS]
        return all(
            form(self.after[seq, 0]) in [[], *(wholes if name in ("copy", "reload") else [own])]
            for seq, own in enumerate(wholes)
        )

    def step(self, name, faults, interrupts, whole):
        before = self.model
        outcome = super().step(name, faults, interrupts, whole)
        if outcome == "done" and name not in ("skip", "cut_fork"):
            assert self.can_follow(before, name)
        elif outcome == "UnsupportedError" and self.refusals in self.error:
            # A copy is refused even if the two have the same tokens so far.
            assert name in ("copy", "cut_fork") or not self.can_follow(before, name), self.error
            self.outcomes["refused for a state"] += 1
        return outcome


@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "hybrid" in kind])
def test_random_operations_on_a_hybrid_cache_match_the_model(seed, kind, tmp_path):
    machine = HybridMachine(seed, kind, tmp_path / "state")
    outcomes = machine.run(250, machine.weights, faults=0.2, interrupts=0.1 * seed, thorough=True)
    assert outcomes["done"] > 80 and outcomes["InjectedError"] and outcomes["refused for a state"]
    assert outcomes["interrupted"] or not seed
    assert machine.cache.free_states == machine.cache.num_states


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "hybrid" not in kind])
def test_random_operations_match_the_model(seed, kind, tmp_path):
    machine = Machine(seed, kind, tmp_path / "state")
    weights = WEIGHTS | {
        "append": 9,
        "decode": 8,
        "remove": 3,
        "reload": 2,
        "duplicate": 1,
        "drop": seed,
    }
    outcomes = machine.run(250, weights, faults=0.3, interrupts=0.05 * seed, thorough=True)
    assert outcomes["done"] > 100 and outcomes["InjectedError"]
    assert outcomes["CacheFullError"] or all(machine.windows) or machine.eviction
    assert outcomes["interrupted"] or not seed
    assert outcomes["evictions"] or not machine.eviction


def main(steps, first_seed=0, word="", length=500):
    kinds = [kind for kind in KINDS if word in kind]
    totals, seeds = Counter(), range(first_seed, first_seed - (-steps // length))
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            kind = kinds[seed % len(kinds)]
            machine = (HybridMachine if "hybrid" in kind else Machine)(
                seed, kind, Path(folder, "x")
            )
            try:
                totals += machine.run(
                    length, machine.weights, faults=0.1, interrupts=0.03, thorough=False
                )
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
            if seed % 200 == 199:
                print(f"seed {seed}: {time.process_time():.0f} s of CPU", flush=True)
    print(f"{len(seeds) * length:,} steps, nothing wrong, {time.process_time():.0f} s of CPU")
    print(*(f"{count:10,} {name}" for name, count in totals.most_common()), sep="\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
