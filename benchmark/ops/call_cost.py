"""The cost of a call on tiny input, against an empty Python op with the same schema."""

import functools

import torch

from flagops import ops, registry
from flagops.bench import timing
from flagops.bench.ops.measure import restorer
from flagops.bench.reports import text
from flagops.cases import Inputs

TINY = {"tokens": 1, "context": 2, "hidden": 16, "width": 16, "groups": 1}
TINY_SAMPLING = {"vocab": 16, "prompt": 2, "output": 2, "top_k": 4}


def main() -> None:
    library = torch.library.Library("empty", "DEF")
    rows = [["Op", "Empty op", "torch.ops.flagops", "Ratio", "flagops.ops"]]
    for op in registry.OPS.values():
        library.define(op.name + op.schema.text)
        library.impl(op.name, lambda *arguments: None, "CPU")
        tiny = TINY | (TINY_SAMPLING if op.family == "sampling" else {})
        shape = {key: tiny.get(key, value) for key, value in op.cases.accuracy[0].items()}
        arguments = op.cases.make(Inputs(op.dtypes[0]), **shape)
        spaces = {"empty": torch.ops.empty, "ours": torch.ops.flagops, "direct": ops}
        calls = {x: functools.partial(getattr(spaces[x], op.name), *arguments) for x in spaces}
        empty, ours, direct = timing.medians(calls, 0.2, restorer(op, arguments))
        times = list(map(text.duration, (empty, ours, direct)))
        rows.append([op.name, *times[:2], text.times(ours / empty), times[2]])
    print(text.markdown_table(rows))


if __name__ == "__main__":
    main()
