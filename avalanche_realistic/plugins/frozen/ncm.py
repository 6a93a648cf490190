"""Nearest class mean on frozen features."""

from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins.frozen.base import FrozenPlugin


class NCMPlugin(FrozenPlugin[Classifier[MeanHead]]):
    """Predicts the class whose mean feature is nearest in cosine.

    Also known as SimpleCIL (Zhou et al., arXiv:2303.07338). Reads each sample once, takes no
    gradient step, and stores one vector for each class.

    >>> plugin = NCMPlugin()
    """

    def build(self, backbone: nn.Module) -> Classifier[MeanHead]:
        return Classifier(backbone, MeanHead(feature_width(backbone)))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.model.head.learn(features, labels)
