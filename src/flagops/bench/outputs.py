"""Which files a command may write: none of its inputs, and of others only those that it is told."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from flagops import registry
from flagops.errors import ArgumentError
from flagops.files import PathLike, expanded, writable

_OF_TOKENIZERS = ("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.jinja")
_OF_MODELS = ("*config.json", "*.safetensors*", "*.bin*", *_OF_TOKENIZERS)


def check(outputs: Iterable[Path], inputs: Iterable[PathLike | None] = (), model: str = "") -> None:
    """Before the long work, and not after it. Registered files and their code are inputs too."""
    read = [expanded(path) for path in inputs if path]
    for file in map(Path, registry.FILES):
        read += [file, *file.parent.glob("*.py")]
    if model:
        read += [expanded(model), *(x for name in _OF_MODELS for x in expanded(model).glob(name))]
    taken, written = {path.resolve() for path in read}, set()
    for path in outputs:
        if (final := writable(path)) in taken:
            raise ArgumentError(f"{path}: expected a file of its own, got an input of this command")
        if final in written:
            raise ArgumentError(f"each report needs its own file, got {path} twice")
        written.add(final)


def beside(path: Path, word: str, named: Iterable[Path]) -> Path:
    """NAME.WORD.EXT, or NAME.WORD-2.EXT and so on if that is there or among `named`."""
    taken = {expanded(other).resolve() for other in named}
    words = itertools.chain([word], (f"{word}-{n}" for n in itertools.count(2)))
    names = (expanded(path).with_name(f"{path.stem}.{x}{path.suffix}") for x in words)
    return next(x for x in names if not os.path.lexists(x) and x.resolve() not in taken)
