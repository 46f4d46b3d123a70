"""The worker of the GPU wheel on a CPU."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.v1.worker.cpu_worker import CPUWorker

from flagops.patch import functions
from flagops.patch.calls import alone
from flagops.vllm import installed
from flagops.vllm.cpu import gates, platform, processes
from flagops.vllm.worker import progress

_USUAL_SHARE, _LARGEST_SHARE = 0.25, 0.8  # of the free memory, for the KV cache
_SPARE = 1.1  # vLLM keeps a block for itself, and pads groups of layers
_WARM_UP = "vllm.v1.worker.gpu.warmup:_warmup_kernels"
_WARM_UP_REQUESTS = 8


def _warm_up_briefly(
    original: Callable[..., None], runner: Any, *steps: Any, greedy: bool = False
) -> None:
    """vLLM runs its largest batch, though a small one takes the same kernels.

    Its requests have every sampling option, and plain ones take a kernel of their own.
    """
    scheduler = runner.scheduler_config
    most = scheduler.max_num_seqs
    scheduler.max_num_seqs = min(most, _WARM_UP_REQUESTS)
    try:
        original(runner, *steps, greedy=greedy)
        if not (runner.speculative_config or runner.is_pooling_model):  # else it has no need
            original(runner, *steps, greedy=True)
    finally:
        scheduler.max_num_seqs = most


class Worker(CPUWorker):
    def init_device(self) -> None:
        if processes.has_lone_worker(self.vllm_config):
            gc.freeze()  # as vLLM will later. A collection would copy the pages of a forked parent.
        processes.take_cores(self, super().init_device)

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        if platform.has_states(self.vllm_config):
            platform.open_recurrent_paths()
        with progress.reported("loading the weights"):
            super().load_model(*arguments, **keywords)
        if installed.is_eager(self.vllm_config):
            with alone("the fusing of sigmoid gates"):
                gates.fuse(self.get_model())

    def _default_cache_bytes(self) -> int:
        """Enough for the longest request, if that can be had."""
        layers = self.get_kv_cache_layer_configs().values()
        longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        parallel = self.parallel_config
        workers = parallel.world_size * max(parallel.data_parallel_size_local, 1)
        free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory / workers
        return int(min(max(_USUAL_SHARE * free, _SPARE * longest), _LARGEST_SHARE * free))

    def determine_available_memory(self) -> int:
        """Unless it is told a size, vLLM wants 92% of all memory, and stops if less is free."""
        cache = self.cache_config
        with alone("the default size of the KV cache"):
            if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
                cache.kv_cache_memory_bytes = self._default_cache_bytes()
        with progress.reported("compiling the model, which --enforce-eager leaves out"):
            return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> Any:
        with ExitStack() as undo:
            with alone("the shorter warm-up"):
                functions.wrap(*functions.find(_WARM_UP), _warm_up_briefly, undo)
            return super().compile_or_warm_up_model()
