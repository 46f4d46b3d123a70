"""Eviction for a cache of the caller's own."""

from __future__ import annotations

import torch

from flagops._errors import expected
from flagops.eviction._schedule import History, advance
from flagops.eviction._settings import Eviction, check_eviction
from flagops.eviction._tokens import Pages, Tokens
from flagops.kv._checks import positive

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Evictor:
    """Decides for one sequence and layer. `scale` defaults to `head_size ** -0.5`."""

    def __init__(self, eviction: Eviction, scale: float | None = None) -> None:
        self.eviction = check_eviction("Evictor", eviction)
        self._scale = None if scale is None else positive("Evictor: scale", scale)
        self._history = History()
        self._totals: torch.Tensor | None = None
        self._held = 0

    @torch.no_grad()
    def step(
        self, queries: torch.Tensor, keys: torch.Tensor, more: bool = False
    ) -> torch.Tensor | None:
        """The sorted indices of the keys to keep, or None for all; rkv_paper gives a row a head.

        `queries` are the new tokens', [heads, new, head_size]. `keys` are all that are cached, the
        new ones last: [kv_heads, tokens, head_size]. `more` says that the prompt goes on.
        """
        self._check(queries, keys)
        added, held, window = queries.shape[1], keys.shape[1], self.eviction._window
        if not added:
            return None
        last = queries[:, 0 if window is None else max(added - window, 0) :].transpose(0, 1)
        last = last.clone(memory_format=torch.contiguous_format)[None]
        history, tokens, keep = advance(
            self.eviction, self._history, last, added, held, more, lambda q: self._look(q, keys)
        )
        self._history, self._held = history, held if keep is None else keep.shape[-1]
        if tokens is not None and tokens._totals is not None:
            self._totals = tokens._totals if keep is None else tokens._totals[:, keep[0]]
        return None if keep is None else keep[0]

    def _look(self, queries: torch.Tensor, keys: torch.Tensor) -> Tokens:
        # Each key is a page of its own, so the ops read them in place at any length.
        order = torch.arange(keys.shape[1], device=keys.device)[None]
        numbers, scale = order.int(), self._scale or keys.shape[2] ** -0.5
        pages = Pages(keys.transpose(0, 1)[:, None], numbers, numbers, order, scale)
        totals = self._totals
        if totals is not None:
            totals = torch.nn.functional.pad(totals, (0, 0, 0, keys.shape[1] - totals.shape[1]))
        return Tokens((0,), queries, pages, totals)

    def _check(self, queries: torch.Tensor, keys: torch.Tensor) -> None:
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
        if (earlier := self._history.queries) is not None and earlier.shape[2:] != (heads, size):
            wanted = f"{earlier.shape[2]} heads of size {earlier.shape[3]}, as before"
            raise expected("step: queries", wanted, f"shape {tuple(queries.shape)}")
        if held < added or (self._held and held != self._held + added):
            wanted = f"the {self._held} tokens kept so far and {added} new ones"
            raise expected("step: keys", wanted, f"{held} tokens")
