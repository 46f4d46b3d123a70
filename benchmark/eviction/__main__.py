"""What eviction costs and saves on a real model, for docs/eviction-report.md. It runs on a CPU.

python benchmark/eviction passkey perplexity speed   # measures what the results file lacks
python benchmark/eviction report                     # draws the pictures and fills in the tables
"""

import argparse
import sys
from pathlib import Path

import inputs
import peer
import single
import sweep
import targets
import torch
import transformers
from settings import KVPRESS
from store import Store

from flagops.errors import FileFormatError

ROOT = Path(__file__).resolve().parents[2]
MEASURES = {
    "passkey": sweep.passkey,
    "late-question": sweep.late_question,
    "perplexity": sweep.perplexity,
    "speed": targets.speed,
    "long-passkey": sweep.long_passkey,
    "decode": targets.decode,
    "generation": targets.generation,
    "single": single.run,
}
UNTIMED = ("passkey", "late-question", "perplexity", "long-passkey")


def measure(store, name, options):
    store.begin(inputs.setup(), any_device=name in UNTIMED)
    if options.again:
        store.forget(name)
        if name == "passkey":
            store.forget("kept")
    MEASURES[name](store)
    if options.kvpress and name in peer.MEASURES and not store.rows(name, policy=KVPRESS):
        store.add(name, *peer.MEASURES[name](options.kvpress))


def report(store, docs):
    import plots  # only these need matplotlib
    import tables

    if not store.results:
        raise FileFormatError(f"{store.path} has no results yet")
    tables.write(store, docs / "eviction-report.md")
    plots.write(store, docs / "images")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        "benchmark/eviction",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="+", choices=[*MEASURES, "report", "all"])
    parser.add_argument("--results", type=Path, default=ROOT / "benchmark/results/eviction.json")
    parser.add_argument("--kvpress", metavar="PYTHON", help="an interpreter that has kvpress")
    parser.add_argument("--again", action="store_true", help="discard these jobs' results first")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        store = Store(options.results)
        for job in [*MEASURES, "report"] if "all" in options.jobs else options.jobs:
            if job == "report":
                report(store, ROOT / "docs")
            else:
                measure(store, job, options)
    except (FileFormatError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
