"""A step's sequences as the `recurrent` ops take them, from the metadata of vLLM's layers."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

NULL = 0  # vLLM's slot for padding


class Part(NamedTuple):
    """Sequences that one call serves."""

    rows: slice | Tensor  # of the step's tokens
    slots: Tensor  # with `accepted`, a row for each sequence: one slot for each draft
    starts: Tensor | None = None  # None if each has one token, and a state
    resumes: Tensor | None = None
    accepted: Tensor | None = None  # of the last step's drafts, with the token after them


class Batch(NamedTuple):
    parts: list[Part]
    sources: Tensor | None = None  # for each row of a padded step, the real one that it repeats


def _of_delta_net(given: Any) -> list[Part]:
    rows = slice(given.num_actual_tokens)
    plain = Part(rows, given.non_spec_state_indices_tensor)
    if given.num_prefills:
        plain = Part(rows, plain.slots, given.non_spec_query_start_loc, given.has_initial_state)
    if not given.num_spec_decodes:
        return [plain]
    slots, starts = given.spec_state_indices_tensor, given.spec_query_start_loc
    drafted = Part(rows, slots, starts, accepted=given.num_accepted_tokens)
    if not given.num_prefills:
        return [drafted]
    return [
        drafted._replace(rows=given.spec_token_indx),
        plain._replace(rows=given.non_spec_token_indx),
    ]


def _of_mamba(given: Any) -> list[Part]:
    parts, decoded = [], given.num_decode_tokens
    if given.num_decodes:
        slots, starts = given.state_indices_tensor_d, given.query_start_loc_d
        if starts is None:
            parts.append(Part(slice(decoded), slots[:, 0]))
        else:
            parts.append(Part(slice(decoded), slots, starts, accepted=given.num_accepted_tokens))
    if given.num_prefills:
        rows = slice(decoded, decoded + given.num_prefill_tokens)
        spans = given.query_start_loc_p, given.has_initial_states_p
        parts.append(Part(rows, given.state_indices_tensor_p, *spans))
    return parts


def described(metadata: Any) -> Batch:
    """A recorded step's metadata is a `Batch` already."""
    if isinstance(metadata, Batch):
        return metadata
    if (batch := getattr(metadata, "flagops_batch", None)) is None:
        read = _of_delta_net if hasattr(metadata, "num_spec_decodes") else _of_mamba
        batch = metadata.flagops_batch = Batch(read(metadata))
    return batch
