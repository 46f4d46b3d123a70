"""A request's `flagops_` keys are obeyed or refused, and never ignored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from flagops.checks import quoted
from flagops.errors import ArgumentError
from flagops.patch import functions

PREFIX = "flagops_"
FRONT_END = "vllm.v1.engine.input_processor:InputProcessor"


def keys(extra_args: Mapping[Any, Any] | None) -> dict[str, Any]:
    items = (extra_args or {}).items()
    return {k[len(PREFIX) :]: v for k, v in items if str(k).lower().startswith(PREFIX)}


@contextmanager
def as_bad_request() -> Iterator[None]:
    """Any other error is a fault of the server's to vLLM."""
    try:
        yield
    except ArgumentError as error:
        from vllm.exceptions import VLLMValidationError

        raise VLLMValidationError(str(error)) from None


def _refuse_eviction(params: Any) -> None:
    asked = {key.strip().lower(): value for key, value in keys(params.extra_args).items()}
    if asked and str(asked.get("policy", "")).strip().lower() != "none":
        raise ArgumentError(
            f"{PREFIX}{quoted(next(iter(asked)))[1:-1]}: expected an engine that evicts, got one "
            "that was started without; give it `eviction: {}` to let requests ask"
        )


def _checked(original: Callable[..., Any], self: Any, *arguments: Any, **keywords: Any) -> Any:
    """The front end of an engine that evicts checks the keys by itself."""
    request = original(self, *arguments, **keywords)
    if request.sampling_params and not hasattr(self, "flagops_eviction"):
        with as_bad_request():
            _refuse_eviction(request.sampling_params)
    return request


def hook(undo: ExitStack) -> None:
    functions.wrap(*functions.find(f"{FRONT_END}.process_inputs"), _checked, undo)
