"""OCM: online learning by maximising mutual information between views."""

import math
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.patching import norms_for
from avalanche_realistic.models.teacher import Teacher
from avalanche_realistic.ops import images as ops
from avalanche_realistic.ops.devices import constant, indices
from avalanche_realistic.plugins.core.optimizers import (
    Parameters,
    optimizer_state,
    restore_optimizer,
)
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin, ReservoirState
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy

_TEMPERATURE = 0.07


def sixteen_views(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return sixteen rotated views of each image, and a pseudo-class for each view.

    Each half of the image is turned upside down or not, and the whole is then turned by a multiple
    of 90 degrees.
    """
    if images.shape[2] != images.shape[3] or images.shape[3] % 2:
        raise ValueError(
            f"OCM needs square images with an even side, not {tuple(images.shape[2:])}."
        )
    halves = [(half, half.flip(2, 3)) for half in images.chunk(2, dim=3)]
    mixed = torch.cat([torch.cat([left, right], 3) for right in halves[1] for left in halves[0]])
    views = torch.cat([mixed.rot90(turns, (2, 3)) for turns in range(4)])
    return views, (16 * labels + torch.arange(16, device=labels.device)[:, None]).flatten()


def augment(images: Tensor) -> Tensor:
    """Return the authors' random flip, grey scale and crop."""
    images = ops.random_flip(images)
    if images.shape[1] == 3:
        grey = (images * constant([0.299, 0.587, 0.114], images)[:, None, None]).sum(1, True)
        images = ops.choose(0.25, grey.expand_as(images), images)
    size = images.shape[2], images.shape[3]
    boxes = ops.draw_boxes(len(images), size, (0.3, 1.0), images.device)
    return ops.resized_crops(images, boxes, size, "bilinear")


def memory_loss(similarity: Tensor, classes: Tensor) -> Tensor:
    """Return the contrastive loss on stored images, in which a view also matches itself."""
    same = classes[:, None] == classes
    return (similarity.logsumexp(1) - (similarity * same).sum(1) / same.sum(1)).mean()


def stream_loss(similarity: Tensor, classes: Tensor) -> Tensor:
    """Return the contrastive loss on new images, in which no view is compared with itself.

    The second half of the rows holds the augmented copies of the first half.
    """
    same = classes[:, None] == classes
    itself = torch.eye(len(classes), dtype=torch.bool, device=classes.device)
    losses = similarity.masked_fill(itself, -torch.inf).logsumexp(1, True) - similarity
    twins = losses.roll(len(classes) // 2, 1).diagonal()
    return (twins + 2 * (losses * (same & ~itself)).sum(1) / same.sum(1)).mean()


class _ProjectingClassifier(Classifier[LinearHead]):
    projector: nn.Linear

    def __init__(self, backbone: nn.Module, width: int, projection_size: int) -> None:
        super().__init__(backbone, LinearHead(width, train_old=True), frozen=False)
        self.declare("parameter", projector=nn.Linear(width, projection_size))


class _KeptOptimizerState(Stateful):
    """Holds the optimizer's state between tasks, as one vector."""

    numbers: Tensor
    layout: list[tuple[str, str, list[int], list[int]]]  # a parameter, a key, and both's shapes

    def __init__(self) -> None:
        super().__init__()
        self.declare("parameter", numbers=torch.zeros(0))
        self.declare("bookkeeping", layout=[])

    def keep(self, optimizer: torch.optim.Optimizer, parameters: Parameters) -> None:
        state = optimizer_state(optimizer, parameters).items()
        held = [(n, key, v) for n, own in state for key, v in own.items() if isinstance(v, Tensor)]
        self.layout = [(n, key, [*parameters[n].shape], [*v.shape]) for n, key, v in held]
        self.numbers = torch.cat(
            [self.numbers[:0], *(v.flatten().to(self.numbers) for *_, v in held)]
        )

    def restore(self, optimizer: torch.optim.Optimizer, parameters: Parameters) -> None:
        state: dict[str, dict[str, Tensor]] = {}
        parts = self.numbers.split([math.prod(shape) for *_, shape in self.layout])
        for (name, key, _, shape), part in zip(self.layout, parts, strict=True):
            state.setdefault(name, {})[key] = part.view(shape).clone()
        restore_optimizer(optimizer, parameters, state)
        self.layout, self.numbers = [], self.numbers.new_zeros(0)


class _OCMState(ReservoirState):
    teacher: Teacher
    old_projector: nn.Linear
    optimizer: _KeptOptimizerState


class OCMPlugin(ReservoirPlugin):
    """OCM: online continual learning through mutual information (Guo et al., ICML 2022).

    Features that only separate the current classes are of little use later, so OCM learns richer
    ones by contrastive (InfoNCE) losses. Each image is rotated in sixteen ways, each of which
    counts as a class of its own::

        loss = InfoNCE(new) + InfoNCE(stored) + InfoNCE(stored, teacher) + CE + distillation

    After the first task, only stored images train the head. The teacher is the previous network,
    which normalises with its batch's statistics, as the authors' does.

    It stores the network, the teacher, a uniform sample of the images, and the optimizer's state,
    which the authors never reset.

    Paper: https://proceedings.mlr.press/v162/guo22g.html

    :param projection_size: The width of the contrastive space. The features must be wider.

    >>> plugin = OCMPlugin(memory_size=1000)
    """

    streams = Streams()
    state_class = _OCMState
    state: _OCMState
    model: _ProjectingClassifier

    def __init__(
        self,
        *,
        memory_size: int = 5000,
        replay_size: int = 64,
        projection_size: int = 128,
        **shared: Any,
    ) -> None:
        super().__init__(memory_size=memory_size, replay_size=replay_size, **shared)
        require_at_least(1, projection_size=projection_size)
        self.projection_size = projection_size

    def planned_bytes(self, plan: Plan) -> int:
        projector = 4 * (plan.width + 1) * self.projection_size
        counters = 4 * (len(list(plan.backbone.parameters())) + 3)
        adam = 2 * (plan.trained + plan.head + projector) + counters
        return super().planned_bytes(plan) + plan.copy + plan.head + 2 * projector + adam

    def build(self, backbone: nn.Module) -> _ProjectingClassifier:
        if (width := feature_width(backbone)) <= self.projection_size:
            raise ValueError(
                f"OCM needs features wider than projection_size={self.projection_size}, but this "
                f"backbone gives {width}. Lower projection_size."
            )
        model = _ProjectingClassifier(backbone, width, self.projection_size)
        teacher = Teacher(backbone, model.head, self.execution)
        self.state.declare("model", teacher=teacher, old_projector=deepcopy(model.projector))
        self.state.declare("parameter", optimizer=_KeptOptimizerState())
        return model

    def begin(self, strategy: Strategy) -> None:
        self.state.optimizer.restore(strategy.optimizer, self.training.parameters())

    resume = begin

    def _prepared(self, images: Tensor) -> Tensor:
        return self.model.prepare.standard(images, augment=False)

    def _similarity(self, features: Tensor) -> Tensor:
        z = F.normalize(self.model.projector(features))
        start = int(torch.randint(features.shape[1] - self.projection_size, ()))
        window = F.normalize(features)[:, start : start + self.projection_size]
        return z @ (z + window).T / _TEMPERATURE

    def _logits(self, images: Tensor) -> Tensor:
        with norms_for(self.model, images):
            return self.model.head(self.model.encode(self._prepared(augment(images))))

    def loss(self, strategy: Strategy) -> Tensor:
        batches = [(self.step_images(strategy), strategy.mb_y)]
        if self.old_classes:
            count = min(self.replay_size, 7 * len(self.model.head.classes))
            batches.append(self.state.exemplars.draw(count))
        batches = [(self.model.prepare.apply_custom(images), labels) for images, labels in batches]
        views = [sixteen_views(*batch) for batch in batches]
        inputs = [self._prepared(torch.cat([images, augment(images)])) for images, _ in views]
        features = self.model.encode(torch.cat(inputs)).split(list(map(len, inputs)))

        # The head learns from the stream only while nothing is replayed.
        images, labels = batches[-1]
        loss = stream_loss(self._similarity(features[0]), views[0][1].repeat(2))
        loss = loss + F.cross_entropy(self._logits(images), labels)
        if not self.old_classes:
            return loss

        classes, teacher = views[1][1], self.state.teacher.train()
        with torch.no_grad():
            past = F.normalize(
                self.state.old_projector(teacher.features(inputs[1][: len(classes)]))
            )
            old_logits = teacher.train(len(images) > 1)(self._prepared(augment(images)))
        now = F.normalize(self.model.projector(features[1][: len(classes)]))
        old = indices(self.old_classes, old_logits)
        return (
            loss
            + memory_loss(self._similarity(features[1]), classes.repeat(2))
            + memory_loss(now @ past.T / _TEMPERATURE, classes)
            + F.mse_loss(self._logits(images)[:, old], old_logits[:, old])
        )

    def finish(self, strategy: Strategy) -> None:
        self.state.teacher.copy(self.model)
        self.state.old_projector.load_state_dict(self.model.projector.state_dict())
        self.state.optimizer.keep(strategy.optimizer, self.training.parameters())
