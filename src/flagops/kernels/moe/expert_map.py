"""Under expert parallelism, a map gives each expert's id on this rank, or -1."""

import torch
import triton
import triton.language as tl


@triton.jit
def local_ids(experts, map_ptr, map_strides, size):
    if map_ptr is not None:
        known = (experts >= 0) & (experts < size)
        experts = tl.load(map_ptr + experts.to(tl.int64) * map_strides[0], known, -1)
    return experts


def local_ids_ref(experts: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    if expert_map is None:
        return experts
    known = (experts >= 0) & (experts < len(expert_map))
    return torch.nn.functional.pad(expert_map, (0, 1), value=-1)[experts.where(known, -1)]
