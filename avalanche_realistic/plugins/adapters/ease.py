"""EASE: a feature space for each task, with old classes' means estimated in the new spaces."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width, require_vit
from avalanche_realistic.models.classifier import Output, PassContext
from avalanche_realistic.models.heads import CosineHead, Head, by_class_id, cosines
from avalanche_realistic.models.tuning import ADAPTER_TRANSFORMS, TEMPORARY_SCALE, adapter_bytes
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.plugins.adapters.sets import AdapterSets
from avalanche_realistic.plugins.core.measuring import MeasuringPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.state.declarations import GrowingModules
from avalanche_realistic.strategy import Strategy


def complete_prototypes(means: Tensor, task_sizes: list[int]) -> Tensor:
    """Estimate each class's mean in the spaces of the tasks after its own.

    For a class c of task i and a space j > i, the donors k are the classes of task j and later,
    which were measured in both. Then P[c, j] = Σ_k softmax_k(cos(P[c, i], P[k, i])) P[k, j].

    :param means: Classes x spaces x width, with the classes in the order of their tasks.
    """
    means = means.clone()
    starts = [sum(task_sizes[:task]) for task in range(len(task_sizes) + 1)]
    for j, first_donor in enumerate(starts[:-1]):
        for i in range(j):
            own, donors = means[starts[i] : starts[i + 1]], means[first_donor:]
            own[:, j] = cosines(own[:, i], donors[:, i]).softmax(1) @ donors[:, j]
    return means


class SubspaceHead(Head):
    """Scores a class of task i by cos(f_i, P[c, i]) + α / t · Σ_{j ≠ i} cos(f_j, P[c, j]).

    It reads features of the shape batch x spaces x width. There are t + 1 spaces.
    """

    sums: Tensor  # classes x spaces x width
    counts: Tensor
    task_sizes: list[int]
    weights: Tensor | None

    def __init__(self, width: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.declare("feature", sums=torch.zeros(0, 0, width), counts=torch.zeros(0))
        self.declare("bookkeeping", task_sizes=[])
        self.declare("cache", weights=None)

    def add_space(self, classes: list[int]) -> None:
        """Make room for a new task's classes and its space."""
        self.task_sizes = [*self.task_sizes, added := self.add_classes(classes)]
        self.sums = F.pad(self.sums, (0, 0, 0, 1, 0, added))
        self.counts = F.pad(self.counts, (0, added))
        self.clear_caches()

    def start_task(self, classes: object) -> None:
        """Nothing is added here, because this is also called when a task is trained again."""

    def forget_newest_task(self) -> None:
        """Drop the samples of the newest task's classes."""
        self.sums[-self.task_sizes[-1] :] = self.counts[-self.task_sizes[-1] :] = 0
        self.clear_caches()

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """Add samples to their classes' means."""
        rows = self.rows_of(labels)
        self.sums.index_add_(0, rows, features.to(self.sums))
        self.counts.index_add_(0, rows, self.counts.new_ones(len(rows)))
        self.clear_caches()

    def forward(self, features: Tensor) -> Tensor:
        if self.weights is None:
            sizes, means = self.task_sizes, self.sums / self.counts.clamp(min=1)[:, None, None]
            other = self.alpha / max(len(sizes) - 1, 1)
            tasks = [task for task, size in enumerate(sizes) for _ in range(size)]
            shares = [
                1 if space == task else other for task in tasks for space in range(len(sizes))
            ]
            prototypes = F.normalize(complete_prototypes(means, sizes), dim=2)
            self.weights = prototypes * constant(shares, means).view(*means.shape[:2], 1)
        scores = F.normalize(features, dim=2).flatten(1) @ self.weights.flatten(1).T
        return by_class_id(scores, self.classes)


class EASEClassifier(AdapterSets[SubspaceHead]):
    """Trains each new set with a temporary cosine head, and predicts from all sets' features.

    :param scale: The factor of the temporary head's cosines, or ``None`` to learn it from 1.
    """

    temporary: GrowingModules[CosineHead]
    carries_over = False

    def __init__(self, backbone: nn.Module, rank: int, alpha: float, scale: float | None) -> None:
        super().__init__(backbone, SubspaceHead(width := feature_width(backbone), alpha), rank)
        self.declare("parameter", temporary=GrowingModules(partial(CosineHead, width, scale=scale)))

    def start_task(self, classes: list[int]) -> None:
        super().start_task(classes)
        self.head.add_space(classes)
        self.temporary.clear()
        self.temporary.grow().start_task(classes)

    def classify(self, features: Tensor) -> Tensor:
        return self.temporary[0](features) if self.temporary else by_class_id(features[:, :0], [])

    def in_all_spaces(self, images: Tensor, context: PassContext) -> Tensor:
        """Return the features under every task's adapters, as batch x tasks x width."""
        return torch.stack([self.features_under(one, images, context) for one in self.sets], 1)

    def predict(self, images: Tensor, context: PassContext) -> Output:
        if self.temporary and not self.head.counts[-self.head.task_sizes[-1] :].any():
            features = self.features_under(self.sets[-1], images, context)
            return Output(self.classify(features), features, images)  # the task has no means yet
        features = self.in_all_spaces(images, context)
        return Output(self.head(features), features.flatten(1), images)


class EASEPlugin(MeasuringPlugin[EASEClassifier]):
    """EASE: expandable subspace ensemble (Zhou et al., CVPR 2024).

    Each task trains a fresh set of adapters, which gives it a feature space of its own. Old classes
    have no images left to measure in a new space, so their means there are mixed from those of
    similar, newer classes. With t + 1 spaces, a class c of task i gets the score::

        cos(f_i, P[c, i]) + α / t · Σ_{j ≠ i} cos(f_j, P[c, j])

    Here f_j is the image's feature in space j, and P[c, j] is the class's mean there. A prediction
    takes one pass through the backbone for each task.

    It stores each task's adapters, and each class's mean in each space.

    Paper: https://arxiv.org/abs/2403.12030

    :param adapter_rank: The width of the adapters' bottleneck.
    :param alpha: The weight α of the other tasks' spaces.

    >>> plugin = EASEPlugin(adapter_rank=16)
    """

    paper_transforms = ADAPTER_TRANSFORMS
    streams = Streams(returning_classes=False)
    size_option = "adapter_rank"
    suits_replay = False

    def __init__(self, *, adapter_rank: int = 64, alpha: float = 0.1, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1, adapter_rank=adapter_rank)
        require_at_least(0, alpha=alpha)
        self.adapter_rank, self.alpha = adapter_rank, alpha

    def check_backbone(self, backbone: nn.Module) -> None:
        require_vit(backbone, "EASE")

    def sizes(self, plan: Plan) -> range:
        return range(1, plan.width + 1)

    def planned_bytes(self, plan: Plan) -> int:
        space = adapter_bytes(plan.encoder, self.adapter_rank) + 4 * plan.classes * plan.width
        return plan.tasks * space + 4 * plan.classes

    def build(self, backbone: nn.Module) -> EASEClassifier:
        self.cache = FeatureCache()  # no other run has these weights, so the disk is no use
        scale = None if self.initialization == "paper" else TEMPORARY_SCALE
        return EASEClassifier(backbone, self.adapter_rank, self.alpha, scale)

    def resume(self, strategy: Strategy) -> None:
        self.model.train_newest_set()
        if not self.model.temporary:  # the task was finished, and more steps outdate its means
            self.model.temporary.grow().start_task(self.classes)
            self.model.head.forget_newest_task()

    def measure(self, images: Tensor, labels: Tensor, context: PassContext) -> None:
        self.model.head.learn(self.model.in_all_spaces(images, context), labels)

    def finish(self, strategy: Strategy) -> None:
        self.model.temporary.clear()
        super().finish(strategy)
