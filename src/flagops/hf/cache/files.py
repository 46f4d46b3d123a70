"""The file format of `PagedCache.save`."""

from __future__ import annotations

import errno
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flagops.checks import quoted
from flagops.errors import FileFormatError
from flagops.files import Field, PathLike, replacing
from flagops.hf.cache.rows import RowCounts, Rows
from flagops.kv.files import headers

_VERSION = 1
_MANIFEST = "rows.json"
# docs/configuration.md states these.
_ROWS = 10_000
_DIRECTORY_BYTES = 1 << 20
_MANIFEST_BYTES = 16 << 20
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others without bound


class _Stream(io.BufferedReader):
    """zipfile reads a directory in one piece, of whatever size the file claims."""

    most: int | None = _DIRECTORY_BYTES

    def read(self, size: int | None = -1) -> bytes:
        if self.most and size and size > self.most:
            raise ValueError(f"expected a zip directory of at most {self.most:,} bytes")
        return super().read(size)


def _grouping(batch: Rows) -> list[int] | None:
    return [batch.grouping.group_size, batch.grouping.window] if batch.grouping else None


def save(path: PathLike, batch: Rows) -> None:
    """A zip of the manifest and of each row's `KVCache.save` file."""
    kv, rows = batch.kv, batch.rows
    manifest = {"version": _VERSION, "columns": batch.columns, "grouping": _grouping(batch)}
    text = json.dumps(manifest | {"rows": [row._asdict() for row in rows]})
    if len(rows) > _ROWS or len(text) > _MANIFEST_BYTES:  # it could never be loaded
        raise FileFormatError(
            f"cannot write {path}: expected at most {_ROWS:,} rows and a manifest of"
            f" {_MANIFEST_BYTES:,} bytes, got {len(rows):,} and {len(text):,}"
        )
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w") as archive,
        tempfile.TemporaryDirectory(dir=temporary.parent) as folder,
    ):
        archive.writestr(_MANIFEST, text)
        for index in range(len(rows)):
            kv.seq_cp(len(rows), index, 0, 0)  # makes a row of padding alone a known sequence
            kv.save(index, Path(folder, "row"))
            archive.write(Path(folder, "row"), f"{index}.safetensors")


def load(
    path: PathLike, batch: Rows, load_row: Callable[[int, Path], None]
) -> tuple[int, list[RowCounts]]:
    """Hands each row's file to `load_row`, and returns the columns and rows.

    A row that does not suit `batch` is refused by its header, before it is unpacked.
    """
    with (
        headers.briefly(),
        _Stream(io.FileIO(headers.regular(path))) as stream,
        tempfile.TemporaryDirectory() as folder,
    ):
        with _reading(path):
            archive = _opened(stream)
            with archive.open(_MANIFEST) as member:
                manifest = headers.parsed(member.read(_MANIFEST_BYTES))
        columns, rows = _parse(Field(manifest, str(path)), _grouping(batch))
        with _reading(path):
            members = [archive.getinfo(f"{index}.safetensors") for index in range(len(rows))]
        file = Path(folder, "row")
        for index, info in enumerate(members):
            with _reading(path), archive.open(info) as member, file.open("wb") as unpacked:
                headers.check(member, info.file_size, path, batch.kv._store)
                member.seek(0)
                shutil.copyfileobj(member, unpacked)
            try:
                load_row(index, file)
            except FileFormatError as error:
                raise FileFormatError(str(error).replace(str(file), str(path))) from None
            file.unlink()
    return columns, rows


def _opened(stream: _Stream) -> zipfile.ZipFile:
    """`save` compresses nothing, but a zip tool may have: keys and values hardly shrink."""
    archive, stream.most = zipfile.ZipFile(stream), None
    if any(x.compress_type not in _METHODS for x in archive.infolist()):
        raise ValueError("expected stored or deflated members")
    most = 2 * os.fstat(stream.fileno()).st_size + _MANIFEST_BYTES
    if (size := sum(info.file_size for info in archive.infolist())) > most:
        raise ValueError(f"expected it to unpack to at most {most:,} bytes, got {size:,}")
    if (size := archive.getinfo(_MANIFEST).file_size) > _MANIFEST_BYTES:
        raise ValueError(f"expected a manifest of at most {_MANIFEST_BYTES:,} bytes, got {size:,}")
    return archive


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    """A damaged header can make zipfile seek anywhere, decompress, or ask for a password."""
    try:
        yield
    except FileFormatError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the disk's fault, not the file's
        raise FileFormatError(
            f"{path}: truncated, damaged or not from PagedCache.save: {error}"
        ) from None


def _parse(manifest: Field, grouping: list[int] | None) -> tuple[int, list[RowCounts]]:
    Field(manifest.of(dict).get("version"), f"{manifest.place}: version").version(_VERSION)
    record = manifest.record(("version", "columns", "grouping", "rows"))
    if (saved := record.field("grouping")).value != grouping:
        saved.fail(
            f"expected Self-Extend's [group_size, window] to be {grouping}, as in this cache, "
            f"got {quoted(saved.value)}"
        )
    columns, rows = record.field("columns").of(int), []
    if (count := len((listed := record.field("rows")).of(list))) > _ROWS:
        listed.fail(f"expected at most {_ROWS:,} rows, got {count:,}")
    for item in listed.items():
        fields = item.record(RowCounts._fields)
        padding = tuple(fields.field("padding").of(list))
        if not set(map(type, padding)) <= {int}:
            fields.field("padding").fail("expected whole numbers")
        row = RowCounts(fields.field("seen").of(int), padding, fields.field("floor").of(int))
        if row.seen + len(padding) != columns or not 0 <= row.floor <= row.seen:
            item.fail(f"its counts do not add up to {columns} columns")
        rows.append(row)
    return columns, rows
