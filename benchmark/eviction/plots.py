"""The report's pictures, from the results file."""

import math

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from settings import (
    BUDGETS,
    DEPTHS,
    FULL,
    KVPRESS,
    KVPRESS_LIKE_OURS,
    LABELS,
    PICTURED_BUDGET,
    PICTURED_DEPTH,
    POLICIES,
    PROMPT_ONLY,
    PROMPT_TOKENS,
)

MIB = 2**20
BLUE, PALE, RED = "#0072b2", "#eef0f2", "#d55e00"
STYLES = {
    "adaptive-rkv": {"color": BLUE, "marker": "o", "linewidth": 2.6, "zorder": 3},
    "rkv": {"color": "#56b4e9", "marker": "s"},
    "rkv-paper": {"color": "#5d3a9b", "marker": "P"},
    "h2o": {"color": "#009e73", "marker": "D"},
    "snapkv": {"color": "#e69f00", "marker": "^"},
    "snapkv+diversekv": {"color": "#8c510a", "marker": "v"},
    "snapkv+kvcrush": {"color": "#cc79a7", "marker": "X"},
    "recent": {"color": "#888888", "marker": "<"},
    "random": {"color": "#444444", "marker": "x", "linestyle": "-."},
    PROMPT_ONLY: {"color": "#e69f00", "marker": "^", "linestyle": ":", "fillstyle": "none"},
    KVPRESS: {"color": RED, "marker": "*", "linestyle": ":", "markersize": 9},
    KVPRESS_LIKE_OURS: {"color": RED, "marker": "o", "linestyle": ":", "fillstyle": "none"},
    FULL: {"color": "black", "linestyle": "--"},
}


def _figure(store, title, size):
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{store.setup['model'].split('/')[-1]}: {title}")
    return figure


def _against_budget(axes, store, measure, field, convert=float):
    for policy, style in STYLES.items():
        rows = [row for row in store.rows(measure, policy=policy) if field in row]
        points = sorted((row["budget"], convert(row[field])) for row in rows)
        if rows and rows[0]["budget"] is None:
            points = [(budget, points[0][1]) for budget in BUDGETS]
        if points:
            axes.plot(*zip(*points, strict=True), label=LABELS[policy], **style)
    axes.set_xscale("log")
    axes.set_xlim(BUDGETS[0] / 1.1, BUDGETS[-1] * 1.1)
    axes.set_xticks(BUDGETS, [f"{budget:,}" for budget in BUDGETS])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Budget, tokens")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def budget(store):
    figure = _figure(store, f"after a prompt of {PROMPT_TOKENS:,} tokens", (11, 5.2))
    quality, memory, speed = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    _against_budget(quality, store, "perplexity", "loss", math.exp)
    _against_budget(memory, store, "perplexity", "most_bytes", lambda size: size / MIB)
    _against_budget(speed, store, "speed", "tokens_per_second")
    quality.set_title("Perplexity (lower is better)")
    memory.set(title="Cache between steps, at most, MiB", ylim=(0, None))
    speed.set(title="Decode, tokens per second", ylim=(0, None))
    figure.legend(handles=quality.lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def passkey(store):
    figure = _figure(store, f"a passkey in {PROMPT_TOKENS:,} tokens", (9, 4.4))
    policies = [policy for policy in LABELS if store.rows("passkey", policy=policy)]
    panels = figure.subplots(1, len(BUDGETS), sharey=True)
    for axes, size in zip(panels, BUDGETS, strict=True):
        found = np.full((len(policies), len(DEPTHS)), np.nan)
        for row in store.rows("passkey"):
            if row["budget"] in (size, None):
                found[policies.index(row["policy"]), DEPTHS.index(row["depth"])] = row["found"]
        colors = ListedColormap(["#f6d3bd", BLUE])
        axes.pcolormesh(found, cmap=colors, vmin=0, vmax=1, edgecolors="white", linewidth=2)
        axes.set_xticks(np.arange(len(DEPTHS)) + 0.5, DEPTHS)
        axes.set_yticks(np.arange(len(policies)) + 0.5, [LABELS[policy] for policy in policies])
        axes.set(title=f"Budget {size:,}", xlabel="Depth of the key", ylim=(len(policies), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    marks = [Patch(color=colors(1), label="Found"), Patch(color=colors(0), label="Missed")]
    if len(store.rows("passkey", policy=FULL)) < len(DEPTHS):
        marks.append(Patch(facecolor="white", edgecolor="grey", label="Not run"))
    figure.legend(handles=marks, loc="outside lower center", ncols=3, frameon=False)
    return figure


def kept(store):
    title = f"the tokens that each layer kept of a passkey prompt, budget {PICTURED_BUDGET}"
    figure = _figure(store, title, (12, 7))
    panels = figure.subplots(math.ceil(len(POLICIES) / 3), 3, sharex=True, sharey=True)
    for axes, policy in zip(panels.flat, POLICIES, strict=False):
        for row in store.rows("kept", policy=policy):
            held = np.zeros((len(row["runs"]), row["tokens"]))
            for layer, runs in enumerate(row["runs"]):
                for start, end in runs:
                    held[layer, start:end] = 1
            axes.imshow(held, cmap=ListedColormap([PALE, BLUE]), aspect="auto")
            axes.axvspan(*row["key_span"], color=RED, alpha=0.55, linewidth=0)
            where = {"policy": policy, "budget": PICTURED_BUDGET, "depth": PICTURED_DEPTH}
            verdicts = ["found" if x["found"] else "missed" for x in store.rows("passkey", **where)]
            axes.set_title(": ".join([LABELS[policy], *verdicts]), fontsize=10)
        axes.set(xlabel="Position", ylabel="Layer")
        axes.label_outer()
    marks = [Patch(color=BLUE, label="Kept"), Patch(color=RED, alpha=0.55, label="The key")]
    figure.legend(handles=marks, loc="outside lower center", ncols=2, frameon=False)
    return figure


def write(store, folder):
    for name, draw in {"passkey": passkey, "budget": budget, "kept": kept}.items():
        draw(store).savefig(folder / f"eviction-{name}.png", dpi=110)
