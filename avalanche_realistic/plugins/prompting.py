"""What L2P, DualPrompt and CODA-Prompt do alike."""

from typing import Any

from torch import Tensor, nn

from avalanche_realistic.models import vit
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.models.prompted import PromptedClassifier, PromptPool
from avalanche_realistic.plugins.base import MethodPlugin


class PromptPlugin(MethodPlugin):
    """Trains a pool of prompts and the current classes' head rows, on a frozen ViT."""

    paper_transforms = Transforms("bilinear", scale=(0.08, 1.0), flip=True)

    def make_pool(self, backbone: Any) -> PromptPool:
        raise NotImplementedError

    def build(self, backbone: nn.Module) -> Classifier:
        vit.require_plain(backbone, type(self).__name__)
        return PromptedClassifier(backbone, self.make_pool(backbone))

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.pool.grow()

    def penalty(self, strategy: Any) -> Tensor | None:
        return self.model.pool.penalty(self.memo.last["queries"])
