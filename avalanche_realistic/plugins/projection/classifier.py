"""A trained backbone with a guard on each chosen layer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.execution import execution_of, recomputes
from avalanche_realistic.models.heads import LinearHead, by_class_id, only_classes
from avalanche_realistic.models.norms import TaskStatistics, overriding
from avalanche_realistic.plugins.projection.projector import Guard, apply_weight

Route = Callable[[Tensor], Tensor]


class ProjectedClassifier(Classifier):
    """``model(images, task=t)`` predicts within the t-th task trained, counted from 0.

    :ivar batch_statistics: Normalise test images with their batch's statistics.
    :ivar pass_per_task: Without a task, score each task's classes under that task's own weights.
    :ivar own_statistics: In those passes, use the task's statistics too, not all tasks' pooled.
    """

    task_classes: list[list[int]]
    shared_head: bool

    def __init__(
        self, backbone: nn.Module, layers: dict[str, nn.Module], make_guard: Callable[[Any], Guard]
    ) -> None:
        if recomputes(backbone) or execution_of(backbone).compile:
            raise ValueError("Gradient projection works without checkpointing and compiling only.")
        width = feature_width(backbone)
        super().__init__(backbone, LinearHead(width, bias=False), frozen=False)
        self._layers = list(layers.values())
        self.names = list(layers)
        self.guards: Any = nn.ModuleList(map(make_guard, [*self._layers, self._head_layer()]))
        self.statistics = TaskStatistics(backbone)
        self.note(task_classes=[], shared_head=False)
        self.batch_statistics = self.pass_per_task = self.own_statistics = False

    def _head_layer(self) -> Any:
        return SimpleNamespace(weight=self.head.table.live, bias=None)

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each guard and its layer. The head is among them if tasks share it."""
        layers = [*self._layers, self._head_layer()] if self.shared_head else self._layers
        return list(zip(self.guards, layers, strict=False))

    def routes(self, task: int | None) -> list[Route]:
        """Each layer's function under a task's weights or, for ``None``, its own."""
        return [
            partial(
                apply_weight, layer, layer.weight if task is None else guard.weight(layer, task)
            )
            for guard, layer in self.pairs()
        ]

    def run(
        self, prepared: Tensor, routes: Sequence[Route], statistics: Any, memo: Memo | None = None
    ) -> Tensor:
        """The logits when the layers compute ``routes``, within a context of statistics."""
        with statistics, ExitStack() as stack:
            for layer, route in zip(self._layers, routes, strict=False):
                stack.enter_context(overriding(vars(layer), forward=route))
            features = self.by_rows(
                lambda r: self.encode(prepared[r]), prepared, memo or Memo(), pieces=False
            )
        if self.shared_head:
            return by_class_id(routes[-1](features), self.head.classes)
        return self.head(features)

    def learning_statistics(self, images: Tensor, momentum: float) -> Any:
        """The batch's statistics, unless a single image leaves it without any."""
        return self.statistics.of_batch(momentum) if len(images) > 1 else self.statistics.stored(-1)

    def forward(self, images: Tensor, task: int | None = None) -> Tensor:
        if task is None:
            return super().forward(images)
        if not 0 <= task < len(self.task_classes):
            raise ValueError(f"task is from 0 to {len(self.task_classes) - 1}, not {task}.")
        return only_classes(self.logits(images, Memo(task=task)), self.task_classes[task])

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        prepared = self.prepare(images)
        if self.training:
            routes = [partial(guard.train_step, layer) for guard, layer in self.pairs()]
            return self.run(prepared, routes, self.learning_statistics(images, 0.1), memo)

        def under(task: int | None) -> Tensor:
            routes = memo.once(f"routes {task}", lambda: self.routes(task))
            if self.batch_statistics and len(images) > 1:
                return self.run(prepared, routes, self.statistics.of_batch(0.0), memo)
            statistics = self.statistics.stored(task if self.own_statistics else memo.task)
            return self.run(prepared, routes, statistics, memo)

        if memo.task is not None or not self.task_classes:
            return under(memo.task)
        if not self.pass_per_task:
            return under(-1)
        scores = (only_classes(under(t), classes) for t, classes in enumerate(self.task_classes))
        return torch.stack(list(scores)).amax(0)

    @torch.no_grad()
    def layer_inputs(
        self, images: Tensor, task: int | None, measure: bool = False
    ) -> list[list[Tensor]]:
        """What each guarded layer receives in each of its calls, in evaluation mode.

        :param measure: Also take the images' batch-norm statistics for the newest task's.
        """

        def record(seen: list[Tensor], route: Route, inputs: Tensor) -> Tensor:
            seen.append(inputs.to(self.head.table.live.dtype, copy=True))
            return route(inputs)

        inputs: list[list[Tensor]] = [[] for _ in self.pairs()]
        routes = [partial(record, *pair) for pair in zip(inputs, self.routes(task), strict=True)]
        norms = self.statistics.measuring() if measure else self.learning_statistics(images, 0.0)
        with self.evaluating():
            self.run(self.prepare(images), routes, norms)
        return inputs

    def dense_backward(self, images: Tensor, labels: Tensor, task: int | None) -> None:
        """Set unprojected gradients of the newest task's loss."""
        self.zero_grad()
        statistics = self.learning_statistics(images, 0.0)
        logits = self.run(self.prepare(images), self.routes(task), statistics)
        F.cross_entropy(only_classes(logits, self.task_classes[-1]), labels).backward()
