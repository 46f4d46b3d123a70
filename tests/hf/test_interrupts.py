"""After Ctrl-C at any line, a cache is as before the call, as after it, or refuses further use."""

import copy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from tiny_models import batch, tiny
from word_model import word_tokenizer

import flagops.hf
from flagops.errors import FlagopsError
from flagops.eviction import Eviction
from flagops.hf import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

ROOT = Path(flagops.__file__).parent
TRACED = tuple(str(ROOT / package) for package in ("hf", "kv", "eviction"))
BOOKS = ("cache/paged.py", "kv/guard.py", "cache/rows.py", "cache/feeder.py")
STRIDE = 12  # of the other lines; `kv` has such a test of its own


def traced(call, stop=None):
    """Returns the lines that ran, or the interrupt that was raised at the `stop`th of them."""
    lines = []

    def line(frame, event, _):
        if event == "line":
            if len(lines) == stop:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return line

    previous = sys.gettrace()
    sys.settrace(lambda f, *_: line if f.f_code.co_filename.startswith(TRACED) else None)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(previous)
    return lines


def stops(lines, files):
    """The first and the last visit to each line of `files`, and to some others."""
    last = {line: index for index, line in enumerate(lines)}
    first = {line: index for index, line in reversed(list(enumerate(lines)))}
    visits = sorted({*first.values(), *last.values()})
    return [i for n, i in enumerate(visits) if lines[i][0].endswith(files) or n % STRIDE == 0]


def state(model, cache):
    """All that a user can see, now and in the next step."""
    rows = range(max(cache.batch_size, 0))
    seen = [cache.get_seq_length(), cache.batch_size, cache.kv.bytes_in_use]
    seen += [(cache.seen_tokens(row), cache.kept_positions(row).tolist()) for row in rows]
    ids = torch.full((len(rows) or 1, 1), 7, device=model.device)
    logits = model(ids, past_key_values=cache).logits
    return seen, [cache.kept_positions(row).tolist() for row in rows], logits.tolist()


def assert_refuses(model, cache, path):
    ids = torch.ones(2, 1, dtype=torch.long, device=model.device)
    for use in (
        cache.seen_tokens,
        cache.cached_tokens,
        lambda: cache.kv.seq_pos_max(0),
        lambda: cache.crop(-1),
        lambda: cache.reorder_cache(torch.tensor([0])),
        lambda: cache.save(path),
        lambda: cache.load(path),
        lambda: model(ids, past_key_values=cache),
    ):
        with pytest.raises(FlagopsError, match=r"interrupted.*reset\(\)"):
            use()


def step(*lengths, twins=False):
    inputs = batch(lengths, seed=2)
    if twins:
        inputs = {name: x.repeat_interleave(2, 0) for name, x in inputs.items()}
    return lambda model, cache, _: model(
        **{name: x.to(model.device) for name, x in inputs.items()}, past_key_values=cache
    )


def hide_the_last(model, cache, _):
    mask = batch([16, 7], model.device)["attention_mask"]
    mask = torch.cat([mask, mask[:, -1:]], 1)
    mask[0, 14:16] = 0
    model(mask[:, -1:], attention_mask=mask, past_key_values=cache)


H2O = Eviction.preset("h2o", 16, group_size=4, start_tokens=4, recent_tokens=4, rerotate=True)
CALLS = {
    "first step": ({}, step(5, 3)),
    "decode": ({}, step(1, 1)),
    "chunks and twins": ({"chunk_size": 2}, step(3, 1, twins=True)),
    "mask": ({}, hide_the_last),
    "shift": ({"overflow": "shift", "context": 16}, step(1, 1)),
    "self-extend": ({"overflow": "self-extend", "context": 32}, step(1, 1)),
    "eviction": ({"eviction": H2O}, step(1, 1)),
    "kvzip": ({"eviction": Eviction.preset("kvzip", 17, tokenizer=word_tokenizer())}, step(3, 1)),
    "crop": ({}, lambda _, cache, __: cache.crop(-9)),
    "reset": ({}, lambda _, cache, __: cache.reset()),
    "reorder": ({}, lambda _, cache, __: cache.reorder_cache(torch.tensor([1, 0, 1]))),
    "save": ({}, lambda _, cache, path: cache.save(path)),
    "load": ({}, lambda _, cache, path: cache.load(path)),
}


# An interrupt that lands on a `with` line leaves its file or folder to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_line(name, device, tmp_path):
    (options, call), path = CALLS[name], tmp_path / "chat"
    model = tiny("llama", device, num_hidden_layers=1)
    flagops.hf.enable(model, **options)
    model(**batch([4, 5, 6], device)).past_key_values.save(path)
    start = PagedCache(model)
    if name != "first step":
        model(**batch([16, 7], device), past_key_values=start)
    empty, before = state(model, PagedCache(model)), state(model, copy.deepcopy(start))
    call(model, copy.deepcopy(start), path)  # so that no line runs for the first time below
    cache = copy.deepcopy(start)
    lines = traced(lambda: call(model, cache, path))
    after, outcomes = state(model, cache), Counter()
    files = (*BOOKS, "hf/_decoder.py", "hf/_patch.py") if name == "decode" else BOOKS
    for stop in stops(lines, files):
        cache = copy.deepcopy(start)
        interrupt = traced(lambda cache=cache: call(model, cache, path), stop)  # held, as by a REPL
        assert isinstance(interrupt, KeyboardInterrupt), lines[stop]
        assert model.config._attn_implementation == "sdpa", lines[stop]
        try:
            cache.get_seq_length()
        except FlagopsError:
            outcomes["refuses"] += 1
            assert_refuses(model, cache, path)
            cache.reset()
            assert state(model, cache) == empty, lines[stop]
        else:
            outcomes["whole"] += 1
            assert state(model, cache) in (before, after), lines[stop]
    assert outcomes["whole"] > (outcomes["refuses"] if name == "decode" else 0)


def test_ctrl_c_in_generate_ends_its_turn(model, device):
    """Or later direct calls would take end tokens for filler."""
    flagops.hf.enable(model, context=99)
    inputs, ends = batch([3, 3], device), {"eos_token_id": 95, "pad_token_id": 95}

    def generate():
        model.generate(**inputs, past_key_values=cache, max_new_tokens=1, **ends)

    cache = PagedCache(model)
    generate()
    cache = PagedCache(model)
    lines = traced(generate)
    for stop in (i for i, (file, _) in enumerate(lines) if file.endswith("hf/_patch.py")):
        cache = PagedCache(model)
        assert isinstance(traced(generate, stop), KeyboardInterrupt)
        for _ in range(2):
            model(torch.full((2, 1), 95, device=device), past_key_values=cache)
        assert cache.seen_tokens() == cache.get_seq_length(), lines[stop]
