"""The worker's side of eviction, without an engine. tests/vllm/eviction has it in real ones."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from flagops import ops
from flagops.errors import UnsupportedError
from flagops.eviction import Eviction, Evictor, Policy
from flagops.kv import Rope
from flagops.vllm.eviction.compaction import Compactor, Pool, Scheduled, without_gaps
from flagops.vllm.eviction.timetable import RING, Timetable

LAYERS, BLOCK, WIDTH, PROMPT, SIZE = 2, 32, 8, 200, 64


class Engine:
    """Requests with a prompt in the cache. A token's value is its position."""

    def __init__(self, eviction, requests=2, device="cpu"):
        torch.manual_seed(0)
        shape = LAYERS * requests * WIDTH, BLOCK, 2, SIZE
        keys, values = torch.randn(shape, device=device), torch.empty(shape, device=device)
        values.view(-1, WIDTH * BLOCK, 2, SIZE)[:] = torch.arange(WIDTH * BLOCK, device=device)[
            :, None, None
        ]
        self.before = keys.clone().view(LAYERS, requests, -1, 2, SIZE)
        self.ring = 2 * torch.randn(LAYERS, requests, RING, 4, SIZE, device=device)
        self.compactor = Compactor(self.ring, Rope.from_base(1e4, SIZE))
        self.firsts = torch.arange(LAYERS, device=device)[:, None] * requests * WIDTH
        self.compactor.pool = Pool(
            keys, values, self.firsts, 1, [range(len(keys))], SIZE**-0.5, 0.0
        )
        self.table = torch.arange(requests * WIDTH, device=device).view(requests, WIDTH).int()
        timetable = Timetable(eviction, PROMPT, BLOCK, 32, 0)
        self.held = [self.compactor.admit(timetable, PROMPT - 8) for _ in range(requests)]

    def evict(self):
        steps = [Scheduled(held, i, i, PROMPT, 1) for i, held in enumerate(self.held)]
        self.compactor.prepare(steps, self.table)

    def survivors(self, request, layer):
        """What attention would read: the positions, and the keys, oldest first."""
        gap = self.held[request].dropped
        head = self.held[request].timetable.head
        blocks = without_gaps(
            self.table, *(torch.full((2, 1), x // BLOCK) for x in (head, gap)), WIDTH
        )
        keys, values = (
            x[blocks[request] + self.firsts[layer]].flatten(0, 1) for x in self.compactor.pool[:2]
        )
        positions, order = values[: PROMPT - gap, 0, 0].long().sort()
        return positions, keys[order]


@pytest.mark.parametrize(
    ("eviction", "alike"),
    [
        (Eviction.preset("adaptive-rkv", 128, recent_tokens=32),) * 2,
        (Eviction.preset("tova", 128), Eviction.preset("tova", 104)),  # whole blocks go
    ],
)
def test_the_window_holds_what_an_evictor_keeps(eviction, alike):
    engine = Engine(eviction)
    engine.evict()
    for request in range(2):
        for layer in range(LAYERS):
            queries = engine.ring[layer, request, torch.arange(PROMPT - 8, PROMPT) % RING]
            keys = engine.before[layer, request, :PROMPT]
            expected = Evictor(alike).step(queries.transpose(0, 1), keys.transpose(0, 1))
            positions, kept = engine.survivors(request, layer)
            assert positions.tolist() == expected.tolist() and torch.equal(kept, keys[expected])


class SmallValues(Policy):
    def scores(self, tokens):
        return -tokens.values().mean((1, 3))


class Mindful(Policy):
    def scores(self, tokens):
        return tokens.state["scores"]


def test_a_policy_may_read_values_but_keep_no_state():
    engine = Engine(Eviction.preset("rkv", 128, recent_tokens=32, algorithm=SmallValues()))
    engine.evict()
    assert engine.survivors(1, 1)[0].tolist() == [*range(96), *range(192, PROMPT)]
    with pytest.raises(UnsupportedError, match=r"tokens\.state is not supported in vLLM"):
        Engine(Eviction.preset("rkv", 128, recent_tokens=32, algorithm=Mindful())).evict()


class Moody(Policy):
    def scores(self, tokens):
        raise RuntimeError("not today")


def test_a_failing_policy_keeps_the_newest_and_says_so_once(caplog):
    engine = Engine(Eviction.preset("rkv", 128, recent_tokens=32, algorithm=Moody()))
    engine.compactor.forgives = True
    engine.evict()
    assert engine.survivors(1, 1)[0].tolist() == [*range(32), *range(128, PROMPT)]
    assert caplog.text.count("the policy Moody failed") == 1 and "not today" in caplog.text


@pytest.mark.parametrize("name", ["adaptive-rkv", "snapkv", "h2o", "random", "recent", "tova"])
def test_requests_are_one_batch_and_nothing_is_read_on_the_host(name, monkeypatch):
    """Tensors on the meta device have no values, so a read of one would raise."""
    calls = Counter()
    counting = {x: lambda *_, x=x: calls.update([x]) for x in dir(ops) if not x.startswith("_")}
    for module in ("vllm.eviction.compaction", "eviction.tokens", "eviction.selection"):
        monkeypatch.setattr(f"flagops.{module}.ops", SimpleNamespace(**counting))
    engine = Engine(Eviction.preset(name, 128, recent_tokens=32, rerotate=True), 5, "meta")
    engine.evict()
    assert [held.dropped for held in engine.held] == [96] * 5
    assert calls["copy_slots"] == calls["rotary_shift"] == max(calls.values()) == 1
