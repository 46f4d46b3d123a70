"""The file format of `PagedCache.save`."""

from __future__ import annotations

import errno
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flagops.errors import FileFormatError
from flagops.files import Field, PathLike, expanded, replacing
from flagops.hf._rows import Row
from flagops.kv import KVCache

_VERSION = 1
_MANIFEST = "rows.json"


def save(
    path: PathLike, kv: KVCache, columns: int, rows: list[Row], grouping: list[int] | None
) -> None:
    """A zip of the manifest and of each row's `KVCache.save` file."""
    manifest = {"version": _VERSION, "columns": columns, "grouping": grouping}
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w") as archive,
        tempfile.TemporaryDirectory(dir=temporary.parent) as folder,
    ):
        archive.writestr(_MANIFEST, json.dumps(manifest | {"rows": [r._asdict() for r in rows]}))
        for index in range(len(rows)):
            kv.seq_cp(len(rows), index, 0, 0)  # makes a row of padding alone a known sequence
            kv.save(index, Path(folder, "row"))
            archive.write(Path(folder, "row"), f"{index}.safetensors")


def load(
    path: PathLike, grouping: list[int] | None, load_row: Callable[[int, Path], None]
) -> tuple[int, list[Row]]:
    """Hands each row's file to `load_row`, and returns the columns and rows."""
    with expanded(path).open("rb") as stream, tempfile.TemporaryDirectory() as folder:
        with _reading(path):
            archive = zipfile.ZipFile(stream)
            manifest = json.loads(archive.read(_MANIFEST))
        columns, rows = _parse(Field(manifest, str(path)), grouping)
        for index in range(len(rows)):
            with _reading(path):
                file = Path(archive.extract(f"{index}.safetensors", folder))
            try:
                load_row(index, file)
            except FileFormatError as error:
                raise FileFormatError(str(error).replace(str(file), str(path))) from None
            file.unlink()
    return columns, rows


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    """A damaged header can make zipfile seek anywhere, decompress, or ask for a password."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the disk's fault, not the file's
        raise FileFormatError(
            f"{path}: truncated, damaged or not from PagedCache.save: {error}"
        ) from None


def _parse(manifest: Field, grouping: list[int] | None) -> tuple[int, list[Row]]:
    manifest.entries()["version"].version(_VERSION)
    record = manifest.record(("version", "columns", "grouping", "rows"))
    if (saved := record.field("grouping")).value != grouping:
        saved.fail(
            f"expected Self-Extend's [group_size, window] to be {grouping}, as in this cache, "
            f"got {saved.value}"
        )
    columns, rows = record.field("columns").of(int), []
    for item in record.field("rows").items():
        fields = item.record(Row._fields)
        padding = tuple(column.of(int) for column in fields.field("padding").items())
        row = Row(fields.field("seen").of(int), padding, fields.field("floor").of(int))
        if row.seen + len(padding) != columns or not 0 <= row.floor <= row.seen:
            item.fail(f"its counts do not add up to {columns} columns")
        rows.append(row)
    return columns, rows
