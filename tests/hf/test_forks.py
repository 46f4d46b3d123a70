"""Forks share pages and go their own ways, and a growing pool gives memory back."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import GREEDY, batch, close, same_generation, tiny

import flagops.hf
from flagops.errors import FlagopsError
from flagops.eviction import Eviction
from flagops.hf import PagedCache
from flagops.kv import CacheFullError

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

SMALL = {"group_size": 4, "start_tokens": 4, "recent_tokens": 4}
PER_TOKEN = {"granularity": "per_token", "start_tokens": 2, "recent_tokens": 2}
OPTIONS = {
    "plain": {},
    "shift": {"overflow": "shift", "context": 48},
    "self-extend": {"overflow": "self-extend", "context": 64},
    "groups": {"eviction": Eviction.preset("snapkv", 24, **SMALL)},
    "tokens": {"eviction": Eviction.preset("h2o", 23, **PER_TOKEN)},
    "rerotate": {"eviction": Eviction.preset("h2o", 24, rerotate=True, **SMALL)},
    "heads": {"eviction": Eviction.preset("rkv-paper", 24, buffer=4)},
    "later": {"eviction": Eviction.preset("h2o", 48, **PER_TOKEN)},
}


def tokens(model, count, seed=1):
    return batch([count], model.device, seed)["input_ids"]


def filled(model, count=42, **options):
    model(tokens(model, count), past_key_values=(cache := PagedCache(model, **options)))
    return cache


def ask(model, cache, seed=2, steps=6):
    parts = tokens(model, 13 + steps, seed).split([13] + [1] * steps, 1)
    return torch.cat([model(ids, past_key_values=cache).logits for ids in parts], 1)


def contents(cache):
    layers = [[x.tolist() for x in cache.kv.read(0, layer)] for layer in range(len(cache))]
    return cache.get_seq_length(), cache.kept_positions().tolist(), layers


@pytest.mark.parametrize("name", OPTIONS)
def test_questions_on_forks_leave_the_context_and_each_other_alone(model, name):
    context = filled(model, **OPTIONS[name])
    before, used = contents(context), context.kv.bytes_in_use
    forks = [context.fork(), context.fork()]
    forks.append(forks[0].fork())
    assert context.kv.bytes_in_use == used
    alone = [filled(model, **OPTIONS[name]) for _ in forks]
    for turn in range(2):
        for seed, (fork, own) in enumerate(zip(forks, alone, strict=True), 10 * turn):
            close(ask(model, fork, seed, 3), ask(model, own, seed, 3))
            assert torch.equal(fork.kept_positions(), own.kept_positions())
    assert contents(context) == before
    del forks, fork
    assert context.kv.bytes_in_use == used
    close(ask(model, context), ask(model, filled(model, **OPTIONS[name])))


def test_a_fork_of_a_padded_batch_generates_as_stock_and_outlives_its_context(model, stock, device):
    inputs = batch([40, 21], device)
    context = model(**{name: x[:, :-5] for name, x in inputs.items()}).past_key_values
    fork = context.fork()
    context.crop(-20)
    context.kv.defrag()
    model(batch([30, 30], device, 5)["input_ids"], past_key_values=context)
    context.kv.clear(data=True)
    del context
    actual = model.generate(**inputs, past_key_values=fork, **GREEDY)
    same_generation(actual, stock.generate(**inputs, **GREEDY))


def test_defragmenting_moves_nothing_that_a_fork_sees(model):
    context = filled(model, 64)
    before, fork = contents(context), context.fork()
    for start in range(2, 64, 16):
        fork.kv.seq_rm(0, start, start + 10)
    fork.kv.defrag()
    assert contents(context) == before


def test_forks_share_a_fixed_pool(model):
    context = filled(model, 40, num_blocks=5)
    before, first, second = contents(context), context.fork(), context.fork()
    wanted = ask(model, first)
    with pytest.raises(CacheFullError, match="num_blocks"):
        ask(model, second)
    first.reset()
    assert torch.equal(ask(model, second), wanted) and contents(context) == before


def test_files_and_copies_of_a_fork_stand_alone(model, tmp_path):
    context = filled(model, **OPTIONS["later"])
    before, fork, evicted = contents(context), context.fork(), filled(model, **OPTIONS["later"])
    ask(model, evicted)
    evicted.save(tmp_path / "chat")
    fork.load(tmp_path / "chat")
    copied, both = copy.deepcopy(fork), pickle.loads(pickle.dumps([context, fork]))
    assert copied.kv.bytes_in_use == evicted.kv.bytes_in_use
    wanted = ask(model, evicted, 3)
    for cache in (fork, copied, both[1]):
        close(ask(model, cache, 3), wanted)
    assert contents(context) == contents(both[0]) == before


@pytest.mark.parametrize("name", ["plain", "later", "heads"])
def test_a_forks_pickle_holds_nothing_of_the_others(model, name):
    context = filled(model, 20, **OPTIONS[name])
    mine, other = context.fork(), context.fork()
    model(tokens(model, 4).clamp(min=48), past_key_values=other)
    kept = pickle.dumps(mine)
    found = [x.cpu().numpy().tobytes() in kept for x in other.kv.read(0, 1)[2][:, 0]]
    assert found == [True] * 20 + [False] * 4
    close(ask(model, pickle.loads(kept)), ask(model, mine))


def test_each_thread_can_have_a_fork(model):
    context = filled(model, **OPTIONS["rerotate"])
    wanted = [ask(model, copy.deepcopy(context), seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        close(list(pool.map(lambda seed: ask(model, context.fork(), seed), range(6))), wanted)


def test_ctrl_c_on_a_fork_spares_the_context(device):
    """The question makes the pool grow, the layers part ways, and shared keys turn."""
    model = tiny("llama", device)
    flagops.hf.enable(model, eviction=Eviction.preset("h2o", 48, rerotate=True, **SMALL))
    start, question, seen = filled(model), tokens(model, 100), {}
    wanted = ask(model, copy.deepcopy(start), steps=0)

    def run(stop):
        def line(frame, event, _):
            if (place := (frame.f_code.co_filename, frame.f_lineno)) == stop:
                raise KeyboardInterrupt
            seen.setdefault(place)
            return line

        files = ("_forks.py", "pool.py", "_store.py")
        context, previous = copy.deepcopy(start), sys.gettrace()
        sys.settrace(lambda f, *_: line if f.f_code.co_filename.endswith(files) else None)
        forks = []
        try:
            forks.append(context.fork())
            model(question, past_key_values=forks[0])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        return context, forks

    run(None)
    torn = 0
    for stop in list(seen)[::2]:
        context, forks = run(stop)
        close(ask(model, context, steps=0), wanted)
        for fork in forks:
            try:
                fork.cached_tokens()
            except FlagopsError:
                torn += 1
            fork.reset()
        assert context.kv.bytes_in_use == 48 * 512, stop
    assert torn


def test_dropped_forks_give_their_memory_back(model):
    context = filled(model)
    before, forks = contents(context), [context.fork() for _ in range(5)]
    for seed, fork in enumerate(forks):
        model(tokens(model, 200, seed), past_key_values=fork)
    last, memory = contents(fork), weakref.ref(context.kv._store.storage)
    assert context.kv.num_blocks >= 5 * 200 / 16
    gc.disable()  # no cycle may hold them
    try:
        del forks
        assert context.kv.num_blocks < 2 * 242 / 16 and memory() is None
    finally:
        gc.enable()
    assert (contents(context), contents(fork)) == (before, last)


def test_eviction_and_reset_give_memory_back(model):
    cache, fixed = (filled(model, 250, **OPTIONS["rerotate"], num_blocks=n) for n in (None, 70))
    assert (cache.kv.num_blocks, fixed.kv.num_blocks) == (16, 70)
    close(ask(model, cache), ask(model, fixed))
    cache = filled(model, 250, block_size=4)
    cache.reset()
    assert cache.kv.num_blocks == 16


@pytest.mark.parametrize("options", [{"overflow": "shift", "context": 200}, OPTIONS["groups"]])
def test_a_steady_state_stays_in_one_pool(model, options):
    cache = filled(model, 200, block_size=4, **options)
    model(tokens(model, 1), past_key_values=cache)
    memory = cache.kv._store.storage
    ask(model, cache, steps=12)
    assert cache.kv._store.storage is memory
