"""One Adaptive R-KV eviction of one layer at a large model's sizes: its memory and its time."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flagops.bench import timing
from flagops.bench.reports import text
from flagops.eviction import Eviction, Evictor

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
BUDGET, GROUP = 672, 32
START, RECENT, WINDOW, POOL, MASS = 32, 128, 8, 7, 0.9
PLACES = (BUDGET - START - RECENT) // GROUP
PEAKS = 8  # groups that the queries look at: half of the places, so DiverseKV fills the rest


def peaked(tokens: int) -> tuple[Tensor, Tensor]:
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


def ours(queries: Tensor, keys: Tensor) -> Any:
    return Evictor(Eviction.preset("adaptive-rkv", BUDGET)).step(queries, keys)


def primary_groups(queries: Tensor, keys: Tensor) -> Tensor:
    """The candidates that hold most of the attention."""
    tokens = keys.shape[1]
    logits = queries.reshape(KV_HEADS, -1, HEAD_SIZE) @ keys.mT / HEAD_SIZE**0.5
    future = torch.ones(WINDOW, tokens, dtype=torch.bool).triu(tokens - WINDOW + 1)
    attention = logits.view(HEADS, WINDOW, tokens).masked_fill(future, -torch.inf).softmax(-1)
    scores = F.max_pool1d(attention.mean(1), POOL, 1, POOL // 2).mean(0)
    best = scores[START:-RECENT].view(-1, GROUP).sum(1).sort(descending=True, stable=True)
    enough = int((best.values.cumsum(0) < MASS * best.values.sum()).sum()) + 1
    return best.indices[: min(enough, PLACES)]


def _tokens_of(groups: Tensor) -> Tensor:
    return (groups[:, None] * GROUP + torch.arange(GROUP)).flatten()


def full_matrices(units: Tensor, primary: Tensor) -> Tensor:
    """Each token's similarity to the primary ones, from every head's n-by-n matrix."""
    total = torch.zeros(units.shape[1], units.shape[1])
    for head in units:
        cosines = (head @ head.T).fill_diagonal_(0)
        total += cosines.masked_fill_(cosines < cosines.mean(), 0)
    return total[:, primary].mean(1)


def primary_columns(units: Tensor, primary: Tensor) -> Tensor:
    """The same for the other tokens, from only the columns that are needed."""
    count = units.shape[1]
    means = (units.sum(1).square().sum(1) - count) / count**2
    cosines = units @ units[:, primary].mT
    return cosines.masked_fill_(cosines < means[:, None, None], 0).sum(0).mean(1)


def plain(queries: Tensor, keys: Tensor, similarity: Callable[..., Tensor]) -> Tensor:
    primary = primary_groups(queries, keys)
    alike = similarity(F.normalize(keys[:, START:], dim=-1), _tokens_of(primary))
    alike = alike[:-RECENT].view(-1, GROUP).sum(1).index_fill(0, primary, torch.inf)
    diverse = alike.argsort(stable=True)[: PLACES - len(primary)]
    middle = START + _tokens_of(torch.cat([primary, diverse]).sort().values)
    everything = torch.arange(keys.shape[1])
    return torch.cat([everything[:START], middle, everything[-RECENT:]])


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _extra_bytes(call: timing.Call) -> int:
    """How far the process's resident memory rises during the call."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def measure(tokens: int, with_full_matrices: bool) -> list[list[str]]:
    queries, keys = peaked(tokens)
    calls = {
        "flagops": lambda: ours(queries, keys),
        "PyTorch, needed columns only": lambda: plain(queries, keys, primary_columns),
    }
    if with_full_matrices:
        calls["PyTorch, full matrices"] = lambda: plain(queries, keys, full_matrices)
    kept = [call() for call in calls.values()]  # also builds the kernels
    assert all(torch.equal(kept[0], other) for other in kept), "the forms keep different tokens"
    assert len(primary_groups(queries, keys)) < PLACES, "the inputs leave DiverseKV nothing to do"
    extra = {name: f"{_extra_bytes(call) / 1e6:,.1f}" for name, call in calls.items()}
    times = timing.medians(calls, 1.0)
    return [
        [f"{tokens:,}", name, text.duration(seconds), text.times(seconds / times[0]), extra[name]]
        for name, seconds in zip(calls, times, strict=True)
    ]


if __name__ == "__main__":
    heading = ["Tokens", "Form", "Time", "Over flagops", "Extra memory, MB"]
    print(text.markdown_table([heading, *measure(8192, True), *measure(32768, False)]))
