"""What ER-ACE, ER-AML and OCM share: a buffer that only ever holds what has already streamed."""

from typing import Any

from torch import nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import CosineHead
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.exemplars import Exemplars


class ReservoirPlugin(MethodPlugin):
    """Offers each batch to a reservoir after its step. Replay starts with the second task.

    :param memory_size: The images to store.
    :param replay_size: The most stored images in a step.
    """

    masks_other_tasks = False

    def __init__(self, *, memory_size: int = 10_000, replay_size: int = 10, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1, memory_size=memory_size, replay_size=replay_size)
        self.memory_size, self.replay_size = memory_size, replay_size
        self.state.declare("image", exemplars=Exemplars())

    size_option = "memory_size"

    def sizes(self, plan: Plan) -> range:
        return range(1, sum(plan.samples) + 1)

    def planned_bytes(self, plan: Plan) -> int:
        return plan.trained + plan.head + self.memory_size * plan.exemplar

    def build(self, backbone: nn.Module) -> Classifier:
        head = CosineHead(feature_width(backbone), train_old=True, scale=10.0)
        return Classifier(backbone, head, frozen=False)

    def replay_loss(self) -> Any:
        """The cross-entropy of a batch from the buffer, over all classes seen."""
        images, labels = self.state.exemplars.draw(self.replay_size)
        with self.norms_for(images):
            return nn.functional.cross_entropy(self.model(images), labels)

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs == 0:
            raw = self.model.prepare.raw
            self.state.exemplars.offer(strategy.mb_x, strategy.mb_y, raw, self.memory_size)
