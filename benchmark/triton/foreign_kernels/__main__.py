"""How many of Liger-Kernel's and conch's Triton kernels run on this CPU and agree with PyTorch.

pip install --no-deps liger-kernel==0.8.7 conch-triton-kernels==1.3
python benchmark/triton/foreign_kernels    # writes benchmark/results/foreign_kernels.md
python benchmark/triton/foreign_kernels rope conch.nms    # only the cases with these words
"""

import importlib
import importlib.util
from pathlib import Path

import census
import isolate
import report
from cases import CASES

from flagops.bench import scripts

RESULTS = Path(__file__).resolve().parents[2] / "results" / "foreign_kernels.md"


def main() -> None:
    parser = scripts.parser(__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--checked", action="store_true", help="check accesses; write no page")
    options = parser.parse_args()
    for package, distribution in census.PACKAGES.items():
        if not importlib.util.find_spec(package):
            parser.error(f"{distribution} is not installed: see --help")
    for module in ("liger_layers", "liger_losses", "conch_ops"):
        importlib.import_module(module)
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no such case among {', '.join(CASES)}")

    isolate.warm_up()
    outcomes = {}
    for name in names:
        outcomes[name] = outcome = isolate.run(CASES[name], options.checked)
        verdict = outcome.failure or f"agrees, at {outcome.error:.0%} of the tolerance"
        print(f"{name}: {len(outcome.ran)} kernels ran; {verdict}", flush=True)
    if not options.words and not options.checked:
        RESULTS.write_text(report.page(census.take(), outcomes), encoding="utf-8")
        print(f"Wrote {RESULTS}")


if __name__ == "__main__":
    main()
