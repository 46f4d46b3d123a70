"""Each row notes the model that computed its keys. A note follows forks, files and pickles."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator

import torch

from flagops.errors import ArgumentError, FileFormatError
from flagops.files import PathLike
from flagops.hf.fingerprint.following import Fingerprint, Fingerprinter
from flagops.kv.layers import Layers

_NOTE = "hf.model"  # a `Fingerprint`, then whether older keys are of another


@functools.lru_cache(16)
def _note(fingerprint: Fingerprint, is_mixed: bool) -> torch.Tensor:
    return torch.tensor([*fingerprint, is_mixed], device="cpu")


def _noted(layers: Layers, seq: int) -> tuple[Fingerprint, bool] | None:
    note = layers.held(seq, 0).notes.get(_NOTE)
    if note is None or note.shape != (4,):
        return None
    *numbers, is_mixed = note.tolist()
    return Fingerprint(*numbers), bool(is_mixed)


def _others(layers: Layers, seqs: range, ours: Fingerprint) -> Iterator[tuple[Fingerprint, str]]:
    for seq in seqs:
        if (noted := _noted(layers, seq)) and (what := ours.difference(noted[0])):
            yield noted[0], what


def check_rows(layers: Layers, seqs: range, fingerprinter: Fingerprinter) -> None:
    """Before a call. A model that changes in mid-conversation may go on, as in stock."""
    if not any(_others(layers, seqs, fingerprinter.fingerprint)):
        return
    fingerprinter.look()
    for theirs, what in _others(layers, seqs, fingerprinter.fingerprint):
        if all(map(theirs.difference, fingerprinter.past)):
            raise ArgumentError(
                f"this PagedCache holds the keys of a model with {what}; use the model that filled"
                " it, or reset() it and give it the whole conversation"
            )
        warnings.warn(
            f"this PagedCache holds keys from when the model had {what}, so the result is of both;"
            " for that of the present model, reset() it and give it the whole conversation",
            stacklevel=2,
        )


def mark_rows(layers: Layers, seqs: range, ours: Fingerprint) -> None:
    """After a call."""
    for seq in seqs:
        held = layers.held(seq, 0)
        if held.next and held.notes.get(_NOTE) is not _note(ours, False):
            theirs, is_mixed = _noted(layers, seq) or (ours, False)
            held.notes[_NOTE] = _note(ours, is_mixed or bool(ours.difference(theirs)))


def check_loaded(layers: Layers, seqs: range, ours: Fingerprint | None, path: PathLike) -> None:
    """Without `ours`, the refusal comes from the first call."""
    for _, what in _others(layers, seqs, ours) if ours else ():
        raise FileFormatError(
            f"{path}: expected the keys of this cache's model, got those of a model with {what}"
        )
    if any(noted[1] for seq in seqs if (noted := _noted(layers, seq))):
        warnings.warn(f"load: the model changed while {path} was being filled", stacklevel=2)
