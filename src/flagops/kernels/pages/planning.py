"""Checks the arguments of an op over paged keys, and chooses its tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from flagops.checks import expected
from flagops.errors import UnsupportedError
from flagops.kernels.common import (
    Strided,
    Vector,
    as_table,
    as_vector,
    element,
    require_below,
    strided,
)
from flagops.kernels.pages import LARGEST_HEAD, LARGEST_HEAD_ANYWHERE, codes
from flagops.kernels.pages.tiles import PagedKeys, Queries
from flagops.runtime.plan import Launch, Launches, Target, ceil_div, power_of_two
from flagops.runtime.spec import FLOATS, FP8, INDICES, TensorSpec

NO_WINDOW = 2**31 - 1
_DOT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def dot_type(target: Target, dtype: torch.dtype) -> Any:
    """A CPU multiplies in float32 anyway, so narrow operands would only cost it time."""
    return _DOT_TYPES[dtype] if target.gpu_tiles else tl.float32


def score_type(target: Target, dtype: torch.dtype, cache: TensorSpec) -> Any:
    """`dot_type`, but bfloat16 that is stored as such stays so: some CPUs multiply it faster."""
    return tl.bfloat16 if dtype == cache.dtype == torch.bfloat16 else dot_type(target, dtype)


def is_turned(target: Target, cache: TensorSpec) -> bool:
    """Whether a CPU should load keys as columns, as for vllm-cpu, whose pages are transposed."""
    return not target.gpu_tiles and cache.strides[1] == 1 and cache.strides[3] != 1


@triton.jit(do_not_specialize=["num_seqs", "num_tokens"])
def _check_starts_kernel(starts, num_seqs, num_tokens):
    """One program reads every start. It runs on the host only."""
    for seq in range(num_seqs):
        first, end = tl.load(element(starts, seq)), tl.load(element(starts, seq + 1))
        tl.device_assert((first >= 0) & (first <= end) & (end <= num_tokens), "bad start")


@dataclass
class Pages:
    target: Target
    query: TensorSpec
    key_cache: TensorSpec
    block_tables: TensorSpec
    seq_lens: TensorSpec
    query_starts: TensorSpec
    scale: float
    query_positions: TensorSpec | None
    key_positions: TensorSpec | None
    window: int
    soft_cap: float
    k_scale: TensorSpec | None
    sinks: TensorSpec | None

    def __post_init__(self) -> None:
        self.query.expect(FLOATS, "tokens", "heads", "head_size")
        self.tokens, heads, self.head_size = self.query.shape
        cache, row = self.key_cache, codes.row_size(self.head_size, self.key_cache.dtype)
        self.num_blocks, self.block_size, self.kv_heads, _ = cache.expect(
            (self.query.dtype, *FP8, torch.int8), "blocks", "block_size", "kv_heads", row
        )
        codes.check_rows(cache)
        # With a table for each head, one head's pages may be a pool for all.
        each = self.block_tables.shape[1:2] if self.block_tables.ndim == 3 else ()
        if each and self.kv_heads == 1:
            (self.kv_heads,) = each
        if not self.kv_heads or not self.block_size or heads % self.kv_heads:
            wanted = f"non-empty blocks, and KV heads that divide the {heads} query heads"
            raise cache.error(wanted, f"shape {cache.shape}" + f" for {self.kv_heads}" * len(each))
        self.group, each = max(heads // self.kv_heads, 1), (self.kv_heads,) * len(each)
        width = self.block_tables.expect(INDICES, "sequences", *each, "blocks")[-1]
        self.seqs = self.seq_lens.expect(INDICES, "sequences", *each)[0]
        self.block_tables.expect(INDICES, self.seqs, *each, width)
        self.rows_each = sum(each) or 1
        self.slots, rows = width * self.block_size, self.seq_lens.numel
        self.query_starts.expect(INDICES, self.seqs + 1)
        if self.query_positions and self.key_positions:
            self.query_positions.expect(INDICES, self.tokens)
            self.key_positions.expect(INDICES, self.seqs, *each, self.slots)
            self.key_positions = self.key_positions.view(rows, self.slots)
        elif given := self.query_positions or self.key_positions:
            raise given.error("query_positions and key_positions together", "only this one")
        self.block_tables = self.block_tables.view(rows, width)
        self.seq_lens = self.seq_lens.view(rows)
        for name in ("window", "soft_cap"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise expected(name, "a positive value, or 0 for none", getattr(self, name))
        if self.k_scale:
            self.k_scale.expect(torch.float32)
            if self.k_scale.numel != 1 and self.k_scale.shape != (self.seqs,):
                wanted = f"one element, or one for each of {self.seqs} sequences"
                raise self.k_scale.error(wanted, f"shape {self.k_scale.shape}")
        if self.sinks:
            self.sinks.expect(FLOATS, *(self.seqs,) * (self.sinks.ndim == 2), heads)
        self.target.require(self.key_cache.dtype)
        fits = self.target.is_host or self.query.dtype != torch.float32
        if self.head_size > (largest := LARGEST_HEAD if fits else LARGEST_HEAD_ANYWHERE):
            wanted = f"a head size up to {largest}" + " for float32 on a GPU" * (not fits)
            raise UnsupportedError(f"query: expected {wanted}, got {self.head_size}")
        self.decoding = self.tokens <= self.seqs
        is_windowed = self.window and not self.key_positions
        self.reach = min(self.slots, self.window) if is_windowed else self.slots  # of one query
        self.rows, self.keys, self.dims = self._tiles()
        self.key_tiles = ceil_div(self.slots, self.keys)

    def _tiles(self) -> tuple[int, int, int]:
        target, dims = self.target, power_of_two(self.head_size)
        if not target.gpu_tiles:
            if self.decoding:
                keys = target.tile("DECODE_KEYS", cpu=(256, 128, 64), gpu=())
                if self.reach <= 256:  # most of a large tile would be empty
                    keys = min(keys, 64)
                return min(power_of_two(self.group), 8), keys, dims
            rows = target.tile("ROWS", cpu=(128, 64, 256), gpu=())
            return rows, target.tile("KEYS", cpu=(64, 128), gpu=()), dims
        # float32 has no tensor cores here, and its tiles must be smaller to stay in registers.
        dims, shrink = max(dims, 16), 1 + (self.query.dtype == torch.float32 or dims > 128)
        if dims > 256:
            return 16, 16, dims
        rows = 16 if self.decoding else target.tile("ROWS", cpu=(), gpu=(64, 128)) // shrink
        if self.key_cache.dtype == torch.int8:  # its rows are loaded a byte at a time
            return min(rows, 32), 32 if dims <= 64 else 16, dims
        if not self._is_hopper:
            return rows, target.tile("KEYS", cpu=(), gpu=(32, 64)) // shrink, dims
        return rows, target.tile("KEYS", cpu=(), gpu=(64, 32)) * (1 + (dims <= 64)), dims

    @property
    def _is_hopper(self) -> bool:
        """Whether its matrix units read keys from shared memory, which frees registers."""
        narrow = self.query.dtype != torch.float32 and self.head_size <= 128
        narrow &= self.key_cache.dtype != torch.int8
        return self.target.arch == "sm_90" and narrow

    @property
    def _stages(self) -> int:
        """Keys are found through a table, so loading them one tile ahead takes two stages."""
        name = "DECODE_STAGES" if self.decoding else "STAGES"
        return self.target.tile(name, cpu=(), gpu=(3, 5)) if self._is_hopper else 2

    def by_head(self, cache: TensorSpec) -> Strided:
        blocks, slots, head, step = cache.strides
        return Strided(cache, (blocks, slots, head if cache.shape[2] == self.kv_heads else 0, step))

    def checks(self) -> Launches:
        def explain(tensors: Sequence[torch.Tensor]) -> Exception:
            starts = tensors[self.query_starts.slot].tolist()
            return self.query_starts.error(f"rising values in [0, {self.tokens}]", starts)

        yield from require_below(self.target, self.block_tables, self.num_blocks, padded=True)
        yield from require_below(self.target, self.seq_lens, self.slots + 1)
        if self.target.is_host:
            sizes: dict[str, Any] = {"num_seqs": self.seqs, "num_tokens": self.tokens}
            starts = as_vector(self.query_starts)
            yield Launch(_check_starts_kernel, (1,), explain=explain, starts=starts, **sizes)

    def arguments(self, heads: int, rows: int, slots: int) -> dict[str, Any]:
        """For a launch whose tiles have so many rows for each token, rows in all, and slots."""
        stored, sinks, scale = self.key_positions, self.sinks, self.k_scale
        queries = Queries(
            vectors=strided(self.query),
            starts=Vector(self.query_starts, *self.query_starts.strides),
            positions=as_vector(self.query_positions),
            num_tokens=self.tokens,
            num_seqs=self.seqs,
            window=min(self.window or NO_WINDOW, NO_WINDOW),
            scale=self.scale,
            soft_cap=self.soft_cap or None,
            sinks=Vector(sinks, sinks.strides[-1]) if sinks else None,
            sinks_row=sinks.strides[0] if sinks and sinks.ndim == 2 else 0,
            GROUP=tl.constexpr(self.group),
            HEADS=tl.constexpr(heads),
            ROWS=tl.constexpr(rows),
        )
        keys = PagedKeys(
            cache=self.by_head(self.key_cache),
            scale_ptr=scale if self.key_cache.dtype in FP8 else None,
            scale_step=scale.strides[0] if scale and scale.numel > 1 else 0,
            num_blocks=self.num_blocks,
            table=as_table(self.block_tables),
            lengths=Vector(self.seq_lens, *self.seq_lens.strides),
            positions_ptr=stored,
            positions_row=stored.strides[0] if stored else 0,
            positions_step=stored.strides[1] if stored else 0,
            ROWS_EACH=tl.constexpr(self.rows_each),
            BLOCK_SIZE=tl.constexpr(self.block_size),
            HEAD_SIZE=tl.constexpr(self.head_size),
            DIMS=tl.constexpr(self.dims),
            TILE=tl.constexpr(slots),
        )
        is_small = self.rows <= 16 and self.dims <= 256 and self.key_cache.dtype != torch.int8
        return {
            "work": self.query.numel * self.slots,
            "uneven": True,
            "num_warps": 4 if is_small or self._is_hopper else 8,
            "num_stages": self._stages,
            "queries": queries,
            "keys": keys,
            "DOT": dot_type(self.target, self.query.dtype),
        }
