"""Nearest class mean on frozen features."""

from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins.frozen.base import FrozenPlugin


class NCMPlugin(FrozenPlugin[Classifier[MeanHead]]):
    """Nearest class mean on frozen features, also known as SimpleCIL (Zhou et al., IJCV 2024).

    It averages the frozen backbone's features of each class, in one pass and with no gradient step.
    An image with the feature f is given the class whose mean μ_c is nearest::

        argmax_c cos(f, μ_c)

    It stores one vector for each class.

    Paper: https://arxiv.org/abs/2303.07338

    >>> plugin = NCMPlugin()
    """

    def build(self, backbone: nn.Module) -> Classifier[MeanHead]:
        return Classifier(backbone, MeanHead(feature_width(backbone)))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.model.head.learn(features, labels)
