"""One Adaptive R-KV eviction of one layer at a large model's sizes: its memory and its time."""

import ctypes
import time
from pathlib import Path

import inputs
import torch
import torch.nn.functional as F
from settings import GROUP, TARGET_BUDGET, TARGET_POLICY

from flagops.bench import timing
from flagops.eviction import Eviction, Evictor

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
START, RECENT, WINDOW, POOL, MASS = 32, 128, 8, 7, 0.9
PLACES = (TARGET_BUDGET - START - RECENT) // GROUP
PEAKS = 8  # groups that the queries look at: half of the places, so DiverseKV fills the rest


def peaked(tokens):
    """The last queries and all keys. A group's keys resemble each other, as a passage's do."""
    torch.manual_seed(0)
    keys = torch.randn(KV_HEADS, tokens // GROUP, GROUP, HEAD_SIZE)
    keys += torch.randn(KV_HEADS, tokens // GROUP, 1, HEAD_SIZE)
    keys += 0.5 * torch.randn(KV_HEADS, 1, 1, HEAD_SIZE)
    wanted = F.normalize(torch.randn(KV_HEADS, 1, HEAD_SIZE), dim=-1)
    for group in torch.linspace(0.05, 0.95, PEAKS) * (tokens // GROUP):
        middle = keys[:, int(group), GROUP // 2, None]
        middle += (20 - (middle * wanted).sum(-1, keepdim=True)) * wanted
    queries = 0.2 * torch.randn(HEADS, WINDOW, HEAD_SIZE)
    queries += 8 * wanted.repeat_interleave(HEADS // KV_HEADS, 0)
    return queries, keys.flatten(1, 2)


def ours(queries, keys):
    return Evictor(Eviction.preset(TARGET_POLICY, TARGET_BUDGET)).step(queries, keys)


def primary_groups(queries, keys):
    """The candidates that hold most of the attention."""
    tokens = keys.shape[1]
    logits = queries.reshape(KV_HEADS, -1, HEAD_SIZE) @ keys.mT / HEAD_SIZE**0.5
    future = torch.ones(WINDOW, tokens, dtype=torch.bool).triu(tokens - WINDOW + 1)
    attention = logits.view(HEADS, WINDOW, tokens).masked_fill(future, -torch.inf).softmax(-1)
    scores = F.max_pool1d(attention.mean(1), POOL, 1, POOL // 2).mean(0)
    best = scores[START:-RECENT].view(-1, GROUP).sum(1).sort(descending=True, stable=True)
    enough = int((best.values.cumsum(0) < MASS * best.values.sum()).sum()) + 1
    return best.indices[: min(enough, PLACES)]


def _tokens_of(groups):
    return (groups[:, None] * GROUP + torch.arange(GROUP)).flatten()


def full_matrices(units, primary):
    """Each token's similarity to the primary ones, from every head's n-by-n matrix."""
    total = torch.zeros(units.shape[1], units.shape[1])
    for head in units:
        cosines = (head @ head.T).fill_diagonal_(0)
        total += cosines.masked_fill_(cosines < cosines.mean(), 0)
    return total[:, primary].mean(1)


def primary_columns(units, primary):
    """The same for the other tokens, from only the columns that are needed."""
    count = units.shape[1]
    means = (units.sum(1).square().sum(1) - count) / count**2
    cosines = units @ units[:, primary].mT
    return cosines.masked_fill_(cosines < means[:, None, None], 0).sum(0).mean(1)


def plain(queries, keys, similarity):
    primary = primary_groups(queries, keys)
    alike = similarity(F.normalize(keys[:, START:], dim=-1), _tokens_of(primary))
    alike = alike[:-RECENT].view(-1, GROUP).sum(1).index_fill(0, primary, torch.inf)
    diverse = alike.argsort(stable=True)[: PLACES - len(primary)]
    middle = START + _tokens_of(torch.cat([primary, diverse]).sort().values)
    everything = torch.arange(keys.shape[1])
    return torch.cat([everything[:START], middle, everything[-RECENT:]])


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _extra_bytes(call):
    """How far the process's resident memory rises during the call."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def _stopwatch(call):
    def stopwatch():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return stopwatch


def measure(tokens, with_full_matrices):
    queries, keys = peaked(tokens)
    calls = {
        "flagops": lambda: ours(queries, keys),
        "primary_columns": lambda: plain(queries, keys, primary_columns),
    }
    if with_full_matrices:
        calls["full_matrices"] = lambda: plain(queries, keys, full_matrices)
    kept = [call() for call in calls.values()]  # also builds the kernels
    assert all(torch.equal(kept[0], other) for other in kept), "the forms keep different tokens"
    diverse = PLACES - len(primary_groups(queries, keys))
    assert diverse, "the inputs leave DiverseKV nothing to do"
    extra = {name: _extra_bytes(call) for name, call in calls.items()}
    times = timing.interleaved({name: _stopwatch(call) for name, call in calls.items()}, 1.0)
    return {
        "tokens": tokens,
        "diverse_groups": diverse,
        "key_bytes": keys.nbytes,
        "extra_bytes": extra,
        "seconds": {name: t.median for name, t in times.items()},
        "spread": {name: t.spread for name, t in times.items()},
    }


def run(store):
    for tokens, with_full_matrices in ((8192, True), (32768, False)):
        if not store.rows("single", tokens=tokens):
            store.add("single", measure(tokens, with_full_matrices) | inputs.threads())
