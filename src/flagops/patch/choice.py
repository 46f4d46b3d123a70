"""On which devices each target of a selected op is patched."""

from __future__ import annotations

import json
from dataclasses import dataclass

from flagops._files import PathLike, read_yaml
from flagops.patch.config import Names, Selection, device_types
from flagops.registry.records import PatchTarget


@dataclass(frozen=True)
class Choice(Selection):
    named: bool = False  # the ops were listed, so all their targets are on
    compiled: bool = False  # and their layers enter compiled graphs too

    @staticmethod
    def of(selection: Selection, include: Names, config: PathLike | None) -> Choice:
        file = read_yaml(config).entries() if config is not None else {}
        listed = any(
            key.strip().lower() == "include" and file[key].value is not None for key in file
        )
        # `flagops tune` lists ops too, but it has timed no compiled model.
        compiled = include is not None or (listed and not selection.tuned_for)
        return Choice(**vars(selection), named=include is not None or listed, compiled=compiled)

    @staticmethod
    def from_json(text: str) -> Choice:
        fields = json.loads(text)
        own = {name: fields.pop(name) for name in ("named", "compiled")}
        return Choice(**vars(Selection.from_json(json.dumps(fields))), **own)

    def devices_for(self, op_name: str, target: PatchTarget) -> list[str]:
        wanted = self.devices[op_name]
        if self.named:
            return wanted
        return [kind for kind in device_types() if target.default.get(kind, kind in wanted)]
