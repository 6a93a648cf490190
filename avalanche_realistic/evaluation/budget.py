"""Logs a strategy's memory, and holds it to a limit."""

import math

from avalanche_realistic.benchmarks.tasks import TaskTracker
from avalanche_realistic.evaluation.memory import MB, MemoryReport, measure_memory, watch
from avalanche_realistic.evaluation.metrics import ContinualMetrics
from avalanche_realistic.evaluation.observer import Observer, retract
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.strategy import Strategy


class MemoryBudgetExceeded(RuntimeError):
    """This is raised when a learner holds more than its budget. ``report`` lists what it holds."""

    def __init__(self, report: MemoryReport, limit_mb: float) -> None:
        super().__init__(report, limit_mb)
        self.report, self.limit_mb = report, limit_mb

    def __str__(self) -> str:
        return (
            f"The learner holds {self.report.total_mb:.6g} MB, over its budget of "
            f"{self.limit_mb:g} MB. Shrink it or raise the limit:{self.report.table()}"
        )


class MemoryBudgetPlugin(Observer):
    """Measures any strategy after each task, and logs its memory in MB of 10⁶ bytes.

    Beside :func:`continual_metrics` it also logs accuracy per MB. Its place among the plugins
    does not matter. On a stream without task boundaries it measures after each experience.

    :param limit_mb: Raise :class:`MemoryBudgetExceeded` above this.
    :ivar history: The :class:`MemoryReport` of each measurement.
    """

    def __init__(self, limit_mb: float | None = None) -> None:
        super().__init__()
        require_at_least(0, limit_mb=limit_mb)
        self.limit_mb = limit_mb
        self.history: list[MemoryReport] = []
        self._tasks = TaskTracker()
        self._logged: set[str] = set()

    def before_training(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        watch(strategy)
        super().before_training(strategy)

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._task = self._tasks.start(strategy.experience)
        retract(strategy, self._logged)

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if self._task.has_boundaries and not self._task.ends:
            return
        report = measure_memory(strategy)
        self.history.append(report)
        sizes = report.by_kind | {
            "total": report.total_bytes,
            "backbone": report.backbone_bytes,
            "extra": report.extra_bytes,
        }
        values = {f"memory_mb/{name}": size / MB for name, size in sizes.items()}
        step = strategy.clock.train_exp_counter + 1
        self.publish(strategy, {**values, "memory_table": report.table()}, step)
        if self.limit_mb is not None and report.total_mb > self.limit_mb:
            raise MemoryBudgetExceeded(report, self.limit_mb)

    def after_eval(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if not self.history or not (megabytes := self.history[-1].total_mb):
            return
        for metric in strategy.evaluator.metrics:
            for stream in metric.evaluated if isinstance(metric, ContinualMetrics) else ():
                matrix = metric.matrices[stream]
                name = f"accuracy_per_mb/eval_phase/{stream}_stream"
                if (accuracy := matrix.mean_accuracy(matrix.now)) is not None:
                    self.publish(strategy, {name: accuracy / megabytes}, matrix.now + 1)
                    self._logged.add(name)
                elif name in self._logged:
                    self.publish(strategy, {name: math.nan}, matrix.now + 1)
