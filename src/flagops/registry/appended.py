"""An op may gain optional arguments. Code that extends it and predates them keeps working."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flagops.errors import UnsupportedError
from flagops.runtime.schema import Schema


@functools.cache
def fitted(function: Callable[..., Any], schema: Schema) -> Callable[..., Any]:
    """`function`, declining the calls that set a trailing argument which it does not take."""
    if not inspect.isfunction(function):
        return function
    plans, own = inspect.isgeneratorfunction(function), inspect.getfullargspec(function)
    count = len(own.args)
    lacked = schema.parameters[count - plans :]  # a launcher takes its target first
    if own.varargs or not lacked or any(parameter.default is not None for parameter in lacked):
        return function

    def call(*arguments: Any) -> Any:
        for parameter, value in zip(lacked, arguments[count:], strict=False):
            if value is not None:
                raise UnsupportedError(
                    f"{parameter.name}: expected None, since {function.__name__} does not take it"
                )
        return function(*arguments[:count])

    def launcher(*arguments: Any) -> Any:
        return (yield from call(*arguments))

    return launcher if plans else call
