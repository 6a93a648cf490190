"""The lower bound: plain training on each experience."""

from typing import Any

from torch import nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.stream import Streams


class FinetunePlugin(MethodPlugin[Classifier[LinearHead]]):
    """Plain fine-tuning, which is the lower bound that every method should beat.

    It trains the backbone and a growing linear head on each task in turn, and does nothing against
    forgetting::

        loss = CE(x, y)

    Avalanche's own plugins, such as ``ReplayPlugin`` and ``EWCPlugin``, can be listed after it.

    It stores the network alone.

    :param freeze_backbone: Train the head alone.
    :param masked: Take the loss over the current task's classes only, and leave the other classes'
        rows as they are.

    >>> linear_probe = FinetunePlugin(freeze_backbone=True, masked=True)
    """

    def __init__(self, *, freeze_backbone: bool = False, masked: bool = False, **shared: Any):
        super().__init__(**shared)
        self.freeze_backbone, self.masks_other_tasks = freeze_backbone, masked
        self.is_plain_training = not masked
        self.streams = Streams(no_boundaries=not masked, hint="It needs none with masked=False.")

    several_processes = True

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        head = LinearHead(feature_width(backbone), train_old=not self.masks_other_tasks)
        return Classifier(backbone, head, frozen=self.freeze_backbone)
