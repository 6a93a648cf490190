"""iCaRL: replay and distillation, then classification by the exemplars' nearest mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins.replay.herding import RehearsalPlugin


class NearestMeanClassifier(Classifier):
    """Trains through a linear head, and predicts through ``means`` once a task has set them."""

    def __init__(self, backbone: nn.Module, head: Any) -> None:
        super().__init__(backbone, head, frozen=False)
        self.means = MeanHead(head.width)

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        head = self.means if self.means.classes and not self.training else self.head
        return head(self.features(images, memo))


class ICaRLPlugin(RehearsalPlugin):
    """iCaRL (Rebuffi et al., CVPR 2017, arXiv:1611.07725), with LibContinual's loss.

    That is cross-entropy plus distillation, where the original has a sigmoid loss. Stores
    exemplars, a teacher, and the exemplars' mean features.

    :param temperature: Of the distillation.

    >>> plugin = ICaRLPlugin(memory_size=500)
    """

    def __init__(self, *, temperature: float = 2.0, **rehearsal: Any) -> None:
        super().__init__(**rehearsal)
        require_at_least(1e-6, temperature=temperature)
        self.temperature = temperature

    def make_model(self, backbone: nn.Module, head: Any) -> Classifier:
        return NearestMeanClassifier(backbone, head)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.means = MeanHead(self.model.head.width).to(self.model.head.table.live)

    def penalty(self, strategy: Any) -> Tensor | None:
        return self.distil(strategy, self.temperature) if self.old_classes else None

    @torch.no_grad()
    def finish(self, strategy: Any) -> None:
        super().finish(strategy)
        features, labels = self.features_of(self.state.exemplars.batches(strategy.train_mb_size))
        self.model.means.open(self.model.head.classes)
        self.model.means.learn(F.normalize(features), labels)
