"""An engine's `eviction` mapping, a request's changes to it, and the timetable that follows."""

from __future__ import annotations

import base64
import inspect
import math
import pickle
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from flagops.checks import expected, quoted, suggestion
from flagops.errors import ArgumentError
from flagops.eviction import Eviction, Policy
from flagops.eviction.budgets import LEAST_FOR_A_REPLY, parse_budget
from flagops.eviction.policies.base import ALGORITHMS, PRESETS, Traits, overrides
from flagops.eviction.settings import in_whole_groups, kept_prompt, leaving, policy_of
from flagops.vllm.eviction.timetable import RING, Timetable

Settings = dict[str, Any]
_OWN = ("policy", "algorithm")  # the keys that may hold a user's policy
_SIZES = {"budget", "ratio"}
_KINDS = {"policy": "str", "stride": "int", "prefill_step": "int"}
_KINDS |= {field.name: str(field.type).partition(" ")[0] for field in fields(Eviction)}
_SWITCHES = {"true": True, "false": False, "1": True, "0": False}  # HTTP has no booleans here
_LARGEST = 2**31 - 1
_PREFILL_STEP = 512  # for `during_prefill`, as flagops.hf's chunks
_pickled: dict[str, Policy] = {}  # so that an engine in this process uses the caller's instance


def _value(key: str, value: Any) -> Any:
    """As its field's type, however YAML, JSON or a form has spelt it."""
    kind, text = _KINDS[key], value.strip().lower() if isinstance(value, str) else None
    if kind == "str":
        if text is None:
            raise expected(key, "a name", quoted(value))
        return text.replace("_", "-") if key == "policy" else text
    if kind == "bool":
        if (word := text or (isinstance(value, int) and str(int(value)))) not in _SWITCHES:
            raise expected(key, "true or false", quoted(value))
        return _SWITCHES[word]
    most = 2**63 - 1 if key == "seed" else _LARGEST
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool):
            if kind == "float":
                return float(value)
            if 0 <= int(value) <= most and (text or int(value) == value):
                return int(value)
    wanted = "a number" if kind == "float" else f"a whole number from 0 to {most:,}"
    raise expected(key, wanted, quoted(value))


def _share(text: str) -> float:
    try:
        return parse_budget(text)["ratio"]
    except ValueError:
        raise expected("budget", "a share above 0% and up to 100%", quoted(text)) from None


def _own_policy(key: str, value: Any) -> Policy:
    try:
        found = pkgutil.resolve_name(value.strip()) if isinstance(value, str) else value
        policy = found() if inspect.isclass(found) and issubclass(found, Policy) else found
    except Exception as error:  # a user's module may raise anything
        raise expected(key, "a policy that can be loaded", f"{quoted(value)} ({error!r})") from None
    if not isinstance(policy, Policy):
        raise expected(key, "a name, or a Policy", quoted(value))
    return policy


def _traits() -> dict[str, Traits]:
    """Of each name that `policy` takes. A shift is the policy "recent"."""
    presets = PRESETS | {"shift": PRESETS["recent"], "none": PRESETS["recent"]}
    return {name: ALGORITHMS[x["algorithm"]].traits for name, x in presets.items()}


def _read(given: Mapping[Any, Any], may_name_code: bool) -> Settings:
    settings: Settings = {}
    for written, value in given.items():
        if (key := str(written).strip().lower()) not in _KINDS:
            raise ArgumentError(f"{quoted(written)[1:-1]}: unknown key; {suggestion(key, _KINDS)}")
        if key == "budget" and isinstance(value, str) and value.strip().endswith("%"):
            key, value = "ratio", _share(value)
        if key in settings:
            raise ArgumentError(f"{key}: appears twice")
        if key in ("refined_algorithm", "window_size") and str(value).lower() == "none":
            settings[key] = None
        elif may_name_code and key in _OWN and value and (type(value) is not str or ":" in value):
            settings[key] = _own_policy(key, value)
        elif value is not None:
            settings[key] = _value(key, value)
    policy = settings.get("policy", "none")
    if "ratio" in settings and "budget" in settings:
        raise expected("ratio", "none beside a budget", settings["ratio"])
    if not 0 < settings.get("ratio", 1) <= 1:
        raise expected("ratio", "the share to keep, above 0 and up to 1", settings["ratio"])
    if not settings.get("during_decode", True):
        raise expected("during_decode", "true, since a budget in vLLM holds to the end", "false")
    if isinstance(policy, str):
        if policy not in (known := _traits()):
            hint = suggestion(policy, (name for name in known if not known[name].per_head))
            raise expected("policy", "a policy's name", f"{quoted(policy)}; {hint}")
        if known[policy].per_head:
            raise expected("policy", "one whose heads keep the same tokens", repr(policy))
    return settings


def check(given: Any) -> Settings:
    """An engine's settings, checked as far as they can be without one, in a form for JSON."""
    given = {"policy": "adaptive-rkv"} if given is True else given
    if not isinstance(given, Mapping):
        raise expected("eviction", "a mapping such as {'budget': 672}", quoted(given))
    try:
        settings = _read(given, may_name_code=True)
        # Without a budget, the other keys wait for a request's. Any block size may come.
        tried = {"budget": 2**30} if settings.get("policy", "none") == "none" else {}
        timetable(tried | settings | ({"policy": "adaptive-rkv"} if tried else {}), 1, 1, 2**30)
    except ArgumentError as error:
        raise ArgumentError(f"eviction: {error}") from None
    return {key: _portable(value) for key, value in settings.items()}


def _portable(value: Any) -> Any:
    if not isinstance(value, Policy):
        return value
    import cloudpickle  # vLLM's own way to send code to its workers

    text = base64.b64encode(cloudpickle.dumps(value)).decode()
    if len(text) > 100_000:  # it travels in an environment variable
        raise expected(
            "eviction: policy", "one that pickles to under 75 kB", f"{len(text):,} bytes"
        )
    _pickled[text] = value
    return {"pickle": text}


def restored(checked: Settings) -> Settings:
    def load(text: str) -> Policy:
        return _pickled.get(text) or pickle.loads(base64.b64decode(text))

    return {k: load(v["pickle"]) if isinstance(v, dict) else v for k, v in checked.items()}


def overridden(engine: Settings, changes: Settings) -> Settings:
    """A request's settings. It may name presets, and never code."""
    own = _read(changes, may_name_code=False)
    if own.get("policy", engine.get("policy")) != engine.get("policy"):
        stale = {"algorithm", "refined_algorithm", "refined_tokens"}
        if _traits()[own["policy"]].window in (None, 0, 1):  # it has none, or just one query
            stale.add("window_size")
        engine = {key: value for key, value in engine.items() if key not in stale}
    if own.keys() & _SIZES:
        engine = {key: value for key, value in engine.items() if key not in _SIZES}
    return engine | own


def evicts(settings: Settings) -> bool:
    return settings.get("policy") != "none" and bool(settings.keys() & {*_SIZES, *_OWN})


def rerotates(settings: Settings) -> bool:
    return settings.get("rerotate", settings.get("policy") == "shift")


def timetable(settings: Settings, prompt: int, block: int, trained: int) -> Timetable | None:
    """None if nothing is to be evicted. An error's message begins with the key at fault."""
    if not evicts(settings):
        return None
    try:
        return _timetable(dict(settings), prompt, block, trained)
    except ArgumentError as error:
        raise ArgumentError(re.sub(r"^Eviction(\.preset)?: ", "", str(error))) from None


def _timetable(given: Settings, prompt: int, block: int, trained: int) -> Timetable | None:
    name = given.pop("policy", "adaptive-rkv")
    if isinstance(name, Policy):
        name, given = "rkv", {"algorithm": name} | given
    given = PRESETS.get(name, {}) | given
    per_token = given.get("granularity") == "per_token"
    group = 1 if per_token else given.get("group_size", Eviction.group_size) or 1
    unit = math.lcm(block, group)
    start = given.setdefault("start_tokens", -(-Eviction.start_tokens // unit) * unit)
    if start % block:
        raise expected("start_tokens", f"whole blocks of {block} tokens", start)
    ratio = given.pop("ratio", None)
    if name == "shift":
        if ratio:
            raise expected("budget", "a count of tokens for a shift", f"the share {ratio:.0%}")
        # As in llama.cpp: when the context is full, half of what may go does.
        name, given = "recent", {"rerotate": True, "prefill_step": 1} | given
        if "budget" not in given:
            kept = kept_prompt(prompt, group, start) if given.get("keep_prompt") else 0
            given["budget"] = (trained - max(given["prefill_step"], 1) - kept) // group * group
            if kept and given["budget"] < start + unit:
                return None  # the prompt leaves nothing that could go
        budget = given["budget"]
        given.setdefault("stride", max((budget - start) // 2 // unit, 1) * unit)
    budget, stride = given.pop("budget", 672), unit
    if ratio:
        budget = int(round(ratio * prompt, 6)) // group * group
    if name == "triattention":  # it reads every key, so it should not have to do so often
        stride *= max(min(given.get("buffer", Eviction.buffer), budget // 4) // unit, 1)
    elif given.get("refined_algorithm") == "diversekv":
        # It compares pairs of keys, so a larger budget needs a longer stride to cost as little.
        fixed = given.get("recent_tokens", Eviction.recent_tokens) + given.get("refined_tokens", 0)
        stride *= max((budget - start - fixed) // 8 // unit, 1)
    stride = given.pop("stride", stride)
    step = given.pop("prefill_step", _PREFILL_STEP if given.get("during_prefill") else 0)
    if not stride or stride % unit:
        raise expected("stride", f"a positive multiple of {unit}: whole blocks and groups", stride)
    if ratio:  # a short prompt's share may be less than the regions need
        asked = given.get("recent_tokens", group) + given.get("refined_tokens", 0)
        budget = max(budget, start + stride + asked)
    room = budget - start - (stride - group)
    if name == "recent" or room < Eviction.recent_tokens * (2 if ratio else 1):
        groups = 1 if name == "recent" else max(room // 2 // group, 1)
        given.setdefault("recent_tokens", groups * group)
    if "intermediate_tokens" in given:
        raise ArgumentError("intermediate_tokens: it follows from budget; set that")
    _check_policy(given.get("algorithm"))
    eviction = in_whole_groups(Eviction.preset(name, budget, **given))
    if eviction.intermediate_tokens < stride - group:
        least = budget + stride - group - eviction.intermediate_tokens
        raise expected("budget", f"at least {least} with a stride of {stride}", budget)
    leaving(eviction, budget - stride + 1)  # the fewest that an eviction leaves must be valid too
    if eviction.rerotate and policy_of(eviction).calibrates:
        raise expected("rerotate", "false with triattention", "true")
    table = Timetable(eviction, prompt, block, stride, step, LEAST_FOR_A_REPLY if ratio else 0)
    _check_queries(table)
    return table


def _check_policy(algorithm: Any) -> None:
    policy = ALGORITHMS.get(algorithm) if isinstance(algorithm, str) else algorithm
    if policy is None:
        return
    name = algorithm if isinstance(algorithm, str) else type(policy).__name__
    if policy.traits.per_head:
        wanted = "one whose heads keep the same tokens"
        raise expected("algorithm", wanted, f"{name}, which is per head")
    for method in ("observe", "layer_budgets"):
        if overrides(policy, method):
            raise expected("policy", f"one without a method {method}", name)


def _check_queries(table: Timetable) -> None:
    if (table.window or 0) > RING:
        raise expected("window_size", f"at most {RING}", table.window)
    traits = policy_of(table.eviction).traits
    if table.window is None and (not table.totals or traits.prompt_radius):
        wanted = f"traits with a window of at most {RING}, or with totals and no prompt_radius"
        raise expected("policy", wanted, traits)
