"""BiC: a two-number correction of the new classes' logits, fitted on held-out exemplars."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.replay.herding import RehearsalPlugin
from avalanche_realistic.state.exemplars import Exemplars


def corrected(scores: Tensor, is_new: Tensor, correction: Tensor) -> Tensor:
    return (scores * correction[0] + correction[1]).where(is_new, scores)


def fit_correction(scores: Tensor, rows: Tensor, is_new: Tensor) -> Tensor:
    """The scale and shift of the new columns with the least cross-entropy: a convex problem."""
    scores, rows, is_new = scores.cpu().double(), rows.cpu(), is_new.cpu()
    identity = scores.new_tensor([1, 0])
    correction = identity.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([correction], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        # A weak pull to the identity keeps the answer finite when the samples are separable.
        value = F.cross_entropy(corrected(scores, is_new, correction), rows)
        value = value + 1e-3 * (correction - identity).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return correction.detach()


class CorrectedHead(LinearHead):
    """The newest task's rows are corrected. Older corrections live on through distillation."""

    correction: Tensor
    newest: int

    def __init__(self, width: int) -> None:
        super().__init__(width, train_old=True)
        self.declare("parameter", correction=torch.tensor([1.0, 0.0]))
        self.note(newest=0)

    def open(self, classes: Sequence[int]) -> None:
        self.newest, self.correction = len(self.classes), self.correction.new_tensor([1, 0])
        super().open(classes)

    def is_new(self) -> Tensor:
        return torch.arange(len(self.classes), device=self.correction.device) >= self.newest

    def scores(self, features: Tensor) -> Tensor:
        return corrected(super().scores(features), self.is_new(), self.correction)


class BiCPlugin(RehearsalPlugin):
    """Bias Correction (Wu et al., CVPR 2019, arXiv:1905.13260).

    Part of each class's exemplars is never trained on. After each task they fit a scale and a
    shift of the new classes' logits. Stores exemplars and a teacher.

    :param held_out: That part's share of the exemplars, and at most of a class's images.
    :param temperature: Of the distillation.

    >>> plugin = BiCPlugin(memory_size=500)
    """

    least_per_class = 2

    def __init__(
        self, *, held_out: float = 0.1, temperature: float = 2.0, **rehearsal: Any
    ) -> None:
        super().__init__(**rehearsal)
        require_at_least(1e-6, temperature=temperature)
        if not 0 < held_out < 1:
            raise ValueError(f"held_out is a share between 0 and 1, not {held_out}.")
        self.held_out, self.temperature = held_out, temperature
        self._held_rows: list[int] = []

    def make_head(self, width: int) -> Any:
        return CorrectedHead(width)

    def build(self, backbone: nn.Module) -> Classifier:
        self.state.declare("image", held=Exemplars())
        return super().build(backbone)

    @property
    def held_quota(self) -> int:
        return max(1, round(self.held_out * super().quota))

    @property
    def quota(self) -> int:
        return max(0, super().quota - self.held_quota)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        labels = torch.tensor([int(label) for label in strategy.adapted_dataset.targets])
        order, self._held_rows = torch.randperm(len(labels)), []
        for label in self.classes:
            own = order[labels[order] == label]
            count = min(self.held_quota, max(1, round(self.held_out * len(own))), len(own) - 1)
            self._held_rows += own[:count].tolist()

    def training_set(self, strategy: Any) -> Any:
        dataset = strategy.experience.dataset.train()
        return dataset.subset(sorted(set(range(len(dataset))) - set(self._held_rows)))

    def loss(self, strategy: Any) -> Tensor:
        if not (share := self.old_share):
            return strategy.loss
        distilled = self.temperature**2 * self.distil(strategy, self.temperature)
        return (1 - share) * strategy.loss + share * distilled

    def finish(self, strategy: Any) -> None:
        held, head = self.state.held, self.model.head
        if self._held_rows:
            for batch in self.batches(
                strategy, strategy.experience.dataset.eval().subset(self._held_rows)
            ):
                held.add(*batch, self.model.prepare.raw)
        held.trim(self.held_quota)
        if self._held_rows and 0 < self.old_share < 1:
            features, labels = self.features_of(held.batches(strategy.train_mb_size))
            found = fit_correction(
                head.scores(features).detach(), head.rows_of(labels), head.is_new()
            )
            head.correction = found.to(head.correction)
        super().finish(strategy)
        self._held_rows = []
