"""What `bench --model` found, for the terminal, Markdown and a page."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flagops.bench import timing
from flagops.bench.engine.findings import Comparison, Setting
from flagops.bench.reports import text
from flagops.bench.reports.pages import TEMPLATES
from flagops.checks import printable

Table = list[Sequence[str]]  # the first row is the heading
LEGEND = (
    "Figures are medians over the rounds, with their interquartile range. A ratio is a geometric "
    "mean, with its 99% interval; it is noise if that holds 1, or if it is within 5% of 1."
)


def _with_spread(samples: Sequence[float], form: Callable[[float], str]) -> str:
    summary = timing.summary(samples)
    return f"{form(summary.median)} ±{summary.spread / 2:.0%}"


def speeds(found: Comparison) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for label, batch, _ in found.workloads:
        tables[label] = [("Setting", "Over stock", "Tokens/s", "First token", "Each later token")]
        for setting in (x for x in found.settings if label in x.runs):
            whole, first, later = zip(*setting.runs[label], strict=True)
            own = found.over_stock(setting, [label])
            judged = f"{own}, noise" if own.is_noise else str(own)
            ratio = "" if setting is found.best_stock(label) else judged
            rate = _with_spread([batch * found.tokens / x for x in whole], text.number)
            times = (_with_spread(x, text.duration) for x in (first, later))
            tables[label].append((setting.name, ratio, rate, *times))
    return tables


def fidelity(found: Comparison) -> Table:
    heading: Table = [("Setting", "Equal replies", "KL, nats a token")]
    return heading + [
        (x.name, f"{round(x.equal * found.compared)} of {found.compared}", f"{x.divergence:.2g}")
        for x in found.settings[1:]
    ]


def profiled(setting: Setting) -> str:
    return setting.name + ", not replayed so that its ops show" * (setting.mode == "recorded")


def _steps(found: Comparison) -> dict[str, Table]:
    return {
        f"A step of {found.labels[0]} with {profiled(x)}": [("Op", "Time")]
        + [(name, text.duration(seconds)) for name, seconds in x.profile["ops"].items()]
        for x in found.settings
    }


def summary(found: Comparison) -> str:
    manners = "; ".join(f"{setting.name}: {setting.manner}" for setting in found.settings)
    facts = f"{manners}; {found.rounds} rounds of {found.tokens} tokens a reply"
    return f"{found.model}: {facts}; {text.machine(found.report())}"


def _written(found: Comparison, table: Callable[[Table], str], line: Callable[[str], str]) -> str:
    tables = speeds(found) | {"Replies": fidelity(found)} | _steps(found)
    parts = [line(" ".join(found.verdict())), line(summary(found))]
    parts += [f"{line(title)}:\n\n{table(rows)}" for title, rows in tables.items()]
    return "\n\n".join([*parts, LEGEND]) + "\n"


def terminal(found: Comparison) -> str:
    return _written(found, text.aligned, printable)


def page(found: Comparison) -> str:
    return TEMPLATES.get_template("engines.html").render(
        found=found,
        summary=summary(found),
        speeds=speeds(found),
        fidelity=fidelity(found),
        longest=max(max(setting.profile["ops"].values()) for setting in found.settings),
        duration=text.duration,
        profiled=profiled,
        legend=LEGEND,
    )


RENDERERS: dict[str, Callable[[Comparison], str]] = {
    "json": lambda found: found.report().to_json(),
    "markdown": lambda found: _written(found, text.markdown_table, text.escaped),
    "html": page,
}
