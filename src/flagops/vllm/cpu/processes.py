"""Which processes and threads an engine has on a CPU. docs/vllm.md describes it.

vLLM gives even a lone worker a process of its own, to bind its threads, and keeps a core from it.
That costs seconds of imports, a hop in each step and, on two cores, half the speed.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from flagops.patch import functions
from flagops.patch.calls import alone
from flagops.vllm import logger
from flagops.vllm.worker import lifecycle

_PLACEMENTS = ("VLLM_CPU_NUM_OF_RESERVED_CPU", "CPU_VISIBLE_MEMORY_NODES")
_FEW_CORES = 8  # up to here, a core is worth more to the model than to the front end


def has_lone_worker(config: Any) -> bool:
    """Whether the engine has a process, and one worker that the user has placed nowhere else."""
    parallel = config.parallel_config
    return (
        os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "1") == "1"
        and os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "auto") == "auto"
        and not any(name in os.environ for name in _PLACEMENTS)
        and parallel.distributed_executor_backend == "uni"
        and parallel.data_parallel_size == 1
        and not getattr(parallel, "assigned_physical_gpu_ids", None)
        and not config.kv_transfer_config
    )


def keep_worker(update: Callable[[Any], None], vllm_config: Any) -> None:
    """Lets vLLM's platform `update` the config, but for moving a lone worker out of the engine."""
    is_lone = has_lone_worker(vllm_config)
    update(vllm_config)
    if is_lone:
        vllm_config.parallel_config.distributed_executor_backend = "uni"


def take_cores(worker: Any, init_device: Callable[[], Any]) -> Any:
    """A thread for each physical core of the NUMA node whose memory vLLM uses, within the quota."""
    if has_lone_worker(worker.vllm_config) and not os.environ.get("OMP_NUM_THREADS"):
        with alone("the choice of a worker's threads"):
            allowed = functions.value("vllm.utils.cpu_resource_utils:get_allowed_cpu_list")()
            near = [cpu for cpu in allowed if cpu.numa_node == allowed[0].numa_node]
            quota = functions.value("vllm.utils.torch_utils:available_cpu_count")()
            cores = min(len({cpu.physical_core for cpu in near}), quota)
            if near != allowed:
                os.sched_setaffinity(0, [cpu.id for cpu in near])
            torch.set_num_threads(cores - (cores > _FEW_CORES))
            logger.info("flagops: the model runs on %d threads", torch.get_num_threads())
    return init_device()


def inspect_models_here(undo: ExitStack | None = None) -> None:
    """vLLM imports everything again in a process, only to keep CUDA out of this one."""
    place = functions.find("vllm.model_executor.models.registry:_run_in_subprocess")
    if undo is not None:
        undo.callback(setattr, *place, getattr(*place))
    setattr(*place, lambda inspect: inspect())


def hook(undo: ExitStack) -> None:
    """For vLLM's builds for CPUs, which keep their own platform and worker."""
    lifecycle.around("init_device", take_cores, undo)
    place = functions.find("vllm.platforms:current_platform.check_and_update_config")
    functions.wrap(*place, keep_worker, undo)
    inspect_models_here(undo)
