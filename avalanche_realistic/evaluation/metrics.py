"""The accuracy matrix as an Avalanche metric."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import stream_type
from torch import Tensor

from avalanche_realistic.benchmarks.experiences import classes_of
from avalanche_realistic.evaluation.matrix import AccuracyMatrix, Score
from avalanche_realistic.evaluation.table import Table


def continual_metrics(reference: Sequence[float] | None = None) -> list["ContinualMetrics"]:
    """Accuracy, forgetting, transfer and task discrimination, all from one evaluation pass.

    Evaluate every task seen so far after each experience. ``docs/metrics.md`` has the names.

    :param reference: A jointly trained model's accuracy on each task, to report intransigence.
    """
    return [ContinualMetrics(reference)]


def count_hits(logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """For each of a task's classes: its samples, and their hits overall, within and on the task."""
    if (short := int(classes[-1]) + 1 - logits.shape[1]) > 0:
        logits = F.pad(logits, (0, short), value=-torch.inf)
    classes = classes.to(logits.device, non_blocking=True)
    predicted, within = logits.argmax(1), classes[logits[:, classes].argmax(1)]
    in_task = (predicted[:, None] == classes).any(1)
    hits = torch.stack(
        [torch.ones_like(in_task), predicted == labels, within == labels, in_task], 1
    )
    counts = labels.new_zeros(len(classes), 4)
    return counts.index_add_(0, torch.searchsorted(classes, labels.contiguous()), hits.to(counts))


class ContinualMetrics(PluginMetric[dict[str, AccuracyMatrix]]):
    """Keeps one :class:`AccuracyMatrix` for each stream that is evaluated."""

    def __init__(self, reference: Sequence[float] | None = None) -> None:
        super().__init__()
        self.reference = reference
        self.reset()

    def reset(self) -> None:
        self.trained: list[int] = []
        self.task_classes: dict[int, list[int]] = {}
        self.matrices: dict[str, AccuracyMatrix] = {}
        self.evaluated: set[str] = set()

    def result(self) -> dict[str, AccuracyMatrix]:
        return self.matrices

    def state_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        streams = {
            name: [matrix.scores_unseen, list(matrix.scores.items())]
            for name, matrix in self.matrices.items()
        }
        classes = list(self.task_classes.items())
        return {"trained": self.trained, "classes": classes, "streams": streams}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trained, self.task_classes = list(state["trained"]), dict(state["classes"])
        self.matrices = {
            name: AccuracyMatrix(self.trained, {(r, t): Score(*s) for (r, t), s in scores}, unseen)
            for name, (unseen, scores) in state["streams"].items()
        }

    def before_training_exp(self, strategy: Any) -> None:
        # The pieces of an online stream share the row of the task that they were cut from.
        experience = getattr(strategy.experience, "origin_experience", None) or strategy.experience
        task = experience.logging().current_experience
        if self.reference is not None and task >= len(self.reference):
            raise ValueError(f"The reference has no accuracy for the task {task}.")
        if self.trained[-1:] != [task]:
            self.trained.append(task)
            self.task_classes[task] = classes_of(experience)
        for matrix in self.matrices.values():  # scores of this row predate the coming training
            matrix.scores = {k: s for k, s in matrix.scores.items() if k[0] != matrix.now}

    def before_eval(self, strategy: Any) -> None:
        self.evaluated = set()

    def before_eval_exp(self, strategy: Any) -> None:
        trained = self.task_classes.get(strategy.experience.current_experience, [])
        self._classes = torch.tensor(sorted({*trained, *classes_of(strategy.experience)}))
        self._counts = torch.zeros(len(self._classes), 4, dtype=torch.long, device=strategy.device)

    def after_eval_iteration(self, strategy: Any) -> None:
        self._counts += count_hits(strategy.mb_output, strategy.mb_y, self._classes)

    def after_eval_exp(self, strategy: Any) -> None:
        counts = self._counts.cpu().double()
        counts = counts[counts[:, 0] > 0]
        if not self.trained or not len(counts):
            return
        samples, right, within, _ = counts.sum(0).tolist()
        discrimination = float((counts[:, 3] / counts[:, 0]).mean())
        stream = stream_type(strategy.experience)
        matrix = self.matrices.setdefault(stream, AccuracyMatrix(self.trained))
        matrix.scores_unseen = getattr(strategy.model, "scores_unseen", False)
        matrix.scores[matrix.now, strategy.experience.current_experience] = Score(
            right / samples, within / samples, discrimination, int(samples)
        )
        self.evaluated.add(stream)

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        values: dict[str, Any] = {}
        for stream in sorted(self.evaluated):
            matrix, where = self.matrices[stream], f"eval_phase/{stream}_stream"
            for name, mean in matrix.summary(self.reference).items():
                values[f"{name}/{where}"] = mean
            for name, tasks in matrix.per_task(self.reference).items():
                values |= {f"{name}/{where}/Exp{task:03}": v for task, v in tasks.items()}
            rows = matrix.rows()
            values[f"accuracy_matrix/{where}"] = Table(
                ["after", *(f"task {task + 1}" for task in range(len(rows[0])))],
                [[index + 1, *row] for index, row in enumerate(rows)],
            )
        step = len(self.trained)
        return [MetricValue(self, name, v, step) for name, v in values.items() if v is not None]
