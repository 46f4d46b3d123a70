"""What one call of generate() tells a cache: where its prompt ends, and which rows have ended."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import StoppingCriteriaList

from flagops.errors import UnsupportedError


def _check_rows(config: Any, mask: torch.Tensor, skips_filler: bool) -> None:
    if not (empty := (~mask.bool().any(-1)).nonzero()).numel():
        return
    copies = max(config.num_beams or 1, config.num_return_sequences or 1)
    problem = (
        f"generate: row {int(empty[0, 0]) // copies} of attention_mask is only padding, so it has "
        "no token to go on from; leave the row out, or give it a token"
    )
    # Only in these cases can the cache follow the positions that generate() gives such a row.
    if not skips_filler and 1 not in (config.max_new_tokens, mask.shape[-1]):
        raise UnsupportedError(problem)
    warnings.warn(problem, stacklevel=2)


class Reporting(StoppingCriteriaList):
    """generate()'s criteria, such as stop strings. They tell a turn which rows they end."""

    turn: Turn

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        met = super().__call__(*args, **kwargs)
        self.turn.stopped = met.tolist()
        return met


@dataclass
class Turn:
    """The default is a direct call of the model: every token is real and every prompt is whole."""

    prompt_columns: int = 0  # set if generate() feeds its prompt in several calls
    ends: tuple[list[int], int] | None = None  # generate()'s end tokens, and its filler
    ended: set[int] = field(default_factory=set)  # rows
    ending: set[int] = field(default_factory=set)  # those whose end token this step stores
    stopped: list[bool] = field(default_factory=list)  # by row: its newest token met a criterion
    beams: int = 1

    @classmethod
    def of(cls, config: Any, mask: torch.Tensor | None, skips_filler: bool) -> Turn:
        """From generate()'s generation config and its prompt's mask."""
        turn = cls(beams=config.num_beams or 1)
        if mask is not None:
            _check_rows(config, mask, skips_filler)
        if skips_filler and config.eos_token_id is not None and turn.beams == 1:
            if ends := torch.as_tensor(config.eos_token_id).flatten().tolist():
                turn.ends = (ends, ends[0] if config.pad_token_id is None else config.pad_token_id)
        if config.prefill_chunk_size and mask is not None:
            turn.prompt_columns = mask.shape[-1]
        elif config.prefill_chunk_size and config.max_new_tokens:
            turn.prompt_columns = config.max_length - config.max_new_tokens
        return turn

    def skip_ended(
        self, input_ids: torch.Tensor | None, columns: list[Sequence[int]], past: int
    ) -> None:
        """Makes padding of what generate() feeds a row after its end token."""
        ended, self.ended = self.ended, set()
        stopped, self.stopped = {row for row, met in enumerate(self.stopped) if met}, []
        if self.ends and input_ids is not None and input_ids.shape[1] == 1 < len(columns):
            for row, (token,) in enumerate(input_ids.tolist()):
                if row in ended and token == self.ends[1]:
                    columns[row] = ()
                    self.ended.add(row)
                elif (token in self.ends[0] or row in stopped) and past >= self.prompt_columns:
                    self.ended.add(row)
        self.ending = {row for row in self.ended if columns[row]}
