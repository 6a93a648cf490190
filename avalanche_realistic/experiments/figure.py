"""One picture of accuracy and memory."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from avalanche_realistic.experiments.settings import Plain, name_of
from avalanche_realistic.files import replacing


def draw(results: Sequence[Plain], path: Path) -> None:
    """Plot each run's accuracy and memory after each task."""
    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(left=0.07, right=0.86, bottom=0.15, top=0.9, wspace=0.3)
    accuracy, memory = figure.subplots(1, 2, sharex=True)
    for result in results:
        tasks = range(1, len(result["accuracy_after_task"]) + 1)
        percent = [value and 100 * value for value in result["accuracy_after_task"]]
        accuracy.plot(
            tasks,
            percent,
            "o-",
            label=name_of(result["settings"]),
            clip_on=False,
        )
        memory.plot(tasks, [sum(k.values()) / 1e6 for k in result["memory_after_task"]], "o-")
    accuracy.set(title="Accuracy on the tasks so far", ylabel="%", ylim=(0, 100))
    memory.set(title="Memory", ylabel="MB")
    low, high = memory.dataLim.intervaly
    if 0 < 20 * low < high:
        memory.set_yscale("log")
        memory.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        memory.set_ylim(0, 1.1 * high or 1)
    for axes in (accuracy, memory):
        axes.set_xlabel("Tasks trained")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    for text in figure.legend(loc="center right", frameon=False).get_texts():
        text.set_parse_math(False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
