"""GPM: gradients are projected away from the inputs that old tasks produced."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.norms import batch_norms
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.projection.classifier import ProjectedClassifier
from avalanche_realistic.plugins.projection.projector import Guard, choose_layers, input_columns
from avalanche_realistic.state.exemplars import Exemplars
from avalanche_realistic.state.subspace import check_threshold, rising_threshold

T = TypeVar("T")


def of_layer(values: Sequence[T], index: int) -> T:
    return values[min(index, len(values) - 1)]


class GPMPlugin(MethodPlugin):
    """Gradient Projection Memory (Saha et al., ICLR 2021, arXiv:2103.09762).

    After each task, every chosen layer adds its strongest input directions to a basis, and later
    updates stay orthogonal to it under any optimizer. All other shared parameters, such as biases
    and norms, learn in the first task only. Stores the bases, and each task's batch-norm
    statistics, which evaluation uses where the authors use the test batch's.

    :param threshold: The share of input energy to protect: one, or one for each layer with the
        last repeated.
    :param horizon: The expected number of tasks, over which the threshold rises towards 1 as in
        the paper. By default it stays constant.
    :param samples: The training images that the inputs are taken from.
    :param max_columns: About the most patches or tokens that a layer takes from them.
    :param layers: Name patterns of the layers to guard, such as ``["blocks.*.mlp.*"]``. By
        default, every Linear and Conv2d.
    :param shared_head: Whether tasks share their classes, so that the head is guarded too. By
        default, the benchmark tells.
    :param train_norms: Let batch-norm scales and shifts learn in every task, which disturbs old
        tasks. TRGP's authors do so.
    :param batch_statistics: Normalise test images with their batch's statistics, as the published
        numbers do. This leaks the task, and results are marked.
    :param max_directions: The most that a task adds to a basis, whatever the threshold asks.
    :param online: Read each sample once. The ``samples`` then come from a buffer that is charged.

    >>> plugin = GPMPlugin(threshold=[0.95, 0.99], samples=300)
    """

    several_processes = True
    in_progress = ("_fresh", "_anchors")

    def __init__(
        self,
        *,
        threshold: float | list[float] = 0.97,
        horizon: int | None = None,
        samples: int = 125,
        max_columns: int | list[int] = 20_000,
        layers: list[str] | None = None,
        shared_head: bool | None = None,
        train_norms: bool = False,
        batch_statistics: bool = False,
        max_directions: int | None = None,
        online: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.thresholds = list(threshold) if isinstance(threshold, Sequence) else [threshold]
        self.max_columns = [max_columns] if isinstance(max_columns, int) else list(max_columns)
        for share in self.thresholds or [0]:
            check_threshold(share, horizon)
        require_at_least(1, samples=samples, max_columns=min(self.max_columns, default=0))
        self.horizon, self.samples, self.layers = horizon, samples, layers
        self.shared_head, self.train_norms = shared_head, train_norms
        self.batch_statistics, self.online = batch_statistics, online
        require_at_least(1, max_directions=max_directions)
        self.max_directions = max_directions
        self._paused: list[Tensor] = []
        self._anchors: list[list[Tensor]] = []

    @property
    def leaks(self) -> list[str]:
        return ["batch_statistics"] if self.batch_statistics else []

    def make_guard(self, layer: Any) -> Guard:
        return Guard(layer)

    def adapt(self, strategy: Any, batch: tuple[Tensor, Tensor] | None) -> None:
        """Prepare a task after the first: from the first ``batch`` if online, else as needed."""

    size_option = "max_directions"

    def sizes(self, plan: Plan) -> range:
        return range(1, max(size for _, size, _ in self._shapes(plan)) + 1)

    def planned_bytes(self, plan: Plan) -> int:
        channels = sum(norm.num_features for norm in batch_norms(plan.backbone))
        held = plan.trained + plan.head + 8 * channels * plan.tasks
        buffer = self.online * min(self.samples, max(plan.samples)) * plan.exemplar
        return held + buffer + sum(self.planned_layer(plan, *shape) for shape in self._shapes(plan))

    def _shapes(self, plan: Plan) -> list[tuple[int, int, int]]:
        """The outputs, inputs and kernel area behind each basis, the head's among them."""
        shapes = [(plan.classes, plan.width, 1)] if plan.shares_classes or self.shared_head else []
        layers: Any = choose_layers(plan.backbone, self.layers).values()
        for layer in layers:
            shape, groups = layer.weight.shape, getattr(layer, "groups", 1)
            shapes += [(shape[0] // groups, shape[1:].numel(), shape[2:].numel())] * groups
        return shapes

    def planned_layer(self, plan: Plan, outputs: int, size: int, kernel: int) -> int:
        return 4 * size * min(size, plan.tasks * (self.max_directions or size))

    def build(self, backbone: nn.Module) -> Classifier:
        model = ProjectedClassifier(backbone, choose_layers(backbone, self.layers), self.make_guard)
        model.batch_statistics = self.batch_statistics
        self.state.declare("image", buffer=Exemplars())
        self.state.note(idle=[])
        return model

    @property
    def task(self) -> int:
        return len(self.model.task_classes) - 1

    def begin(self, strategy: Any) -> None:
        model = self.model
        if not model.task_classes:
            future = getattr(strategy.experience.logging(), "future_classes", None) or ()
            recur = not set(self.classes).isdisjoint(future)
            model.shared_head = recur if self.shared_head is None else self.shared_head
        elif not model.shared_head and (again := set(self.classes) & set(model.head.classes)):
            raise ValueError(f"The classes {sorted(again)} return. Pass shared_head=True for that.")
        model.head.train_old = model.shared_head
        super().begin(strategy)
        model.task_classes = [*model.task_classes, self.classes]
        model.statistics.open()
        self.state.buffer.clear()
        self._fresh = True
        if self.task:
            self._pause_unguarded()
            if not self.online:
                self.adapt(strategy, None)

    def _pause_unguarded(self) -> None:
        """A zero gradient would still decay, so these get none at all until the task ends."""
        pairs = enumerate(self.model.pairs())
        learning = {layer.weight for i, (_, layer) in pairs if i not in self.state.idle}
        for norm in batch_norms(self.model.backbone) if self.train_norms else ():
            learning |= set(norm.parameters())
        shared = self.model.backbone.parameters()
        self._paused += [p for p in shared if p.requires_grad and p not in learning]
        for parameter in self._paused:
            parameter.requires_grad_(False)

    def draw_samples(self, strategy: Any) -> tuple[Tensor, Tensor]:
        dataset = strategy.experience.dataset.eval()
        chosen = dataset.subset(torch.randperm(len(dataset))[: self.samples].tolist())
        images, labels = zip(*self.batches(strategy, chosen), strict=True)
        return torch.cat(images), torch.cat(labels)

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._fresh:
            self._fresh = False
            self.model.prepare.observe(strategy.mb_x)
            self._first_step(strategy)
        super().before_forward(strategy)
        if self.online:
            raw = self.model.prepare.raw
            self.state.buffer.offer(strategy.mb_x, strategy.mb_y, raw, self.samples)

    def _first_step(self, strategy: Any) -> None:
        if not self.task:
            inputs = self.model.layer_inputs(strategy.mb_x, None)
            self.state.idle = [index for index, calls in enumerate(inputs) if not calls]
            if self.layers and self.state.idle:
                raise ValueError(
                    f"The layer {self.model.names[self.state.idle[0]]!r} is never called, so its "
                    "inputs cannot be seen. Leave it out of `layers`."
                )
            return
        if self.online:
            self.adapt(strategy, (strategy.mb_x, strategy.mb_y))
            self.sync_optimizer(strategy)
        # Plain SGD, with or without momentum, moves along sums of projected gradients.
        optimizer = strategy.optimizer
        decays = any(group.get("weight_decay") for group in optimizer.param_groups)
        if type(optimizer) is not torch.optim.SGD or decays:
            pairs = self.model.pairs()
            self._anchors = [[w.detach().clone() for w in g.guarded(layer)] for g, layer in pairs]

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().after_backward(strategy)
        for guard, layer in self.model.pairs():
            guard.project_gradient(layer)

    @torch.no_grad()
    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        for anchors, (guard, layer) in zip(self._anchors, self.model.pairs(), strict=False):
            if layer.weight.requires_grad:
                weights = guard.guarded(layer)
                changes = [now - then for now, then in zip(weights, anchors, strict=True)]
                guard.keep_free_part(changes)
                for weight, anchor, change in zip(weights, anchors, changes, strict=True):
                    torch.add(anchor, change, out=weight)

    def collect(self, images: Tensor) -> list[list[Tensor]]:
        """The layers' inputs to protect. The same pass sets the task's batch-norm statistics."""
        return self.model.layer_inputs(images, -1, measure=True)

    @torch.no_grad()
    def finish(self, strategy: Any) -> None:
        images, _ = self.state.buffer.read() if self.online else self.draw_samples(strategy)
        layers = zip(self.model.pairs(), self.collect(images), strict=True)
        for index, ((guard, layer), calls) in enumerate(layers):
            most = of_layer(self.max_columns, index)
            columns = [input_columns(layer, guard.widened(inputs), most) for inputs in calls]
            share = rising_threshold(of_layer(self.thresholds, index), self.task, self.horizon)
            if columns:
                joined = torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]
                guard.remember(joined.chunk(len(guard.spaces)), share, self.max_directions)
        for parameter in self._paused:
            parameter.requires_grad_(True)
        self._paused, self._anchors = [], []
