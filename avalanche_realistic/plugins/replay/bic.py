"""BiC: a two-number correction of the new classes' logits, fitted on held-out exemplars."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_realistic.benchmarks.experiences import whole_experience
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.replay.herding import HerdingPlugin, HerdingState
from avalanche_realistic.state.exemplars import Exemplars
from avalanche_realistic.strategy import Strategy


def corrected(scores: Tensor, is_new: Tensor, correction: Tensor) -> Tensor:
    """The new classes' scores q become αq + β, where ``correction`` holds α and β."""
    return (scores * correction[0] + correction[1]).where(is_new, scores)


def fit_correction(scores: Tensor, rows: Tensor, is_new: Tensor) -> Tensor:
    """Find the scale and shift of the new classes' logits with the least cross-entropy."""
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
        self.declare("bookkeeping", newest=0)

    def start_task(self, classes: Sequence[int]) -> None:
        self.correction = self.correction.new_tensor([1, 0])
        super().start_task(classes)

    def is_new(self) -> Tensor:
        """Tell which rows the newest task added."""
        return torch.arange(len(self.classes), device=self.correction.device) >= self.newest

    def scores(self, features: Tensor) -> Tensor:
        return corrected(super().scores(features), self.is_new(), self.correction)


class _HeldOutState(HerdingState):
    """:ivar to_hold: How many more images of each label the current task holds out."""

    held: Exemplars
    held_rows: list[int]  # of the latest experience
    to_hold: dict[int, int]

    def __init__(self) -> None:
        super().__init__()
        self.declare("image", held=Exemplars())
        self.declare("bookkeeping", held_rows=[])
        self.declare("bookkeeping", lifetime="task", to_hold={})


class BiCPlugin(HerdingPlugin):
    """BiC: bias correction (Wu et al., CVPR 2019).

    A network that is trained with replay and distillation favours the newest classes, of which it
    sees far more images. BiC therefore holds some of each class's stored images out of training.
    After each task it fits two numbers on them, which correct the new classes' logits q::

        q ← α q + β

    When a task comes in online pieces, the stored images are sampled at random, as with
    ``online=True``.

    It stores the network, the images, and the previous network as a teacher.

    Paper: https://arxiv.org/abs/1905.13260

    :param held_out: The share of the stored images that is held out. No more than this share of a
        class's images is.
    :param temperature: The temperature that softens the logits in the distillation.

    >>> plugin = BiCPlugin(memory_size=500)
    """

    least_per_class = 2
    state_class = _HeldOutState
    state: _HeldOutState
    model: Classifier[CorrectedHead]  # type: ignore[assignment]

    def __init__(self, *, held_out: float = 0.1, temperature: float = 2.0, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1e-6, temperature=temperature)
        if not 0 < held_out < 1:
            raise ValueError(f"held_out is a share between 0 and 1, not {held_out}.")
        self.held_out, self.temperature = held_out, temperature

    def make_head(self, width: int) -> CorrectedHead:
        return CorrectedHead(width)

    @property
    def held_quota(self) -> int:
        """The held-out images that each class gets."""
        return max(1, round(self.held_out * super().quota))

    @property
    def quota(self) -> int:
        return max(0, super().quota - self.held_quota)

    @property
    def samples_the_stream(self) -> bool:
        return self.online or self.task.pieces > 1  # herding would not know the held-out images

    def begin(self, strategy: Strategy) -> None:
        super().begin(strategy)
        self.model.head.newest = len(self.old_classes)
        counts = Counter(map(int, whole_experience(strategy.experience).dataset.targets))
        self.state.to_hold = {
            label: min(self.held_quota, max(1, round(self.held_out * count)), count - 1)
            for label, count in sorted(counts.items())
        }

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if not self.task.repeated:
            labels = torch.tensor([int(label) for label in strategy.experience.dataset.targets])
            order, self.state.held_rows = torch.randperm(len(labels)), []
            for label, count in self.state.to_hold.items():
                rows = order[labels[order] == label][:count].tolist()
                self.state.held_rows += rows
                self.state.to_hold[label] -= len(rows)
        super().before_training_exp(strategy, **kwargs)

    def without_held_out(self, dataset: AvalancheDataset) -> AvalancheDataset:
        return dataset.subset(sorted(set(range(len(dataset))) - set(self.state.held_rows)))

    def loss(self, strategy: Strategy) -> Tensor:
        if not (share := self.old_share):
            return strategy.loss
        distilled = self.temperature**2 * self.distil(self.task.absent_classes, self.temperature)
        return (1 - share) * strategy.loss + share * distilled

    def observe(self, strategy: Strategy) -> None:
        rows, dataset = self.state.held_rows, strategy.experience.dataset.eval()
        batches = self.batches(strategy, dataset.subset(rows)) if rows else ()
        self.store(self.state.held, batches, self.held_quota)

    def finish(self, strategy: Strategy) -> None:
        held, head = self.state.held, self.model.head
        if self.old_classes and set(self.task.new_classes) & set(held.labels.tolist()):
            features, labels = self.features_of(held.batches(strategy.train_mb_size))
            scores = head.scores(features).detach()
            found = fit_correction(scores, head.rows_of(labels), head.is_new())
            head.correction = found.to(head.correction)
        super().finish(strategy)
