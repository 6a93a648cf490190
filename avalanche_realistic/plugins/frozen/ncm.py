"""Nearest class mean on frozen features."""

from typing import Any

from torch import nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan


class NCMPlugin(MethodPlugin):
    """Predicts the class whose mean feature is nearest in cosine.

    Also known as SimpleCIL (Zhou et al., arXiv:2303.07338). Reads each sample once, takes no
    gradient step, and stores one vector for each class.

    >>> plugin = NCMPlugin()
    """

    several_processes = True

    def planned_bytes(self, plan: Plan) -> int:
        return 4 * plan.classes * plan.width

    def build(self, backbone: nn.Module) -> Classifier:
        return Classifier(backbone, MeanHead(feature_width(backbone)))

    def takes_steps(self) -> bool:
        return False

    def finish(self, strategy: Any) -> None:
        for features, labels in self.frozen_features(strategy):
            self.model.head.learn(features, labels)
