"""What L2P, DualPrompt and CODA-Prompt do alike."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbones import vit
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.models.prompted import PromptedClassifier, PromptPool
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan, module_bytes


class PromptPlugin(MethodPlugin):
    """Trains a pool of prompts and the current classes' head rows, on a frozen ViT."""

    paper_transforms = Transforms("bilinear", scale=(0.08, 1.0), flip=True)
    several_processes = True

    def make_pool(self, backbone: Any) -> PromptPool:
        raise NotImplementedError

    def check_backbone(self, backbone: nn.Module) -> None:
        vit.require_plain(backbone, type(self).__name__)

    def planned_bytes(self, plan: Plan) -> int:
        with torch.device("meta"):
            pool: Any = self.make_pool(plan.backbone)
        row = sum(table.live.shape[1:].numel() for table in pool.children())
        return plan.head + module_bytes(pool) + 4 * row * pool.rows_per_task * plan.tasks

    def build(self, backbone: nn.Module) -> Classifier:
        return PromptedClassifier(backbone, self.make_pool(backbone))

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.pool.grow()

    def penalty(self, strategy: Any) -> Tensor | None:
        return self.model.pool.penalty(self.memo.last["queries"])
