"""The figures that reports show, and a user's choice among them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from avalanche_realistic.messages import require_one_of


class Measure(NamedTuple):
    """One column of a report.

    :param path: Its dotted entry in ``result.json``.
    :param unit: What that entry is divided by.
    :param sign: 1 if more is better, and -1 if less is.
    """

    title: str
    path: str
    unit: float = 0.01
    digits: int = 1
    sign: int = 1

    @property
    def is_percent(self) -> bool:
        """Whether it is shown in percent, and with its deviation."""
        return self.unit == 0.01

    def text(self, value: float) -> str:
        """Round a value for a table. A small cost is not rounded to zero."""
        scaled = value / self.unit
        is_tiny = 0 < scaled < 0.01 and not self.is_percent
        return f"{scaled:.2g}" if is_tiny else f"{scaled:z.{self.digits}f}"


MEASURES = {
    "last": Measure("Last %", "last_accuracy"),
    "average": Measure("Average %", "average_accuracy"),
    "anytime": Measure("Anytime %", "anytime_accuracy"),
    **{
        name: Measure(f"{name.title()} %", f"{name}_accuracy")
        for name in ("head", "middle", "tail")
    },
    "forgetting": Measure("Forgetting %", "forgetting", sign=-1),
    "discrimination": Measure("Discrimination %", "across_task_discrimination"),
    "memory": Measure("MB", "memory.total_bytes", 1e6, 2, -1),
    "training_flops": Measure("Training TFLOP", "compute.training_flops", 1e12, 2, -1),
    "inference_flops": Measure("GFLOP per image", "compute.inference_flops", 1e9, 2, -1),
    "passes": Measure("Passes", "train_passes", 1, 0, -1),
}


@dataclass
class Layout:
    """What a report shows.

    :param columns: The measures that the LaTeX table has for each data set.
    :param baseline: The method or label from which paired differences are taken.
    """

    columns: list[str] = field(default_factory=lambda: ["last", "average"])
    baseline: str | None = None

    def __post_init__(self) -> None:
        for name in self.columns or [""]:
            require_one_of("column", name, MEASURES)
