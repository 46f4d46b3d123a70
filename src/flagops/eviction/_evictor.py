"""The evictors: for a `KVCache`, and for contiguous keys of the caller's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from flagops.checks import expected, positive, whole
from flagops.eviction import _memory
from flagops.eviction._schedule import Counts, History, advance, queries_needed
from flagops.eviction.budgets import budgets_at, check_layers
from flagops.eviction.driver import EvictionDriver
from flagops.eviction.policies.base import check_rope_known
from flagops.eviction.settings import Eviction, check_eviction, policy_of
from flagops.eviction.tokens import Memory, TokenPages, Tokens
from flagops.kv import KVCache, Rope, UBatch

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CacheEvictor:
    """Keeps each sequence of a `KVCache` within a budget. Layers with a window are left alone."""

    def __init__(self, cache: KVCache, eviction: Eviction) -> None:
        if not isinstance(cache, KVCache):
            raise expected("CacheEvictor: cache", "a flagops.kv.KVCache", type(cache).__name__)
        self.cache = cache
        self._driver = EvictionDriver(cache, check_eviction("CacheEvictor", eviction))

    @property
    def eviction(self) -> Eviction:
        return self._driver.eviction

    @contextlib.contextmanager
    def watch(self, ubatch: UBatch, more: Iterable[int] = ()) -> Iterator[None]:
        """Attend in every layer inside this. Tokens go when the micro-batch becomes final.

        `more` lists the sequences whose prompts go on in a later batch.
        """
        with self._driver.deciding(ubatch, more) as decisions:
            yield
        self._driver.schedule(ubatch, decisions)

    def kept_positions(self, seq: int, layer: int) -> torch.Tensor:
        """Where the layer's tokens first stood: [tokens], or per head [kv_heads, tokens]."""
        return self._driver.kept_positions(seq, layer)


class _State(NamedTuple):
    """All that an `Evictor` remembers. A step replaces it whole, so no interrupt can tear it."""

    history: History
    origins: torch.Tensor  # the first positions of the tokens that the last eviction left
    memory: Memory
    held: int = 0
    evicted: int = 0
    totals: torch.Tensor | None = None

    def first_positions(self, count: int, device: torch.device) -> torch.Tensor:
        newer = torch.arange(len(self.origins), count, device=device) + self.evicted
        return torch.cat([self.origins.to(device), newer])

    def keeping(self, keep: torch.Tensor) -> _State:
        kept = keep.flatten(0, -2)[0]  # where heads keep different tokens, the first stands for all
        return self._replace(
            memory=_memory.keeping(self.memory, keep),
            origins=self.first_positions(self.held, kept.device)[kept],
            held=len(kept),
            evicted=self.evicted + self.held - len(kept),
            totals=None if self.totals is None else self.totals[:, kept],
        )


class Evictor:
    """Decides for one sequence and layer. `scale` defaults to `head_size ** -0.5`.

    `rope` is for a policy that reads it. `layer` of `num_layers` is for budgets that differ.
    """

    def __init__(
        self,
        eviction: Eviction,
        scale: float | None = None,
        *,
        rope: Rope | None = None,
        layer: int = 0,
        num_layers: int = 1,
    ) -> None:
        self.eviction = check_eviction("Evictor", eviction)
        self._scale = None if scale is None else positive("Evictor: scale", scale)
        if not isinstance(rope, Rope | None):
            raise expected("Evictor: rope", "a Rope or None", type(rope).__name__)
        if rope is None:
            check_rope_known(policy_of(eviction), "Evictor: rope")
        self._rope, self._layer = rope, whole("Evictor: layer", layer)
        self._layers = range(whole("Evictor: num_layers", num_layers, self._layer + 1))
        check_layers("Evictor", eviction, len(self._layers))
        self._state = _State(History(), torch.arange(0), Memory({}, {}))

    @torch.no_grad()
    def step(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        more: bool = False,
        values: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """The sorted indices of the keys to keep, or None for all. Per head, each has a row.

        `queries` are the new tokens', [heads, new, head_size]. `keys` are all that are cached, the
        new ones last: [kv_heads, tokens, head_size]. `more` says that the prompt goes on.
        `values` lie like the keys, and are needed only by a policy that reads them.
        """
        self._check(queries, keys, values)
        added, held, window = queries.shape[1], keys.shape[1], queries_needed(self.eviction)
        if not added:
            return None
        last = queries[:, 0 if window is None else max(added - window, 0) :].transpose(0, 1)
        last = last.clone(memory_format=torch.contiguous_format)[None]
        state = self._state
        history, tokens, keep = advance(
            self.eviction, state.history, last, Counts(added, held, held + state.evicted, more),
            lambda due: budgets_at(self.eviction, due, self._layers)[self._layer],
            lambda asking: self._tokens(asking, keys, values),
        )  # fmt: skip
        state = state._replace(history=history, held=held)
        if tokens is not None and tokens.memory is not None:
            state = state._replace(totals=tokens.totals, memory=tokens.memory)
        self._state = state if keep is None else state.keeping(keep)
        return None if keep is None else keep[0]

    def _tokens(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor | None
    ) -> Tokens:
        # Each key is a page of its own, so the ops read them in place at any length.
        order = torch.arange(keys.shape[1], device=keys.device)[None]
        numbers, scale = order.int(), self._scale or keys.shape[2] ** -0.5
        pages = TokenPages(keys.transpose(0, 1)[:, None], numbers, numbers, order, scale)
        if values is not None:
            pages = pages._replace(values=values.transpose(0, 1)[:, None])
        state, count, eviction = self._state, keys.shape[1], self.eviction
        if (totals := state.totals) is not None:
            totals = torch.nn.functional.pad(totals, (0, 0, 0, count - totals.shape[1]))
        origins = state.first_positions(count, keys.device)[None]
        memory = _memory.extended(state.memory, count, eviction.per_head)
        layers, ropes = (self._layer,), (self._rope,)
        return Tokens(layers, queries, pages, eviction, totals, origins, memory, ropes)

    def _check(self, queries: torch.Tensor, keys: torch.Tensor, values: Any) -> None:
        for name, x in (("queries", queries), ("keys", keys)):
            if not isinstance(x, torch.Tensor) or x.ndim != 3 or not x.shape[0] * x.shape[2]:
                got = tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__
                raise expected(f"step: {name}", "a tensor [heads, tokens, head_size]", got)
        if keys.dtype not in _DTYPES:
            raise expected("step: keys", "float32, float16 or bfloat16", keys.dtype)
        if (queries.dtype, queries.device) != (keys.dtype, keys.device):
            wanted = f"{keys.dtype} on {keys.device}, like the keys"
            raise expected("step: queries", wanted, f"{queries.dtype} on {queries.device}")
        (heads, added, size), (kv_heads, held, key_size) = queries.shape, keys.shape
        if heads % kv_heads or size != key_size:
            wanted = f"a multiple of {kv_heads} heads of size {key_size}"
            raise expected("step: queries", wanted, f"shape {tuple(queries.shape)}")
        if self._rope and 2 * len(self._rope.inv_freq) > size:
            wanted = f"a head size of at least {2 * len(self._rope.inv_freq)}, for the rope"
            raise expected("step: keys", wanted, size)
        if values is not None:
            like = (values.shape, values.device) if isinstance(values, torch.Tensor) else None
            if like != (keys.shape, keys.device):
                came = f"{tuple(like[0])} on {like[1]}" if like else type(values).__name__
                wanted = f"a tensor {tuple(keys.shape)} on {keys.device}, like the keys"
                raise expected("step: values", wanted, came)
        history, kept = self._state.history, self._state.held
        earlier = history.unobserved if history.queries is None else history.queries
        if earlier is not None and earlier.shape[2:] != (heads, size):
            wanted = f"{earlier.shape[2]} heads of size {earlier.shape[3]}, as before"
            raise expected("step: queries", wanted, f"shape {tuple(queries.shape)}")
        if held < added or (kept and held != kept + added):
            wanted = f"the {kept} tokens kept so far and {added} new ones"
            raise expected("step: keys", wanted, f"{held} tokens")
