"""All that can be judged of a saved sequence without reading its tensors, and the limits on it.

`hf` uses it for its own files.
"""

from __future__ import annotations

import json
import math
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from flagops.checks import shortened
from flagops.errors import FileFormatError
from flagops.files import Field, PathLike, expanded
from flagops.kv._store import Store
from flagops.kv.tables.states import MOST_STATES
from flagops.runtime.spec import dtype_name

_FORMAT = "flagops.kv"
_VERSION = 3  # 2 is still written unless heads are apart, and 1 for like layers without states
# docs/configuration.md states these.
_HEADER_BYTES = 8 << 20
_EXTRA_BYTES = 64 << 20  # for each layer, beyond twice the keys and values
_MARKS = 200_000  # in JSON. A million lists take seconds to build, and numbers do not.
_MESSAGE = 1_500
_HEAD = "h"
DATA = ("keys", "values")


def part_name(layer: int, head: int | None) -> str:
    """What the names of a layer's tensors start with, or those of one head."""
    return str(layer) if head is None else f"{layer}{_HEAD}{head}"


@contextmanager
def briefly() -> Iterator[None]:
    """A refusal quotes the file, which can be of any length."""
    try:
        yield
    except FileFormatError as error:
        error.args = (shortened(str(error), _MESSAGE),)
        raise


def regular(path: PathLike) -> Path:
    """A pipe would block, and a device has no end."""
    file = expanded(path)
    if not stat.S_ISREG(mode := file.stat().st_mode) and not stat.S_ISDIR(mode):
        raise FileFormatError(f"{path}: expected a regular file, got a pipe, socket or device")
    return file


def parsed(text: bytes) -> Any:
    """JSON, whose length the caller has limited. Raises ValueError."""
    if sum(map(text.count, b'"[]{}')) > _MARKS:
        raise ValueError(f"its JSON has over {_MARKS:,} quotes and brackets")
    try:
        return json.loads(text.decode())
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def damaged(path: PathLike, problem: object) -> FileFormatError:
    return FileFormatError(f"{path}: truncated, damaged or not a state file: {problem}")


def _layout(store: Store) -> dict[str, Any]:
    """What a cache must share with the one that wrote a file. Its block size need not be."""
    layout, layers = store.layout, range(store.layout.num_layers)
    reads = [None if layout.sources.get(i, i) == i else layout.sources[i] for i in layers]
    states = [
        f"{layer}.{name} {dtype_name(form.dtype)} {list(form.shape)}"
        for (layer, name), form in sorted(layout.states.items())
    ]
    ropes = [rope if i in layout.heads else None for i, rope in enumerate(store.ropes)]
    return {
        "num_layers": layout.num_layers,
        "states": states or None,
        "reads": reads if set(reads) != {None} else None,
        "num_kv_heads": layout.by_layer(0),
        "head_size": layout.by_layer(1),
        "dtype": dtype_name(store.storage.dtype),
        "window": [window or None for window in store.windows],
        "k_scale": [scales[0] for scales in store.storage.scales],
        "v_scale": [scales[1] for scales in store.storage.scales],
        "rope.is_neox": [rope and rope.is_neox for rope in ropes],
        "rope.inv_freq": [rope and rope.inv_freq.tolist() for rope in ropes],
    }


def metadata(store: Store) -> dict[str, str]:
    version = 1 if store.layout.is_uniform and not store.layout.states else 2
    version = _VERSION if store.storage.by_head else version
    layout = {name: value for name, value in _layout(store).items() if value is not None}
    return {"format": _FORMAT, "version": str(version), "layout": json.dumps(layout)}


def _difference(name: str, ours: Any, theirs: Any) -> str | None:
    if ours == theirs:
        return None
    if isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            return f"{name}: expected {len(ours)} values, as in this cache, got {len(theirs)}"
        pairs = enumerate(zip(ours, theirs, strict=True))
        return next(filter(None, (_difference(f"{name}[{i}]", *pair) for i, pair in pairs)), None)
    # Frequencies that two machines compute can differ in their last bits.
    if type(ours) is type(theirs) is float and abs(ours - theirs) <= 1e-6 * abs(ours):
        return None
    ours, theirs = ("a list" if isinstance(x, list) else x for x in (ours, theirs))
    return f"{name}: expected {ours}, as in this cache, got {theirs}"


def _header(stream: IO[bytes], size: int) -> tuple[dict[str, Any], dict[str, int]]:
    """safetensors' own reader takes a header of 100 MB, and only from a file that it can map."""
    length = int.from_bytes(stream.read(8), "little")
    if length > _HEADER_BYTES:
        raise ValueError(f"expected a header of at most {_HEADER_BYTES:,} bytes, got {length:,}")
    match parsed(stream.read(length)):
        case {"__metadata__": dict(described), **tensors}:
            pass
        case _:
            return {}, {}
    sizes: dict[Any, int] = {}
    for name, tensor in tensors.items():
        match tensor:
            case {"data_offsets": [int(start), int(end)]} if 0 <= start <= end <= size:
                sizes[name] = end - start
            case _:
                raise ValueError(f"the tensor {name!r} does not lie within its {size:,} bytes")
    if (total := 8 + length + sum(sizes.values())) != size:
        raise ValueError(f"expected {total:,} bytes, got {size:,}")
    return described, sizes


def check(stream: IO[bytes], size: int, path: PathLike, store: Store) -> int:
    """Returns the fewest pages that each layer must have for it."""
    try:
        described, sizes = _header(stream, size)
        ours = described.get("format") == _FORMAT
        theirs = parsed(str(described.get("layout", "{}")).encode()) if ours else None
    except ValueError as error:
        raise damaged(path, error) from None
    if not ours:
        raise FileFormatError(f"{path}: expected a file from KVCache.save, got other tensors")
    Field(described.get("version"), f"{path}: version").version(_VERSION)
    layout = Field(theirs, f"{path}: layout").of(dict)
    for name, value in _layout(store).items():
        if problem := _difference(name, value, layout.get(name)):
            raise FileFormatError(f"{path}: {problem}")
    data: Counter[str] = Counter()
    is_pooled = store.storage.by_head
    for name, count in sizes.items():
        part, _, kind = name.partition(".")
        layer, _, head = part.partition(_HEAD)
        data[layer] += count * (kind in DATA)
        is_pooled |= head == "0"
    most = 2 * sum(data.values()) + _EXTRA_BYTES * store.layout.num_layers
    if (total := sum(sizes.values())) > (most := most + MOST_STATES * store.layout.state_bytes):
        raise damaged(path, f"expected at most {most:,} bytes of tensors, got {total:,}")
    pages = [
        data[str(i)] / x.page_bytes * x.heads / store.layout.heads[i].number
        for i, x in store.storage.pages.items()
    ]
    return math.ceil(min(pages, default=0) if is_pooled else max(pages, default=0))
