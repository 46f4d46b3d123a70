"""Copying whole cache blocks, within caches and between them."""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.runtime.plan import (
    AddressTable,
    HostCall,
    Launch,
    Launches,
    Scratch,
    Target,
    ceil_div,
    power_of_two,
)
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

_CACHE_DTYPES = (*FLOATS, *FP8, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_BITS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


@triton.jit(do_not_specialize=["pairs", "source_blocks", "destination_blocks"])
def _check_mapping_kernel(
    mapping_ptr,  # [pairs, 2]
    source_ptr,  # only compared with the destination
    destination_ptr,
    writers_ptr,  # [blocks] scratch
    pairs,
    source_blocks,
    destination_blocks,
    mapping_strides,
):
    """One program checks that no block is out of range, written twice, or written and read."""
    in_place = source_ptr.to(tl.int64) == destination_ptr.to(tl.int64)
    for step in tl.static_range(3):
        for pair in range(pairs):
            source = tl.load(mapping_ptr + pair * mapping_strides[0])
            destination = tl.load(mapping_ptr + pair * mapping_strides[0] + mapping_strides[1])
            if step == 0:
                tl.device_assert((source >= 0) & (source < source_blocks), "source")
                tl.device_assert((destination >= 0) & (destination < destination_blocks), "target")
                tl.store(writers_ptr + source, -1)
                tl.store(writers_ptr + destination, -1)
            elif step == 1:
                tl.device_assert(tl.load(writers_ptr + destination) < 0, "written twice")
                tl.store(writers_ptr + destination, source)
            else:
                writer = tl.load(writers_ptr + source)
                tl.device_assert(~in_place | (writer < 0) | (writer == source), "written and read")


def _mapping_error(src: torch.Tensor, dst: torch.Tensor, mapping: torch.Tensor) -> Exception | None:
    in_place = src.device == dst.device and src.data_ptr() == dst.data_ptr()
    writers: dict[int, int] = {}
    for source, destination in mapping.tolist():
        for block, count in ((source, len(src)), (destination, len(dst))):
            if not 0 <= block < count:
                return expected("block_mapping", f"blocks in [0, {count})", block)
        if destination in writers:
            return expected("block_mapping", "distinct destinations", f"block {destination} twice")
        writers[destination] = source
    for source in writers.values():
        if in_place and writers.get(source, source) != source:
            wanted = "copies that do not overlap"
            return expected("block_mapping", wanted, f"block {source} as source and destination")
    return None


def _check_mapping(
    target: Target, mapping: TensorSpec, source: TensorSpec, destination: TensorSpec
) -> Launches:
    def explain(tensors: Sequence[torch.Tensor]) -> Exception:
        error = _mapping_error(*(tensors[x.slot] for x in (source, destination, mapping)))
        assert error
        return error

    if target.is_host:
        yield Launch(
            _check_mapping_kernel,
            (1,),
            explain=explain,
            mapping=mapping,
            source=source,
            destination=destination,
            writers=Scratch(torch.int64, (max(source.shape[0], destination.shape[0]),)),
            pairs=mapping.shape[0],
            source_blocks=source.shape[0],
            destination_blocks=destination.shape[0],
        )


@triton.jit
def _cache(pointer, layer, BITS: tl.constexpr, TABLE: tl.constexpr, ALIGNED: tl.constexpr):
    cache = (tl.load(pointer + layer) if TABLE else pointer).to(tl.pointer_type(BITS))
    if TABLE and ALIGNED:
        cache = tl.multiple_of(cache, 16)
    return cache


@triton.jit(
    do_not_specialize=["source_blocks", "destination_blocks"],
    do_not_specialize_on_alignment=["mapping_ptr"],
)
def _copy_blocks_kernel(
    source_ptr,  # a cache, or with TABLE the addresses of one cache per layer
    destination_ptr,  # likewise, overwritten
    mapping_ptr,  # [pairs, 2]: source block, destination block
    source_blocks,
    destination_blocks,
    num_rows,
    sizes,  # a block's axes, fastest first; all but the first count as rows
    source_steps,  # the strides of those axes, then of blocks
    destination_steps,
    mapping_strides,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """One program covers one tile of one pair of blocks in one layer."""
    across = tl.cdiv(sizes[0], BLOCK_COLUMNS)
    tiles = tl.cdiv(num_rows, BLOCK_ROWS) * across
    pair, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    source = tl.load(mapping_ptr + pair * mapping_strides[0]).to(tl.int64)
    destination = tl.load(mapping_ptr + pair * mapping_strides[0] + mapping_strides[1]).to(tl.int64)
    from_ptr = _cache(source_ptr, tl.program_id(1), BITS, TABLE, ALIGNED)
    from_ptr += source * source_steps[-1]
    to_ptr = _cache(destination_ptr, tl.program_id(1), BITS, TABLE, ALIGNED)
    to_ptr += destination * destination_steps[-1]
    moves = from_ptr.to(tl.int64) != to_ptr.to(tl.int64)
    valid = (source >= 0) & (source < source_blocks) & moves
    if valid & (destination >= 0) & (destination < destination_blocks):
        rows = (tile // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        first = tile % across * BLOCK_COLUMNS
        columns = (first + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)[None, :]
        mask = (rows < num_rows) & (columns < sizes[0])
        from_ptrs = from_ptr + columns * source_steps[0]
        to_ptrs = to_ptr + columns * destination_steps[0]
        for axis in tl.static_range(1, len(sizes)):
            from_ptrs += (rows % sizes[axis]).to(tl.int64) * source_steps[axis]
            to_ptrs += (rows % sizes[axis]).to(tl.int64) * destination_steps[axis]
            rows //= sizes[axis]
        tl.store(to_ptrs, tl.load(from_ptrs, mask), mask)


def block_axes(source: TensorSpec, destination: TensorSpec) -> tuple[tuple[int, ...], ...]:
    """The sizes of a block's axes, fastest first and runs merged, then each cache's steps."""
    every = zip(source.shape[1:], source.strides[1:], destination.strides[1:], strict=True)
    axes: list[tuple[int, int, int]] = []
    for size, from_step, to_step in sorted((a for a in every if a[0] != 1), key=lambda a: a[2]):
        if axes and (from_step, to_step) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, from_step, to_step))
    sizes, from_steps, to_steps = zip(*(axes or [(1, 1, 1)]), strict=True)
    return sizes, (*from_steps, source.strides[0]), (*to_steps, destination.strides[0])


def _copy(
    target: Target,
    source: TensorSpec,
    destination: TensorSpec,
    mapping: TensorSpec,
    layers: list[TensorSpec],
) -> Launch:
    """Copy from `source` to `destination` or, if there are `layers` like them, within each."""
    sizes, source_steps, destination_steps = block_axes(source, destination)
    num_rows, itemsize = math.prod(sizes[1:]), source.dtype.itemsize
    elements = target.tile("BYTES", cpu=(65536, 16384), gpu=(8192, 4096, 16384)) // itemsize
    columns = min(power_of_two(sizes[0]), elements)
    rows = min(power_of_two(num_rows), elements // columns)
    table = AddressTable.of(layers) if layers else None
    pairs, num_layers = mapping.shape[0], len(layers) or 1
    return Launch(
        _copy_blocks_kernel,
        (pairs * ceil_div(num_rows, rows) * ceil_div(sizes[0], columns), num_layers),
        work=pairs * num_layers * math.prod(sizes),
        source=table or source,
        destination=table or destination,
        mapping=mapping,
        source_blocks=source.shape[0],
        destination_blocks=destination.shape[0],
        num_rows=num_rows,
        sizes=sizes,
        source_steps=source_steps,
        destination_steps=destination_steps,
        BITS=_BITS[itemsize],
        TABLE=bool(layers),
        ALIGNED=target.gpu_tiles and all(layer.aligned for layer in layers),
        BLOCK_ROWS=rows,
        BLOCK_COLUMNS=columns,
    )


def _check_cache(cache: TensorSpec) -> None:
    cache.expect(_CACHE_DTYPES)
    if not cache.ndim:
        raise cache.error("shape (blocks, ...)", cache.shape)


def copy_blocks(
    target: Target,
    key_caches: list[TensorSpec],
    value_caches: list[TensorSpec],
    block_mapping: TensorSpec,
) -> Launches:
    block_mapping.expect(INDICES, "pairs", 2)
    if len(value_caches) not in (0, len(key_caches)):
        raise expected("value_caches", f"{len(key_caches)} tensors, or none", len(value_caches))
    caches = key_caches + value_caches
    for cache in caches:
        _check_cache(cache)
        if cache.shape[0] != caches[0].shape[0]:
            wanted = f"{caches[0].shape[0]} blocks, as in {caches[0].name}"
            raise cache.error(wanted, cache.shape[0])
    target.allow_in_place(*caches)  # layers may share a cache
    if caches:
        yield from _check_mapping(target, block_mapping, caches[0], caches[0])
    # Caches whose blocks lie alike in memory share a launch, and normally all do.
    for _, group in itertools.groupby(caches, lambda x: (x.dtype.itemsize, block_axes(x, x))):
        layers = list(group)
        yield _copy(target, layers[0], layers[0], block_mapping, layers)


def copy_blocks_ref(
    key_caches: list[torch.Tensor], value_caches: list[torch.Tensor], block_mapping: torch.Tensor
) -> None:
    for cache in (*key_caches, *value_caches):
        swap_blocks_ref(cache, cache, block_mapping)


def copy_runs(source: torch.Tensor, destination: torch.Tensor, mapping: torch.Tensor) -> None:
    """One asynchronous copy for each run of consecutive blocks."""
    if error := _mapping_error(source, destination, mapping):
        raise error
    numbered = enumerate(sorted(mapping.tolist()))
    for _, run in itertools.groupby(numbered, lambda n: (n[1][0] - n[0], n[1][1] - n[0])):
        (_, (first, to)), *rest = run
        count = len(rest) + 1
        destination[to : to + count].copy_(source[first : first + count], non_blocking=True)


def swap_blocks(
    target: Target, src: TensorSpec, dst: TensorSpec, block_mapping: TensorSpec
) -> Launches:
    _check_cache(src)
    dst.expect(src.dtype)
    if not dst.ndim or dst.shape[1:] != src.shape[1:]:
        raise dst.error(f"blocks of shape {src.shape[1:]}, as in src", f"shape {dst.shape}")
    block_mapping.expect(INDICES, "pairs", 2)
    target.allow_in_place(src, dst)
    if src.device == dst.device == block_mapping.device:
        yield from _check_mapping(target, block_mapping, src, dst)
        yield _copy(target, src, dst, block_mapping, [])
        return
    for cache in (src, dst):
        if cache.device.type not in ("cpu", "cuda"):
            raise cache.error("a CPU or GPU tensor", cache.device)
    if block_mapping.device.type != "cpu":
        raise block_mapping.error("device cpu, or that of src and dst", block_mapping.device)
    yield HostCall(lambda tensors: copy_runs(*tensors))


def swap_blocks_ref(src: torch.Tensor, dst: torch.Tensor, block_mapping: torch.Tensor) -> None:
    dst[block_mapping[:, 1]] = src[block_mapping[:, 0]].to(dst.device)
