"""Writes files without ever leaving half of one."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flagops.files._reading import PathLike, expanded


def writable(path: PathLike) -> Path:
    """Where `path` leads, if a file can be put there. Lets long work fail before it starts."""
    final = expanded(path).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {final.parent} does not exist")
    if final.exists() and not final.is_file():  # renaming over a device would destroy it
        kind = IsADirectoryError if final.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file")
    if not os.access(final.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {final.parent} is read-only")
    return final


def _copy_access(old: os.stat_result, path: Path) -> None:
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):  # as far as this user may
            os.chown(path, *owner)
    # What one group was allowed is not for another.
    lost = 0 if path.stat().st_gid == old.st_gid else stat.S_IRWXG & ~(old.st_mode << 3)
    path.chmod(stat.S_IMODE(old.st_mode) & ~lost)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block ends normally.

    Its folder is private, so nobody opens it before it has the old file's permissions.
    """
    final = writable(path)
    with tempfile.TemporaryDirectory(prefix=".flagops-", dir=final.parent) as folder:
        yield (temporary := Path(folder, final.name))
        with open(temporary, "rb") as written:
            os.fsync(written.fileno())
        if final.exists():
            _copy_access(final.stat(), temporary)
        os.replace(temporary, final)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
