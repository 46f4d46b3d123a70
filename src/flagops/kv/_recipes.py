"""Ways to go on beyond a model's context, or after an edit, without a new prefill.

Each makes its whole change in one step, so a refusal leaves the sequence as it was.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from flagops.checks import expected, listed, whole
from flagops.kv._cache import KVCache, in_turn
from flagops.kv.tables.spans import END, Span, mapped


@in_turn
def context_shift(cache: KVCache, seq: int, n_keep: int, n_discard: int | None = None) -> int:
    """Drop `n_discard` positions after the first `n_keep`, by default half of the rest.

    The later ones slide down. Returns the number dropped.
    """
    seq, n_keep = whole("context_shift: seq", seq), whole("context_shift: n_keep", n_keep)
    rest = max(cache._store.usable("context_shift").next_position(seq) - n_keep, 0)
    count = rest // 2 if n_discard is None else whole("context_shift: n_discard", n_discard)
    if count > rest:
        raise expected("context_shift: n_discard", f"at most the {rest} after n_keep", count)
    if count:
        spans = [Span(0, n_keep), Span(n_keep + count, END, -count)]
        cache._store.remap("context_shift", seq, spans)
    return count


@dataclass(frozen=True)
class SelfExtend:
    """Once `window` new tokens are complete, every `group_size` of them share a position.

    The cache remembers how far a sequence is grouped, through forks and files too.
    """

    group_size: int
    window: int

    def __post_init__(self) -> None:
        size = whole("SelfExtend: group_size", self.group_size, 1)
        if whole("SelfExtend: window", self.window, 1) % size:
            raise expected("SelfExtend: window", f"a multiple of group_size ({size})", self.window)

    @in_turn
    def apply(self, cache: KVCache, seq: int) -> int:
        """Call before each batch. Returns the sequence's next position."""
        seq, size = whole("SelfExtend.apply: seq", seq), self.group_size
        ledgers = cache._store.usable("SelfExtend.apply").ledgers
        start = max((x.views[seq].grouped for x in ledgers if seq in x.views), default=0)
        count = (cache._store.next_position(seq) - start) // self.window * self.window
        if count and size > 1:
            end = start + count
            grouped = Span(start, end, start * (size - 1), size)
            rest = Span(end, END, count // size - count)
            spans = [Span(0, start), grouped, rest]
            cache._store.remap("SelfExtend.apply", seq, spans, grouped=start + count // size)
        return cache._store.next_position(seq)


def _matching(cached: list[int], at: int, prompt: list[int], start: int) -> int:
    count, most = 0, min(len(cached) - at, len(prompt) - start)
    while count < most and cached[at + count] == prompt[start + count]:
        count += 1
    return count


@in_turn
def reuse_chunks(
    cache: KVCache,
    seq: int,
    cached_tokens: Sequence[int],
    prompt_tokens: Sequence[int],
    min_length: int,
) -> int:
    """Keep what a new prompt can use of a sequence. Returns how many tokens need no decode.

    That is the common prefix, then each later chunk of `min_length` or more (0 for none) that
    continues the prompt. `cached_tokens[p]` is the token at position p. One token is always left.
    """
    seq, min_length = whole("reuse_chunks: seq", seq), whole("reuse_chunks: min_length", min_length)
    held = cache._store.usable("reuse_chunks").next_position(seq)
    cached = listed("reuse_chunks: cached_tokens", cached_tokens)[:held]
    prompt = listed("reuse_chunks: prompt_tokens", prompt_tokens)
    if not prompt:
        raise expected("reuse_chunks: prompt_tokens", "at least one token", "none")
    cache._store.settle()
    states = cache._store.states
    if states or any(map(cache._store.why_unshiftable, cache._store.layout.heads)):
        min_length = 0
    most = len(prompt) - 1
    at = done = min(_matching(cached, 0, prompt, 0), most)
    spans = [Span(0, done)]
    while min_length and at < len(cached) and done < most:
        count = _matching(cached, at, prompt, done)
        if count >= min_length:
            count = min(count, most - done)
            spans.append(Span(at, at + count, done - at))
            at, done = at + count, done + count
        else:
            at += 1
    if states and (states.view(seq).first or states.followed(seq, spans) is None):
        spans, done = [], 0
    for ledger in cache._store.paged:
        view = ledger.view(seq)
        needed = range(max(done - ledger.window + 1, 0) if ledger.window else 0, done)
        missing = not view.evicted and not set(mapped(spans, view.positions)).issuperset(needed)
        if missing or view.grouped:  # expired or removed, or positions no longer count tokens
            spans, done = [], 0
    cache._store.remap("reuse_chunks", seq, spans)
    return done
