"""iCaRL: replay and distillation, then classification by the exemplars' nearest mean."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead, MeanHead
from avalanche_realistic.plugins.replay.herding import HerdingPlugin
from avalanche_realistic.strategy import Strategy


class NearestMeanClassifier(Classifier[LinearHead]):
    """Trains through a linear head, and predicts through ``means`` once a task has set them."""

    def __init__(self, backbone: nn.Module, head: LinearHead) -> None:
        super().__init__(backbone, head, frozen=False)
        self.means = MeanHead(head.width)

    def classify(self, features: Tensor) -> Tensor:
        return (self.means if self.means.classes and not self.training else self.head)(features)


class ICaRLPlugin(HerdingPlugin):
    """iCaRL: incremental classifier and representation learning (Rebuffi et al., CVPR 2017).

    For each class it keeps exemplars, which herding chooses so that their mean feature μ_c is close
    to that of the whole class. The network trains on new images and exemplars together, with
    distillation from the previous network. An image with the feature f is given the class::

        argmax_c cos(f, μ_c)

    The loss is LibContinual's cross-entropy plus distillation, where the paper has a sigmoid loss.

    It stores the network, the previous network as a teacher, the exemplars, and their mean
    features.

    Paper: https://arxiv.org/abs/1611.07725

    :param temperature: The temperature that softens the logits in the distillation.

    >>> plugin = ICaRLPlugin(memory_size=500)
    """

    model: NearestMeanClassifier

    def __init__(self, *, temperature: float = 2.0, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1e-6, temperature=temperature)
        self.temperature = temperature

    def make_model(self, backbone: nn.Module, head: LinearHead) -> NearestMeanClassifier:
        return NearestMeanClassifier(backbone, head)

    def begin(self, strategy: Strategy) -> None:
        super().begin(strategy)
        self.resume(strategy)

    def resume(self, strategy: Strategy) -> None:
        self.model.means = MeanHead(self.model.head.width)

    def penalty(self, strategy: Strategy) -> Tensor | None:
        return self.distil(self.old_classes, self.temperature) if self.old_classes else None

    @torch.no_grad()
    def finish(self, strategy: Strategy) -> None:
        super().finish(strategy)
        features, labels = self.features_of(self.state.exemplars.batches(strategy.train_mb_size))
        self.model.means.start_task(self.model.head.classes)
        self.model.means.learn(F.normalize(features), labels)
