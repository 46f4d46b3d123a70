"""The results file. Each result is written as it comes, so an interrupted run can resume."""

import json
from pathlib import Path

from flagops.errors import FileFormatError
from flagops.files import Field, read_text, writable, write_text

VERSION = 1


class Store:
    """`results` maps a measure to its rows. `setup` is what all of them must have in common."""

    def __init__(self, path):
        self.path = writable(path)
        self.setup, self.results, self._elsewhere = None, {}, {}
        if not Path(path).exists():
            return
        try:
            content = Field(json.loads(read_text(path)), str(path))
        except json.JSONDecodeError as error:
            raise FileFormatError(f"{path}: not valid JSON: {error}") from None
        record = content.record(("version", "setup", "results"))
        record.field("version").version(VERSION)
        self.setup, self.results = record.field("setup").of(dict), record.field("results").of(dict)

    def begin(self, setup, any_device=False):
        """With `any_device`, rows from another processor are taken, and name it."""
        self._elsewhere = {}
        if any_device and self.setup and self.setup.get("device") != setup["device"]:
            self._elsewhere = {"device": setup["device"]}
            setup = setup | {"device": self.setup.get("device")}
        for name, value in setup.items():
            if self.setup and self.setup.get(name) != value:
                raise FileFormatError(
                    f"{self.path} has results for {name} {self.setup.get(name)!r}, and this run "
                    f"has {value!r}; name another file with --results"
                )
        self.setup = setup

    def rows(self, measure, **wanted):
        return [row for row in self.results.get(measure, []) if wanted.items() <= row.items()]

    def add(self, measure, *rows):
        self._replace(measure, [*self.rows(measure), *(r | self._elsewhere for r in rows)])
        for row in rows:
            brief = {name: value for name, value in row.items() if not isinstance(value, list)}
            print(measure, json.dumps(brief), flush=True)

    def forget(self, measure):
        self._replace(measure, [])

    def _replace(self, measure, rows):
        self.results = Store(self.path).results | {measure: rows}  # keeps another run's measures
        measures = ",\n".join(
            f"  {json.dumps(name)}: [\n" + ",\n".join(f"   {json.dumps(r)}" for r in held) + "\n  ]"
            for name, held in self.results.items()
            if held
        )  # a row a line, for small diffs
        head = f' "version": {VERSION},\n "setup": {json.dumps(self.setup)}'
        write_text(self.path, f'{{\n{head},\n "results": {{\n{measures}\n }}\n}}\n')
