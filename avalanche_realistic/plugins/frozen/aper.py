"""APER: class means of the pretrained and the first-task-adapted features, side by side."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import as_backbone, require_vit
from avalanche_realistic.models.classifier import PassContext
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.models.tuning import (
    ADAPTER_TRANSFORMS,
    TEMPORARY_SCALE,
    AdapterTuning,
    adapter_bytes,
)
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.plugins.frozen.first_task import FirstTaskPlugin, TunedClassifier
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.strategy import Strategy


class APERClassifier(TunedClassifier[MeanHead]):
    """Joins the features of one backbone without its adapters and with them."""

    def encode(self, view: Tensor) -> Tensor:
        return torch.cat([self.encoder.features(view), super().encode(view)], 1)

    def encoder_parts(self) -> list[nn.Module]:
        return super().encoder_parts()


class APERPlugin(FirstTaskPlugin[MeanHead]):
    """APER, formerly ADAM, in its adapter form (Zhou et al., IJCV 2024).

    It tunes adapters on the first task, and takes no gradient step after that. An image is
    described by its pretrained and its adapted features side by side, and is given the class whose
    mean p_c is nearest::

        argmax_c cos([f_pretrained; f_adapted], p_c)

    It stores the adapters and the class means.

    Paper: https://arxiv.org/abs/2303.07338

    :param adapter_rank: The width of the adapters' bottleneck.
    :param online: Read each sample once, by measuring each batch of the first task just after its
        step. This is our variant.

    >>> plugin = APERPlugin(adapter_rank=16)
    """

    paper_transforms = ADAPTER_TRANSFORMS
    streams = Streams()
    size_option = "adapter_rank"
    caches_training_images = False

    def __init__(self, *, adapter_rank: int = 64, online: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1, adapter_rank=adapter_rank)
        self.adapter_rank, self.online = adapter_rank, online

    def check_backbone(self, backbone: nn.Module) -> None:
        require_vit(backbone, "APER")

    def sizes(self, plan: Plan) -> range:
        return range(1, plan.width + 1)

    def planned_bytes(self, plan: Plan) -> int:
        return adapter_bytes(plan.encoder, self.adapter_rank) + 4 * plan.classes * 2 * plan.width

    def make_head(self, width: int) -> MeanHead:
        return MeanHead(2 * width)

    def build(self, backbone: nn.Module) -> APERClassifier:
        self.cache = FeatureCache()  # no other run has these weights, so the disk is no use
        vit = as_backbone(backbone)
        scale = None if self.initialization == "paper" else TEMPORARY_SCALE
        adapters = AdapterTuning(vit, self.adapter_rank)
        return APERClassifier(backbone, self.make_head(vit.width), adapters, scale)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.model.head.learn(features, labels)

    def after_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if self.online:
            with self.model.evaluating():
                features = self.model.frozen_features(self.step_images(strategy), PassContext())
            self.learn(features, strategy.mb_y)

    def learn_first_task(self, strategy: Strategy) -> None:
        if not self.online:
            super().learn_first_task(strategy)
