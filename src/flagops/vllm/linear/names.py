"""What `--quantization` names. Every vLLM process imports this, so it imports little."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from flagops.errors import UnsupportedError
from flagops.runtime import runner
from flagops.vllm import installed


class Int8Config(QuantizationConfig):
    bits = 8

    def __init__(self) -> None:
        super().__init__()
        if not installed.runs_on_cpu():
            raise UnsupportedError(f"{self.get_name()}: expected an engine on a CPU, got another")
        if reason := runner.unavailable(torch.device("cpu")):
            raise UnsupportedError(f"{self.get_name()}: {reason}")

    @classmethod
    def get_name(cls) -> str:
        return f"flagops_int{cls.bits}"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Int8Config:
        raise UnsupportedError(
            f"{cls.get_name()}: expected a checkpoint that is not quantised, got one with a "
            "quantization_config"
        )

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from flagops.vllm.linear import at_load

        return at_load.method_for(layer, prefix, self.bits)


class Int4Config(Int8Config):
    bits = 4


def register() -> None:
    for config in Int8Config, Int4Config:
        register_quantization_config(config.get_name())(config)
