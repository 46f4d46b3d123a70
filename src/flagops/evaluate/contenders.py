"""Policies and budgets as a user names them."""

from __future__ import annotations

import functools
import inspect
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from flagops.checks import expected, quoted, suggestion
from flagops.errors import ArgumentError
from flagops.evaluate.tasks import digest
from flagops.eviction import Eviction, Policy
from flagops.eviction.budgets import parse_budget
from flagops.eviction.policies.base import PRESETS
from flagops.eviction.settings import policy_of
from flagops.files import expanded
from flagops.registry import finding

FULL = "full"
BASELINES = ("recent", "random")
WEIGHTS = ("int8", "int4")
Budget = int | str  # a count of tokens, or a share of the prompt such as "50%"
_Maker = Callable[..., Eviction]  # takes `budget=` or `ratio=`


@dataclass(frozen=True)
class Contender:
    policy: str = FULL
    budget: Budget | None = None
    eviction: Eviction | None = None
    code: str = ""  # a digest of a user's source files
    files: tuple[str, ...] = ()  # those that its name leads to

    def seeded(self, seed: int) -> Eviction | None:
        """Or `random` would keep the same places in every prompt."""
        if self.eviction and "seed" in policy_of(self.eviction).eviction_fields:
            return replace(self.eviction, seed=(self.eviction.seed + seed) % 2**63)
        return self.eviction

    def settings(self) -> dict[str, Any]:
        """All that its results depend on, as JSON gives it back."""
        if self.eviction is None:
            return {}
        values = {field.name: getattr(self.eviction, field.name) for field in fields(Eviction)}
        if isinstance(policy := self.eviction.algorithm, Policy):
            values["algorithm"] = type(policy).__qualname__
        plain = (str, int, float, type(None))
        values = {name: x if isinstance(x, plain) else repr(x) for name, x in values.items()}
        return values | ({"code": self.code} if self.code else {})


PLAIN = Contender("plain")  # what quantised weights are compared with


def budget(text: str) -> Budget:
    with suppress(ValueError):
        ((kind, size),) = parse_budget(text).items()
        if size < (1 if kind == "ratio" else 10**9):
            return f"{100 * size:g}%" if kind == "ratio" else size
    wanted = "a count of tokens, or a share of the prompt below 100%, such as 512 or 50%"
    raise expected("--budget", wanted, quoted(text))


def _is_policy_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Policy)


def _from_file(path: Path, attribute: str) -> Any:
    finding.search(path.resolve().parent, script=path)  # for the modules beside it
    names = runpy.run_path(str(path), run_name=(module := f"flagops_policy_{path.stem}"))
    if attribute:
        first, *rest = attribute.split(".")
        return functools.reduce(getattr, rest, names[first])
    own = [x for x in names.values() if _is_policy_class(x) and x.__module__ == module]
    if len(own := [x for x in dict.fromkeys(own) if not inspect.isabstract(x)]) != 1:
        found = ", ".join(x.__name__ for x in own) or "none"
        raise LookupError(f"expected one Policy class, or {path.name}:NAME, got {found}")
    return own[0]


def _own(name: str) -> tuple[_Maker, list[str]]:
    """And the file that the name leads to."""
    source, _, attribute = name.rpartition(":") if not name.endswith(".py") else (name, "", "")
    try:
        if source.endswith(".py"):
            found, files = _from_file(expanded(source), attribute), [str(expanded(source))]
        else:
            finding.search(Path.cwd(), [source])  # as `python -m` would find it
            found = finding.resolve(name)
            files = [getattr(sys.modules[source], "__file__", None) or ""]
        found = found() if _is_policy_class(found) else found
    except (Exception, SystemExit) as error:  # a user's module may raise anything
        raise expected("--policy", "one that can be loaded", f"{name} ({error!r})") from None
    if isinstance(found, Policy):
        return functools.partial(Eviction.preset, "rkv", algorithm=found), files
    if not callable(found) or inspect.isclass(found):
        wanted = "a Policy, or a function that takes budget= or ratio= and returns an Eviction"
        raise expected(f"--policy {name}", wanted, quoted(found))
    return found, files


def _code(files: Iterable[str], eviction: Eviction) -> str:
    """Of those files, and the others in which the policy's class and its bases are written."""
    modules = (sys.modules.get(x.__module__) for x in type(policy_of(eviction)).__mro__)
    own = (x for x in modules if x and not x.__name__.startswith(("flagops.", "abc", "builtins")))
    paths = map(Path, dict.fromkeys([*files, *(getattr(x, "__file__", "") or "" for x in own)]))
    return digest(*(path.read_bytes() for path in paths if path.is_file()))


def _made(name: str, maker: _Maker, size: Budget) -> Eviction:
    try:
        eviction = maker(**parse_budget(str(size)))
    except (ArgumentError, TypeError) as error:
        raise ArgumentError(f"--policy {name} with --budget {size}: {error}") from None
    if not isinstance(eviction, Eviction):
        raise expected(f"--policy {name}", "a function that returns an Eviction", quoted(eviction))
    return eviction


def chosen(policies: Sequence[str], budgets: Sequence[str], prompt_only: bool) -> list[Contender]:
    """The full cache, and then at each budget these policies and the baselines."""
    sizes = dict.fromkeys(map(budget, budgets))
    makers: dict[str, tuple[_Maker, list[str]]] = {}
    for name in (*policies, *BASELINES):
        if ":" in name or name.endswith(".py"):
            makers[name] = _own(name)
        elif (preset := name.lower().replace("_", "-")) in PRESETS:
            makers[preset] = functools.partial(Eviction.preset, preset), []
        elif preset != FULL:
            wanted = "a preset, MODULE:NAME or FILE.py:NAME"
            raise expected("--policy", wanted, f"{quoted(name)}; {suggestion(preset, PRESETS)}")
    contenders = [Contender()]
    for size in sizes:
        for name, (maker, files) in makers.items():
            eviction = _made(name, maker, size)
            eviction = replace(eviction, during_decode=False) if prompt_only else eviction
            code = _code(files, eviction) if files else ""
            contenders.append(Contender(name, size, eviction, code, tuple(files)))
    return contenders
