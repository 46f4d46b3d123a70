"""When an engine's request loses tokens, as a function of counts alone.

A request's block table is `[head][gap][window]`, and the gap grows by whole blocks. An engine's
scheduler and its workers each derive the same timetable, so they have nothing to tell each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from flagops.eviction.policies.baselines import Recent
from flagops.eviction.settings import Eviction, policy_of, protected
from flagops.runtime.plan import ceil_div

RING = 32  # how many of a request's newest queries a worker remembers


@dataclass(frozen=True)
class Timetable:
    """Tokens are numbered from 0, and "at t" means just before token t is computed."""

    eviction: Eviction
    prompt: int
    block: int
    stride: int  # tokens that go at once: whole blocks, and whole groups
    prefill_step: int  # tokens between the prompt's evictions; 0 for none
    in_reply: int = 0  # the least budget once the prompt has been evicted from

    @cached_property
    def spared(self) -> int:
        return protected(self.eviction, self.prompt)

    @cached_property
    def most(self) -> int:
        """The most tokens that an eviction leaves of the prompt."""
        return self.spared + self.eviction.max_tokens

    @cached_property
    def most_later(self) -> int:
        return max(self.most, self.spared + self.in_reply)

    @cached_property
    def start(self) -> int:
        """The leading tokens that always stay."""
        return self.spared + self.eviction.start_tokens

    @cached_property
    def head(self) -> int:
        """The whole blocks of those, in tokens."""
        return self.start // self.block * self.block

    @cached_property
    def window(self) -> int | None:
        return self.eviction.window

    @cached_property
    def totals(self) -> bool:
        return policy_of(self.eviction).traits.totals

    @cached_property
    def only_slides(self) -> bool:
        """Whether the tokens that go are always those of the blocks that go, and none changes."""
        plain = not (self.eviction.refined_algorithm or self.eviction.rerotate)
        return plain and type(policy_of(self.eviction)) is Recent and self.start == self.head

    def dropped(self, t: int) -> int:
        """The gap's length while token t is computed. It never falls."""
        if t < self.prompt:
            t = t - t % self.prefill_step if self.prefill_step else 0
        over = max(min(t, self.prompt) - self.most, t - self.most_later, 0)
        return ceil_div(over, self.stride) * self.stride

    def _next_in_prompt(self, t: int) -> int:
        """The first place from t on where the prompt may be scored."""
        step = self.prefill_step or self.prompt
        return min(ceil_div(t, step) * step, self.prompt)

    def next_eviction(self, t: int) -> int:
        first = self.dropped(t) + 1
        if self.most + first <= self.prompt:
            return self._next_in_prompt(self.most + first)
        return self.most_later + first

    def sums(self, t: int) -> bool:
        """Whether the totals take the queries from t on one by one, and not as a prompt's last."""
        return self.totals and (t >= self.prompt or self.window is None)

    def next_pause(self, t: int) -> int:
        """The first place after t where the worker must act, and that no step may span."""
        if self.totals and not self.sums(t):
            return self._next_in_prompt(t + 1)
        return self.next_eviction(t)

    def clip(self, t: int, new: int) -> int:
        """How many of `new` tokens from t on one step may compute."""
        if t and self.dropped(t) > self.dropped(t - 1):
            new = min(new, self.block)  # the blocks that go are held until this step is done
        return min(new, self.next_pause(t) - t)

    @cached_property
    def shareable(self) -> int:
        """Leading tokens whose blocks hold what full attention gives, and are never rewritten."""
        if self.eviction.rerotate:
            return 0
        first = self.next_eviction(0)
        return first if self.only_slides else min(self.head + self.dropped(first), first)

    @cached_property
    def reusable(self) -> int:
        """The longest prefix to take from other requests: the queries that score must be run."""
        if self.window is None:
            return 0
        return max(min(self.shareable, self.next_pause(0) - self.window), 0)

    @cached_property
    def longest(self) -> int:
        """The most tokens that attention ever sees."""
        in_prompt = self.most + self.prefill_step if self.prefill_step else self.prompt
        return max(min(in_prompt, self.prompt), self.most_later + 1)

    def peak(self, depth: int) -> int:
        """The most tokens' worth of blocks held at once, with `depth` steps in flight."""
        ahead = self.stride + self.prefill_step + self.most_later - self.most
        return self.longest + self.block + (depth - 1) * ahead
