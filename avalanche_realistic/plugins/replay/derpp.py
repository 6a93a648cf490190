"""DER++: replay of stored images against their labels, and against their earlier logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, PassContext
from avalanche_realistic.models.heads import LinearHead, by_class_id
from avalanche_realistic.models.patching import norms_for
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin, ReservoirState
from avalanche_realistic.strategy import Strategy


def repeat_last(values: Tensor, length: int) -> Tensor:
    """Return the rows, with the last one repeated until there are so many."""
    return torch.cat([values, values[-1:].expand(length - len(values), -1)])


class SpareRowsHead(LinearHead):
    """A linear head whose last rows stand for the classes to come. They train, but never predict.

    New classes take over those rows in turn. Before the last is taken, it is copied.

    :param rows: How many rows it starts with.
    :param keeps_one: Whether one row stays spare at all times.
    """

    def __init__(self, width: int, rows: int, keeps_one: bool) -> None:
        super().__init__(width, train_old=True)
        self.keeps_one, bound = keeps_one, width**-0.5
        self.table.grow(torch.empty(rows, width + 1).uniform_(-bound, bound))

    def start_task(self, classes: Sequence[int]) -> None:
        self.add_classes(classes)
        if (needed := len(self.classes) + self.keeps_one) > len(self.table.live):
            self.table.regroup(self.table.fixed, repeat_last(self.table.live, needed))

    def forward(self, features: Tensor) -> Tensor:
        return by_class_id(self.scores(features)[:, : len(self.classes)], self.classes)


class _DarkState(ReservoirState):
    logits: Tensor  # one row for each stored image, and one column for each row of the head
    latest: Tensor | None  # those of the step's batch

    def __init__(self) -> None:
        super().__init__()
        self.declare("feature", logits=torch.zeros(0, 1))
        self.declare("cache", latest=None)


class DERPlusPlusPlugin(ReservoirPlugin):
    """DER++: dark experience replay (Buzzega et al., NeurIPS 2020).

    Reservoir sampling keeps a uniform sample of the images, with the logits z that they got when
    they were trained on. Each step draws two stored batches. The network h must reproduce the
    logits of one and the labels of the other::

        loss = CE(x, y) + α ‖h(x′) − z′‖² + β CE(x″, y″)

    It needs no task boundaries.

    It stores the network, the images and their logits.

    Paper: https://arxiv.org/abs/2004.07211

    :param alpha: The weight α of the mean squared error of the logits.
    :param beta: The weight β of the stored labels' cross-entropy. With 0, the method is DER.
    :param n_classes: The number of classes in the whole stream, for which the authors' head has
        rows from the start. By default one row stands for all classes that are still to come.

    >>> plugin = DERPlusPlusPlugin(memory_size=500, n_classes=100)
    """

    paper_transforms = Transforms(pad=4, flip=True)
    offers_every_epoch = True
    state_class = _DarkState
    state: _DarkState

    def __init__(
        self,
        *,
        memory_size: int = 2000,
        replay_size: int = 32,
        alpha: float = 0.3,
        beta: float = 0.5,
        n_classes: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(memory_size=memory_size, replay_size=replay_size, **shared)
        require_at_least(0, alpha=alpha, beta=beta)
        require_at_least(1, n_classes=n_classes)
        self.alpha, self.beta, self.n_classes = alpha, beta, n_classes

    def planned_bytes(self, plan: Plan) -> int:
        rows = max(self.n_classes, plan.classes) if self.n_classes else plan.classes + 1
        images = self.memory_size * plan.exemplar
        return plan.trained + images + 4 * rows * (plan.width + 1 + self.memory_size)

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        head = SpareRowsHead(feature_width(backbone), self.n_classes or 1, not self.n_classes)
        return Classifier(backbone, head, frozen=False)

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_training_exp(strategy)
        if (rows := len(self.model.head.table.live)) > self.state.logits.shape[1]:
            self.state.logits = repeat_last(self.state.logits.T, rows).T.contiguous()

    def _replay(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scores of a stored batch now, its labels, and its stored scores."""
        chosen = torch.randperm(len(self.state.exemplars))[: self.replay_size]
        images, labels = self.state.exemplars.read(chosen)
        with norms_for(self.model, images):
            features = self.model.run(images, PassContext()).features
        return self.model.head.scores(features), labels, self.state.logits[indices(chosen, labels)]

    def penalty(self, strategy: Strategy) -> Tensor:
        head = self.model.head
        scores = head.scores(self.output.features)
        self.state.latest = scores.detach()
        # The criterion saw only the classes so far. This adds the spare rows to its softmax.
        loss = (scores.logsumexp(1) - scores[:, : len(head.classes)].logsumexp(1)).mean()
        if self.alpha and len(self.state.exemplars):
            scores, _, stored = self._replay()
            loss = loss + self.alpha * F.mse_loss(scores, stored)
        if self.beta and len(self.state.exemplars):
            scores, labels, _ = self._replay()
            loss = loss + self.beta * F.cross_entropy(scores, head.rows_of(labels))
        return loss

    def offer(self, strategy: Strategy) -> dict[int, int]:
        state, written = self.state, super().offer(strategy)
        if (added := len(state.exemplars) - len(state.logits)) > 0:
            state.logits = F.pad(state.logits, (0, 0, 0, added))
        if written and state.latest is not None:
            slots, rows = indices([list(written), list(written.values())], state.logits)
            state.logits[slots] = state.latest[rows]
        state.clear_caches()
        return written
