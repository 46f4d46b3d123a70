"""Enables flagops, calls each op by its vLLM name, checks it, times it, and writes a report.

It needs no GPU, vLLM or model. Name ops or families as arguments to run only those.
"""

import argparse
import sys
from pathlib import Path

import torch

import flagops
from flagops import registry
from flagops.bench import peers
from flagops.bench.ops.measure import measure
from flagops.bench.reports import html, text
from flagops.bench.results import Report, describe_machine
from flagops.cli.options import add_device
from flagops.runtime import runner


def public_name(op):
    """The patched vLLM op that takes this op's arguments, or else our own."""
    patched = flagops.status()[op.name].patched
    for target in op.targets:
        if target.kind == "dispatcher" and target.name in patched and not target.adapter:
            namespace, name = target.name.split("::")
            # An installed vLLM may have another of the target's signatures.
            own = torch._C.parse_schema(op.name + op.schema.text).arguments
            live = getattr(getattr(torch.ops, namespace), name).default._schema.arguments
            if [a.type for a in live[: len(own)]] == [a.type for a in own]:
                return namespace, name
    return "flagops", op.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops or families (default: all)")
    parser.add_argument("--html", type=Path, default=Path("build/demo.html"), metavar="FILE")
    add_device(parser)
    options = parser.parse_args()
    try:
        ops = registry.select(options.ops or registry.OPS)
    except ValueError as error:
        parser.error(str(error))
    if reason := runner.unavailable(options.device):
        parser.error(reason)

    flagops.enable(include=[op.name for op in ops])
    names = {op.name: public_name(op) for op in ops}
    width = max(len(".".join(name)) for name in names.values())
    report = Report(describe_machine(options.device))
    print(f"Each op on {report.machine['device']}, checked and timed against plain PyTorch:\n")
    for op in ops:
        namespace, name = names[op.name]
        label, shape = next(iter(op.cases.benchmark.items()))
        others = (peer for peer in peers.names(op) if peer != peers.EAGER)
        results = measure(
            *(op, label, shape, op.dtypes[0], options.device),
            seconds=0.1,
            left_out=dict.fromkeys(others, "left out of the demo; see flagops bench"),
            ours=getattr(getattr(torch.ops, namespace), name),
        )
        report.results += results
        outcome = "matches, " * (not results[0].skipped) + text.verdict(results[0])
        print(f"torch.ops.{f'{namespace}.{name}':{width}}  {label}: {outcome}", flush=True)
    flagops.disable()

    report.complete = True
    options.html.parent.mkdir(parents=True, exist_ok=True)
    options.html.write_text(html.page(report), encoding="utf-8")
    print(f"\n{text.headline(report)}\nReport: {options.html.resolve().as_uri()}")
    return int(any(result.wrong for result in report.results))


if __name__ == "__main__":
    sys.exit(main())
