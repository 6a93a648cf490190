"""A study's figures, as PDF for papers and PNG for the page."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from avalanche_realistic.experiments.report.groups import Group, Study
from avalanche_realistic.files import replacing

_STYLE: Any = {
    "text.parse_math": False,  # a label is text, whatever it holds
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_MATRICES = 48


def pareto_front(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, accuracy) points that no cheaper or equal one matches.

    >>> pareto_front([(1, 50), (2, 40), (3, 70), (3, 60)])
    [(1, 50), (3, 70)]
    """
    front: list[tuple[float, float]] = []
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or accuracy > front[-1][1]:
            front.append((cost, accuracy))
    return front


def _label(group: Group) -> str:
    return group.name + " (leak)" * bool(group.results[0]["leaks"])


def _scatter(
    study: Study, x: tuple[str, str, float], y: tuple[str, str], cost: bool
) -> Figure | None:
    """One panel for each setting. Each axis is an entry of result.json and its title."""
    groups = [g for g in study.groups if g.values(x[0]) and g.values(y[0])]
    if not groups:
        return None
    settings = list(dict.fromkeys(group.settings["setting"] for group in groups))
    labels = sorted({_label(group) for group in groups})
    figure = Figure(
        figsize=(2.6 + 3.6 * len(settings), max(3.4, 0.19 * len(labels))), layout="constrained"
    )
    panels = figure.subplots(1, len(settings), sharey=True, sharex=True, squeeze=False)[0]
    handles = {}
    for axes, setting in zip(panels, settings, strict=True):
        points = []
        for group in (g for g in groups if g.settings["setting"] == setting):
            point = (group.mean(x[0]) or 0) / x[2], 100 * (group.mean(y[0]) or 0)
            points += [] if group.results[0]["leaks"] else [point]
            index = labels.index(_label(group))
            style = {
                "marker": "osD^vP"[index // 10 % 6],
                "color": f"C{index % 10}",
                "linestyle": "",
            }
            handles[_label(group)] = axes.errorbar(*point, 100 * (group.spread(y[0]) or 0), **style)
        if cost and points:
            axes.step(
                *zip(*pareto_front(points), strict=True), "--", where="post", color="grey", zorder=0
            )
            smallest = min((cost for cost, _ in points if cost), default=1)
            if all(cost for cost, _ in points):
                axes.set_xscale("log")
            else:  # a method that stores or trains nothing still has a place
                axes.set_xscale("symlog", linthresh=smallest)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.set(title=setting, xlabel=x[1])
        axes.grid(alpha=0.25)
    panels[0].set_ylabel(y[1])
    shown = [f" {label}" for label in labels]  # a legend hides names that start with an underscore
    figure.legend(
        [handles[label] for label in labels], shown, loc="outside right center", frameon=False
    )
    return figure


def _shift(study: Study) -> Figure | None:
    last = {
        (_label(g), g.settings["setting"]): 100 * (g.mean("last_accuracy") or 0)
        for g in study.groups
    }
    pairs = sorted(
        (last[name, "category_randomized"] - before, before, name)
        for (name, setting), before in last.items()
        if setting == "cross_domain" and (name, "category_randomized") in last
    )
    if not pairs:
        return None
    figure = Figure(figsize=(7, 1.2 + 0.28 * len(pairs)), layout="constrained")
    axes, (changes, before, names), rows = (
        figure.subplots(),
        zip(*pairs, strict=True),
        range(len(pairs)),
    )
    after = np.add(before, changes)
    axes.hlines(rows, before, after, color="grey", zorder=0)
    axes.scatter(before, rows, label="cross_domain", facecolor="white", edgecolor="C0")
    axes.scatter(after, rows, label="category_randomized", color="C1", s=18)
    axes.set_yticks(
        rows, [f"{name}  {change:+.1f}" for name, change in zip(names, changes, strict=True)]
    )
    axes.set_xlabel("Last accuracy, %")
    axes.grid(axis="x", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _matrices(study: Study) -> Figure:
    groups = study.groups[:_MOST_MATRICES]
    columns = min(6, len(groups))
    rows = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(1.9 * columns + 0.8, 2 * rows), layout="constrained")
    for index, group in enumerate(groups, 1):
        axes = figure.add_subplot(rows, columns, index)
        mean = 100 * np.array([r["accuracy_matrix"] for r in group.results], dtype=float).mean(0)
        image = axes.imshow(mean, vmin=0, vmax=100)
        title = f"{_label(group)[:32]}\n{group.settings['setting']}"
        axes.set_title(title, fontsize=7)
        axes.set(xticks=[], yticks=[], xlabel="task", ylabel="after task")
    figure.colorbar(image, ax=figure.axes, label="%", shrink=0.6)
    return figure


def _figures(study: Study) -> Iterator[tuple[str, str, Figure | None]]:
    last = "last_accuracy", "Last accuracy, %"
    memory, flops = (
        ("memory.total_bytes", "MB", 1e6),
        ("compute.training_flops", "Training TFLOP", 1e12),
    )
    yield (
        "memory",
        "Accuracy against memory, with the Pareto front",
        _scatter(study, memory, last, True),
    )
    yield (
        "compute",
        "Accuracy against compute, with the Pareto front",
        _scatter(study, flops, last, True),
    )
    yield "shift", "From cross-domain to category-randomized tasks", _shift(study)
    telling = "across_task_discrimination", "Across-task discrimination, %"
    forgetting = _scatter(study, ("forgetting", "Forgetting, %", 0.01), telling, False)
    yield "forgetting", "Forgetting beside across-task discrimination", forgetting
    yield "matrices", "Accuracy matrices, as means over seeds", _matrices(study)


def draw(study: Study, out: Path, stem: str) -> dict[str, Path]:
    """Write the figures, and return each one's caption with its PNG."""
    written = {}
    with matplotlib.rc_context(_STYLE):
        for name, caption, figure in _figures(study):
            for suffix in ("pdf", "png") if figure else ():
                written[caption] = out / f"{stem}-{name}.{suffix}"
                with replacing(written[caption]) as scratch:
                    figure.savefig(scratch, dpi=130)  # type: ignore[union-attr]
    return written
