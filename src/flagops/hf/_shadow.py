"""Wrapping a method of one object, so that no class and no other object changes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Shadow:
    """Once installed, a call of the method is `replacement(shadow, ...)`. It can be pickled."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self._own = owner, name, vars(owner).get(name)

    @property
    def original(self) -> Callable[..., Any]:
        """That of the class is looked up each time, since it may have been patched since."""
        if self._own is not None:
            return self._own
        return getattr(type(self.owner), self.name).__get__(self.owner)

    def install(self, replacement: Callable[..., Any]) -> None:
        # generate() reads the signature to decide what to pass. Annotations would not pickle.
        wrapper = functools.partial(replacement, self)
        functools.update_wrapper(wrapper, self.original, assigned=("__name__", "__doc__"))
        setattr(self.owner, self.name, wrapper)

    def remove(self) -> None:
        if self._own is not None:
            setattr(self.owner, self.name, self._own)
        else:
            vars(self.owner).pop(self.name, None)
