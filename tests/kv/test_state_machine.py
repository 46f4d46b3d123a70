"""Seeded random operations and failures, against a list of tokens per sequence and layer."""

import contextlib
import copy
import random
from collections import Counter

import pytest
import torch
from kv_model import HEADS, ROPE, SIZE, attention, audit, books, drop, encoded, make

from flagops import ops
from flagops.kv import Batch, CacheFullError

SEQS, LAYERS = range(4), range(2)
MOVERS = ("copy_blocks", "swap_blocks", "rotary_shift", "reshape_and_cache_flash")
RAW = torch.randn(2, 8000, HEADS, SIZE, generator=torch.Generator().manual_seed(0))


class InjectedError(Exception):
    pass


@contextlib.contextmanager
def failing(name, survivors):
    """One call of the op fails, after `survivors` have succeeded."""
    real, calls = getattr(ops, name), iter(range(10**6))

    def op(*arguments):
        if next(calls) == survivors:
            raise InjectedError
        real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, name, op)
        yield


class Machine:
    """A token is (position, age, its row of RAW). The model changes after the cache has."""

    def __init__(self, seed, windows, path):
        self.random, self.windows, self.path = random.Random(seed), windows, path
        self.cache = make(14, 4, window=windows)
        self.model = {(seq, layer): [] for seq in SEQS for layer in LAYERS}
        self.rows = self.age = 0

    def following(self, seq):
        return 1 + max((t[0] for layer in LAYERS for t in self.model[seq, layer]), default=-1)

    def span(self, seq):
        p0, p1 = (self.random.randint(-3, self.following(seq) + 1) for _ in "01")
        return p0, p1, lambda position: p0 <= position and (p1 < 0 or position < p1)

    def change(self, seq, move):
        for layer in LAYERS:
            tokens = [(move(t[0]), *t[1:]) for t in self.model[seq, layer]]
            self.model[seq, layer] = sorted(t for t in tokens if t[0] >= 0)

    def token(self, position):
        self.rows, self.age = self.rows + 1, self.age + 1
        return position, self.age, self.rows

    def tensors(self, tokens, layer):
        positions = torch.tensor([t[0] for t in tokens], dtype=torch.int64)
        raw = RAW[layer, [t[2] for t in tokens]]
        return positions, encoded(raw, positions, ROPE), raw

    def expire(self, seq):
        """The cache may let go of the oldest tokens, if they are outside the window."""
        for layer, window in enumerate(self.windows):
            tokens = self.model[seq, layer]
            gone = len(tokens) - self.cache.internal.ledger(layer).view(seq).count
            if window and gone > 0:
                assert tokens[gone - 1][0] <= self.following(seq) - window
                del tokens[:gone]

    def append(self, seq):
        tokens = [self.token(self.following(seq) + i) for i in range(self.random.randint(1, 9))]
        _, keys, values = zip(*(self.tensors(tokens, layer) for layer in LAYERS), strict=True)
        self.cache.append(seq, torch.stack(keys), torch.stack(values))
        for layer in LAYERS:
            self.model[seq, layer] += tokens
        self.expire(seq)

    def decode(self, _):
        following, owners, positions = {s: self.following(s) for s in SEQS}, [], []
        for _ in range(self.random.randint(1, 7)):
            first = self.random.choice(SEQS)
            level = [s for s in SEQS if s != first and following[s] == following[first]]
            owners.append((first, *(s for s in level if self.random.random() < 0.5)))
            positions.append(following[first])
            following.update(dict.fromkeys(owners[-1], following[first] + 1))

        def compute(ubatch):
            tokens = [self.token(positions[i]) for i in ubatch.indices]
            assert ubatch.positions.tolist() == [t[0] for t in tokens]
            model = {key: list(held) for key, held in self.model.items()}
            for layer, window in enumerate(self.windows):
                for i, token in zip(ubatch.indices, tokens, strict=True):
                    for seq in owners[i]:
                        model[seq, layer].append(token)
                _, keys, values = self.tensors(tokens, layer)
                out = ubatch.attend(layer, keys, keys, values)
                for row, i in enumerate(ubatch.indices):
                    held, *data = self.tensors(model[owners[i][0], layer], layer)
                    wanted = attention(keys[row], positions[i], *data, held, window)
                    assert torch.allclose(out[row], wanted, atol=2e-4)
            if self.random.random() < 0.1:
                raise InjectedError
            self.model, self.progressed = model, True
            return torch.tensor(ubatch.indices)

        split = self.random.choice(["simple", "equal", "seq"])
        try:
            result = self.cache.decode(Batch(owners), compute, self.random.randint(1, 5), split)
            assert result.tolist() == list(range(len(owners)))
        finally:
            for seq in SEQS:
                self.expire(seq)

    def remove(self, seq):
        p0, p1, inside = self.span(seq)
        everyone = self.random.random() < 0.1
        assert self.cache.seq_rm(-1 if everyone else seq, p0, p1)
        for one in SEQS if everyone else [seq]:
            self.change(one, lambda p: -1 if inside(p) else p)

    def copy(self, seq):
        to, (p0, p1, inside) = self.random.choice(SEQS), self.span(seq)
        if to != seq and self.random.random() < 0.5:
            self.cache.seq_rm(to)
            self.change(to, lambda p: -1)
            p0, p1, inside = -1, -1, lambda p: True
        self.cache.seq_cp(seq, to, p0, p1)
        for layer in LAYERS:
            held = self.model[to, layer]
            added = [t for t in self.model[seq, layer] if inside(t[0]) and t not in held]
            self.model[to, layer] = sorted(held + added)

    def keep(self, seq):
        self.cache.seq_keep(seq)
        for other in set(SEQS) - {seq}:
            self.change(other, lambda p: -1)

    def add(self, seq):
        (p0, p1, inside), delta = self.span(seq), self.random.randint(-5, 5)
        self.cache.seq_add(seq, p0, p1, delta)
        self.change(seq, lambda p: p + delta if inside(p) else p)

    def divide(self, seq):
        (p0, p1, inside), divisor = self.span(seq), self.random.randint(1, 3)
        self.cache.seq_div(seq, p0, p1, divisor)
        self.change(seq, lambda p: p // divisor if inside(p) else p)

    def tidy(self, _):
        self.progressed, free = True, self.cache.free_blocks
        self.random.choice([self.cache.update, self.cache.defrag])()
        assert self.cache.free_blocks >= free

    def reload(self, seq):
        if self.following(seq):
            to = self.random.choice(SEQS)
            self.cache.save(seq, self.path)
            if self.random.random() < 0.2:
                self.path.write_bytes(self.path.read_bytes()[: -self.random.randint(1, 600)])
                with pytest.raises(ValueError, match="truncated") as refusal:
                    self.cache.load(to, self.path)
                raise InjectedError from refusal.value
            self.cache.load(to, self.path)
            self.age += 10**6
            offset = self.age - min(t[1] for i in LAYERS for t in self.model[seq, i])
            for layer in LAYERS:
                self.model[to, layer] = [(p, a + offset, r) for p, a, r in self.model[seq, layer]]
            self.age = max(t[1] for i in LAYERS for t in self.model[to, i])

    def drop(self, seq):
        """From the first layer only. The second keeps every token, and so the next position."""
        tokens = self.model[seq, 0]
        if self.windows[1] is None:
            gone = [i for i in range(len(tokens) - 1) if self.random.random() < 0.4]
            self.progressed = True
            try:
                drop(self.cache, seq, 0, gone)
            finally:  # packing can fail after the tokens have gone
                if self.cache.internal.ledger(0).view(seq).count < len(tokens):
                    self.model[seq, 0] = [t for i, t in enumerate(tokens) if i not in gone]
                self.cache.internal.ledger(0).view(seq).evicted = False

    def compare(self):
        audit(self.cache)
        reader = copy.deepcopy(self.cache)  # reading would apply the shifts that should pile up
        for (seq, layer), tokens in self.model.items():
            view = self.cache.internal.ledger(layer).view(seq)
            assert [view.positions[i] for i in view.order()] == [t[0] for t in tokens]
            assert self.cache.seq_pos_max(seq) == self.following(seq) - 1
            if tokens:
                _, keys, values = self.tensors(tokens, layer)
                _, got_keys, got_values = reader.read(seq, layer)
                assert torch.equal(got_values, values)
                assert torch.allclose(got_keys, keys, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("windows", [(None, None), (None, 6), (5, 5)], ids=str)
def test_random_operations_match_the_model(seed, windows, tmp_path):
    machine, outcomes = Machine(seed, windows, tmp_path / "state"), Counter()
    weights = {"append": 9, "decode": 8, "remove": 3, "copy": 5, "add": 4, "divide": 2}
    weights |= {"keep": 0.5, "tidy": 2, "reload": 2, "drop": seed}
    for name in machine.random.choices(list(weights), list(weights.values()), k=250):
        before, machine.progressed = books(machine.cache), name == "copy"
        fault = failing(machine.random.choice(MOVERS), machine.random.randint(0, 1))
        try:
            with fault if machine.random.random() < 0.3 else contextlib.nullcontext():
                getattr(machine, name)(machine.random.choice(SEQS))
            outcomes["done"] += 1
        except (CacheFullError, InjectedError) as error:
            outcomes[type(error)] += 1
            # A decode that has room may defragment before its first micro-batch fails.
            if not machine.progressed and (name, type(error)) != ("decode", InjectedError):
                assert books(machine.cache) == before
        machine.compare()
    assert outcomes["done"] > 100 and outcomes[InjectedError]
    assert outcomes[CacheFullError] or all(windows)
    machine.cache.seq_rm(-1)
    assert (machine.cache.free_blocks, machine.cache.bytes_in_use) == (14, 0)
