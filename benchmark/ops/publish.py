"""Makes the README's plot and the full table from the results of `flagops bench --json`."""

from pathlib import Path

from flagops.bench import results
from flagops.bench.reports import html, plots, text

ROOT = Path(__file__).parents[2]


def main() -> None:
    report = results.load(ROOT / "benchmark/results/ops.json")
    (ROOT / "benchmark/results/ops.md").write_text(text.markdown(report), encoding="utf-8")
    compared = [result for result in report.results if result.rival]
    plots.overview(html.by_op(compared)).savefig(ROOT / "docs/images/speedups.png", dpi=110)
    print(text.headline(report))


if __name__ == "__main__":
    main()
