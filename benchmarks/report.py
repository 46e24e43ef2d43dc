"""Results as a Markdown table and as a plot."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import Result

HEADER = "| Work | Truetally | Against | Baseline | Ratio | Target |\n|---|--:|---|--:|--:|---|"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(result: Result) -> str:
    baseline = ratio = target = ""
    if result.baseline is not None and result.ratio is not None:
        baseline = f"{_number(result.baseline)} {result.unit}"
        ratio = f"{_number(result.ratio)}x" + (" the cost" if result.kind == "cost" else "")
    if result.target is not None:
        bound = "at most " if result.kind == "cost" else ""
        target = f"{bound}{result.target:,g}x: {'met' if result.is_met else '**missed**'}"
    cells = (
        result.work,
        f"{_number(result.ours)} {result.unit}",
        result.against,
        baseline,
        ratio,
        target,
    )
    return f"| {' | '.join(cells)} |"


def plot(results: Iterable[Result], path: Path) -> None:
    """The gains that have a target, on a logarithmic scale."""
    from matplotlib.figure import Figure

    shown = [it for it in results if it.kind == "gain" and it.target and it.unit != "%"][::-1]
    figure = Figure(figsize=(10, 1 + 0.46 * len(shown)), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    colours = ["#2a7f62" if it.is_met else "#c98a2b" for it in shown]
    ratios = [it.ratio or 0 for it in shown]
    axes.barh(places, ratios, color=colours, log=True, height=0.6)
    axes.scatter(
        [it.target for it in shown], places, marker="|", s=330, color="black", label="target"
    )
    for place, ratio, result in zip(places, ratios, shown, strict=True):
        axes.text(1.15 * max(ratio, result.target or 0), place, f"{_number(ratio)}x", va="center")
    labels = [f"{it.work}\nagainst {it.against}" for it in shown]
    axes.set_yticks(places, labels, fontsize=8, parse_math=False)
    axes.set_xlim(0.3, 5 * max(ratios))
    axes.set_xlabel("Times better than the baseline (amber: target missed)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
