"""The part of an engine's start that reads a model's config, and nothing else of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from flagops.errors import ArgumentError


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"vLLM's arguments: {message}")


def engine_config(folder: Path, arguments: Sequence[str]) -> Any:
    """Raises as the engine would. Of a server's `arguments`, it takes the engine's."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.error = _refuse
    options, _ = parser.parse_known_args(list(arguments))
    vars(options).update(model=str(folder), trust_remote_code=False, skip_tokenizer_init=True)
    config = EngineArgs.from_cli_args(options).create_engine_config()
    model = config.model_config
    model.registry.resolve_model_cls(model.architectures, model)  # vLLM may have only its notes
    return config
