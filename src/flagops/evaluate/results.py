"""The results file. It is written as results come, and never holds those of two settings."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import flagops
from flagops.checks import quoted
from flagops.errors import ArgumentError
from flagops.evaluate.contenders import PLAIN, WEIGHTS, Budget, Contender
from flagops.evaluate.tasks import Task, is_right
from flagops.files import Field, read_text, writable, write_text

FORMAT, VERSION = "flagops evaluate", 2
MOST_REPLIES = 200_000  # in one run, so that its file stays below the next limit
_MOST_BYTES = 512 << 20
_HEAD_BYTES = 1 << 20
_Key = tuple[str, str, str, Budget | None]
ResultRow = dict[str, Any]
_PLACE = ("task", "sample", "policy", "budget")


def _number(field: Field, least: float, most: float = 2.0**62) -> None:
    if not least <= field.of(int, float) <= most:
        field.fail(f"expected a number from {least:g} to {most:g}, got {quoted(field.value)}")


def _row(entry: Field) -> ResultRow:
    sizes = ("prompt_tokens", "kept_tokens", "prompt_bytes", "most_bytes")
    figures = ("loss", "replies", "kept_percent", "kl", "weight_bytes")
    row = entry.record((*_PLACE, *sizes, *figures))
    for name in _PLACE:
        row.field(name).of(*((int, str, type(None)) if name == "budget" else (str,)))
    is_of_weights = row["policy"].value in (PLAIN.policy, *WEIGHTS)
    _number(row.field("weight_bytes" if is_of_weights else "prompt_tokens"), 1)
    _number(row.field("kl" if is_of_weights else "kept_tokens"), 0)
    if is_of_weights or "replies" not in row:
        _number(row.field("loss"), 0, 700)
    elif not row["replies"].of(list):
        row["replies"].fail("expected at least one reply, got none")
    for item in row.field("replies", []).items():
        reply = item.record(("text", "right", "answer_kept"))
        reply.field("text").of(str)
        reply.field("right").of(bool)
        if reply.field("answer_kept").value is not None:
            _number(reply["answer_kept"], 0, 1)
    for percent in row.field("kept_percent", []).items():
        _number(percent, 0, 100)
    return {name: field.value for name, field in row.items()}


def _difference(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    for name in {**saved, **wanted}:
        if saved.get(name) != wanted.get(name):
            return f"{name} was {quoted(saved.get(name))}, and is now {quoted(wanted.get(name))}"
    return None


def _asked_for(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a command decides of a policy's settings, besides its name and budget."""
    during_decode = settings.get("during_decode") is not False
    return {"code": settings.get("code"), "during_decode": during_decode}


class Results:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), writable(path)
        self.setup: dict[str, Any] = {}
        self._tasks: dict[str, dict[str, Any]] = {}
        self._contenders: dict[tuple[str, Budget | None], dict[str, Any]] = {}
        self._rows: dict[_Key, ResultRow] = {}
        self._next_save = -math.inf
        if self._path.exists() and self._path.stat().st_size > _HEAD_BYTES:
            with self._path.open("rb") as stream:  # another program's JSON may be large too
                if FORMAT.encode() not in stream.read(_HEAD_BYTES).replace(b"\0", b""):
                    self._load("")
        if self._path.exists() and (text := read_text(path, _MOST_BYTES)).strip():
            self._load(text)

    @property
    def release(self) -> str:
        """Of the flagops that measured the results. Only that one adds to them."""
        return self.setup.get("flagops", "") if self._rows else flagops.__version__

    @property
    def is_closed(self) -> bool:
        return self.release != flagops.__version__

    def _load(self, text: str) -> None:
        try:
            top = Field(json.loads(text), self.name)
        except (ValueError, RecursionError) as error:
            top = Field(None, self.name)
            if f'"{FORMAT}"' in text:
                top.fail(f"not valid JSON: {error}")
        if not isinstance(top.value, dict) or top.value.get("format") != FORMAT:
            top.fail(f"expected the results of `{FORMAT}`, got something else; name another --json")
        Field(top.value.get("version"), f"{self.name}: version").version(VERSION)
        file = top.record(("format", "version", "setup", "summary", "tasks", "policies", "rows"))
        self.setup = file.field("setup").of(dict)
        self._tasks = {name: x.of(dict) for name, x in file.field("tasks").entries().items()}
        for entry in file.field("policies").items():
            record = entry.record(("policy", "budget", "settings"))
            key = record.field("policy").of(str), record.field("budget").of(int, str, type(None))
            self._contenders[key] = record.field("settings").of(dict)
        for entry in file.field("rows").items():
            row = _row(entry)
            task, sample, policy, budget = (row[name] for name in _PLACE)
            if task not in self._tasks or (policy, budget) not in self._contenders:
                entry.fail("expected a task and a policy that the file describes")
            self._rows[task, sample, policy, budget] = row

    def discard(self, names: Collection[str]) -> None:
        """The results of these tasks and policies, or of all if there are no names."""
        gone = set(names) or {*self._tasks, *(policy for policy, _ in self._contenders)}
        self._tasks = {name: x for name, x in self._tasks.items() if name not in gone}
        self._contenders = {key: x for key, x in self._contenders.items() if key[0] not in gone}
        self._rows = {key: x for key, x in self._rows.items() if gone.isdisjoint(key[::2])}

    def _refuse(self, what: str, difference: str | None, again: str) -> None:
        if difference:
            raise ArgumentError(
                f"{self.name} has results for {what}: {difference}. Name another file with "
                f"--json, or discard them with {again}"
            )

    def expect(self, tasks: Sequence[Task], contenders: Sequence[Contender]) -> None:
        """Refuses a task or a policy that has results under other settings."""
        measured = {key[0] for key in self._rows} | {key[2:] for key in self._rows}
        for task in tasks:
            wanted = {"about": task.about, "samples": len(task.samples)}
            wanted |= {"reply_tokens": task.reply_tokens, "digest": task.digest()}
            if task.name in measured:
                difference = _difference(self._tasks[task.name], wanted)
                self._refuse(f"another {task.name}", difference, f"--again {task.name}")
            self._tasks[task.name] = wanted
        for x in contenders:
            if (key := (x.policy, x.budget)) in measured:
                saved, wanted = self._contenders[key], x.settings()
                if self.is_closed:  # its release may have had other fields and defaults
                    saved, wanted = _asked_for(saved), _asked_for(wanted)
                difference = _difference(saved, wanted)
                self._refuse(f"another {x.policy}", difference, f"--again {x.policy}")
            self._contenders[key] = x.settings()

    def expect_setup(self, setup: dict[str, Any]) -> None:
        if self.is_closed:  # nothing is added, so today's versions do not count
            versions = {"flagops", "torch", "transformers"}
            if setup["transformers"] != self.setup.get("transformers"):
                versions.add("weights")  # whose digest holds that version
            setup = self.setup | {name: x for name, x in setup.items() if name not in versions}
        if self._rows:
            self._refuse("another setup", _difference(self.setup, setup), "--again")
        self.setup = setup

    def judge_again(self, tasks: Sequence[Task], contenders: Sequence[Contender]) -> int:
        """Another release's replies, by today's rules. Returns how many verdicts change."""
        changed = 0
        for task, contender in itertools.product(tasks, contenders):
            for sample in task.samples:
                replies = (self.row(task.name, sample.name, contender) or {}).get("replies", ())
                for reply, question in zip(replies, sample.questions, strict=False):
                    right = is_right(reply["text"], question.answers)
                    changed += right != reply["right"]
                    reply["right"] = right
        return changed

    def refuse_to_add(self, what: str) -> NoReturn:
        raise ArgumentError(
            f"{self.name} has results for another setup: flagops was {quoted(self.release)}, and "
            f"is now {quoted(flagops.__version__)}. They can be reported, but {what}. Name only "
            "what the file has, or another file with --json, or discard them with --again"
        )

    def row(self, task: str, sample: str, contender: Contender) -> ResultRow | None:
        return self._rows.get((task, sample, contender.policy, contender.budget))

    def add(self, task: str, sample: str, contender: Contender, figures: ResultRow) -> None:
        key = task, sample, contender.policy, contender.budget
        self._rows[key] = dict(zip(_PLACE, key, strict=True)) | figures
        if (start := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = start + 50 * (time.monotonic() - start)  # 2% of the time at most

    def save(self, summary: Sequence[ResultRow] = ()) -> None:
        """A row a line, so that a diff can be read."""
        policies = [
            {"policy": policy, "budget": budget, "settings": settings}
            for (policy, budget), settings in self._contenders.items()
        ]
        head = {"format": FORMAT, "version": VERSION, "setup": self.setup, "tasks": self._tasks}
        parts = [json.dumps(head)[1:-1]]
        lists = {"summary": summary, "policies": policies, "rows": list(self._rows.values())}
        for name, rows in lists.items():
            parts.append(f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]")
        write_text(self._path, "{" + ",\n".join(parts) + "}\n")
