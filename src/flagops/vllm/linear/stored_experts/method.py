"""Loads a layer's quantised experts, checking each tensor, and packs them.

A parameter is [experts, matrices, ...]: the gate and the up matrix lie apart, each as it was
stored. Ranks share the experts' width in whole blocks, so their shares may differ.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts

from flagops.errors import FileFormatError, UnsupportedError
from flagops.kernels.matmul.packing import Quantised, has_nan
from flagops.runtime.spec import FLOATS, dtype_name
from flagops.vllm.linear import experts, quantised
from flagops.vllm.linear.stored_experts import configs
from flagops.vllm.linear.stored_experts.layouts import ALL, FP8, Layout, StoredTensor

_BYTES = torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
_ACCEPTED = {torch.float32: (*FLOATS, torch.float8_e8m0fnu), torch.uint8: _BYTES}
_BIAS = StoredTensor("bias", inputs=ALL)
# Inputs are not quantised, and the rest repeats the config.
_UNUSED = "input_scale", "input_global_scale", "input_zero_point", "weight_shape", "g_idx", "qzeros"


def _checked(name: str, given: Tensor, stored: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    if given.dtype not in _ACCEPTED.get(stored.dtype, [stored.dtype]):
        wanted = "floats" if stored.dtype == torch.float32 else dtype_name(stored.dtype)
        raise FileFormatError(f"{name}: expected {wanted}, got {dtype_name(given.dtype)}")
    if given.squeeze().shape != tuple(size for size in shape if size != 1):
        raise FileFormatError(f"{name}: expected shape {shape}, got {tuple(given.shape)}")
    return (given.view(torch.uint8) if stored.dtype == torch.uint8 else given).reshape(shape)


def _check_numbers(name: str, given: Tensor, stored: StoredTensor) -> None:
    if stored.dtype == torch.float32:
        is_bad = not (stored.decode or Tensor.float)(given.float()).isfinite().all()
    else:
        is_exponent = stored.dtype == torch.uint8 and "scale" in stored.name
        is_bad = (stored.dtype == FP8 or is_exponent) and has_nan(given)
    if is_bad:
        bad = "NaN, an infinity or 0" if stored.decode else "NaN or an infinity"
        raise FileFormatError(f"{name}: expected numbers, got {bad}")


def _skip(*_: Any, **__: Any) -> bool:
    return True


class StoredExpertsMethod(experts.NarrowExperts):
    def __init__(self, layer: Any, first: Layout, second: Layout) -> None:
        super().__init__(moe := layer.moe_config)
        self.name, self.matrices = layer.layer_name, configs.matrices(layer)
        is_gpt_oss = type(layer).__name__ == "GptOssRoutedExperts"
        has_loader = type(layer).weight_loader is not RoutedExperts.weight_loader
        if reasons := experts.obstacles(moe) or (has_loader and not is_gpt_oss and "a loader"):
            raise UnsupportedError(f"{self.name}: expected quantised experts without {reasons}")
        self.layouts = {"w13": first, "w2": second}
        self.stored = {
            f"{part}_{stored.name}": stored
            for part, layout in self.layouts.items()
            for stored in (*layout, moe.has_bias and _BIAS)
            if isinstance(stored, StoredTensor)
        }
        self.local = layer.expert_map_manager.map_global_to_local
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self.loaded: set[tuple[str, int, str]] = set()  # the parameter, local expert and matrix
        self._share_width()

    def _share_width(self) -> None:
        ranks, rank = self.moe.tp_size, self.moe.tp_rank
        self.whole = self.moe.intermediate_size_per_partition_unpadded * ranks
        block = math.lcm(*(self._covered(name) or 1 for name in self.stored))
        if (blocks := -(-self.whole // block)) < ranks:
            raise UnsupportedError(
                f"{self.name}: tensor_parallel_size: expected at most {blocks}, for experts "
                f"{self.whole} wide in blocks of {block}, got {ranks}. Enable expert parallelism."
            )
        # As gpt-oss cuts its own, except that no rank is left with nothing.
        start, end = (min(-(-blocks // ranks) * x, blocks - ranks + x) for x in (rank, rank + 1))
        self.start, self.width = start * block, min(end * block, self.whole) - start * block

    def _covered(self, name: str) -> int:
        """How much of the width an element of this parameter covers."""
        stored = self.stored[name]
        return stored.inputs if name.startswith("w2") else stored.outputs

    def _shards(self, name: str) -> list[str]:
        return ["w2"] if name.startswith("w2") else list(self.matrices)[:-1]

    def _sizes(self, name: str, width: int) -> tuple[int, int]:
        return (self.size, width) if name.startswith("w2") else (width, self.size)

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **_: Any) -> None:
        self.size = hidden_size
        for name in (f"{part}_{name}" for part in self.layouts for name in _UNUSED):
            layer.register_parameter(name, torch.nn.Parameter(torch.empty(0), False))
            getattr(layer, name).weight_loader = _skip
        for name, stored in self.stored.items():
            shape = stored.shape(*self._sizes(name, self.width))
            data = quantised.blank((num_experts, len(self._shards(name)), *shape), stored.dtype)
            setattr(layer, name, parameter := torch.nn.Parameter(data, False))
            # vLLM turns a stacked checkpoint's scales with its weights only if they are so marked.
            vars(parameter).update(flagops_name=name, weight_loader=self._load)
            parameter.quant_method = "block" if stored.inputs else "channel"  # type: ignore[attr-defined]

    def _label(self, name: str, expert: int, shard: str) -> str:
        return f"{self.name}.{expert}.{self.matrices[shard]}.{self.stored[name].name}"

    def _load(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        name = param.flagops_name
        stored, shards, places = self.stored[name], self._shards(name), range(len(param))
        if shard_id is None:  # gpt-oss gives this rank's share of all experts
            shape: tuple[int, ...] = len(param), len(shards) * param.shape[2], param.shape[3]
            given = _checked(weight_name, loaded_weight, stored, shape)
            _check_numbers(weight_name, given, stored)
            param.data.view(shape).copy_(given)
        elif shard_id not in shards:
            raise UnsupportedError(f"{weight_name}: expected a matrix of {shards}, got {shard_id}")
        else:
            label = self._label(name, expert_id, shard_id)
            shape = stored.shape(*self._sizes(name, self.whole))
            if loaded_weight.ndim == 3:  # all of this rank's experts
                shape = len(param), *shape
            elif (place := self.local(expert_id)) == -1:
                return False
            else:
                places = range(place, place + 1)
            given = _checked(label, loaded_weight, stored, shape).reshape(-1, *shape[-2:])
            room = param.data[places.start : places.stop, shards.index(shard_id)]
            if covered := self._covered(name):
                axis = 1 + (name.startswith("w2") != stored.is_turned)
                given = given.narrow(axis, self.start // covered, room.shape[axis])
            _check_numbers(label, given, stored)
            is_added_elsewhere = name == "w2_bias" and self.moe.tp_rank
            room.copy_(torch.zeros_like(given) if is_added_elsewhere else given)
            shards = [shard_id]
        if not param.is_meta:  # a reload tries each tensor on these first
            self.loaded.update(itertools.product([name], places, shards))
        return True

    _load.supports_moe_loading = True  # type: ignore[attr-defined]

    def _check_whole(self, count: int) -> None:
        loaded, self.loaded = self.loaded, set()
        for name in () if self.is_dummy and not loaded else self.stored:
            for place, shard in itertools.product(range(count), self._shards(name)):
                if (name, place, shard) not in loaded:
                    expert = list(map(self.local, range(self.moe.num_experts))).index(place)
                    label = self._label(name, expert, shard)
                    raise FileFormatError(f"{label}: expected it in the checkpoint, got none")

    def _packed(self, layer: Any, part: str) -> tuple[list[Quantised], Tensor | None]:
        """Each expert's weight, and the factors of all their outputs."""
        layout, sizes = self.layouts[part], self._sizes(part, self.width)

        def read(stored: StoredTensor | None, place: int) -> Any:
            if not stored:
                return None
            matrices = getattr(layer, f"{part}_{stored.name}").data[place]
            return torch.cat([stored.by_output(matrix, *sizes) for matrix in matrices])

        places = range(self.moe.num_local_experts)
        each = [layout.pack(*(read(stored, place) for stored in layout[:3])) for place in places]
        factors = [read(layout.factor, place) for place in places]
        return each, layout.factor and torch.stack(factors)[..., 0]

    def process_weights_after_loading(self, layer: Any) -> None:
        if not getattr(layer, f"w2_{self.layouts['w2'].codes.name}").numel():
            return
        self._check_whole(self.moe.num_local_experts)
        for part in self.layouts:
            each, factors = self._packed(layer, part)
            own = [name for name in self.stored if name.startswith(part) and "bias" not in name]
            quantised.release(layer, *own)
            self.hold(layer, part, each, factors)
            if self.moe.has_bias:
                bias = getattr(layer, f"{part}_bias").data.flatten(1)
                setattr(layer, f"{part}_bias", torch.nn.Parameter(bias, False))
        self.finish(layer)
