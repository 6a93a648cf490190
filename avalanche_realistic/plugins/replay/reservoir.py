"""What the reservoir methods share: a buffer that holds only what has already streamed."""

from typing import Any

from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, PassContext
from avalanche_realistic.models.heads import CosineHead, LinearHead
from avalanche_realistic.plugins.addons.rehearsal import replay_loss
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.state.exemplars import Exemplars
from avalanche_realistic.strategy import Strategy

_SCALE = 10.0  # of the cosine logits, as in the code of Caccia et al.


class ReservoirState(Stateful):
    """A uniform sample of all images that have streamed."""

    exemplars: Exemplars

    def __init__(self) -> None:
        super().__init__()
        self.declare("image", exemplars=Exemplars())


class ReservoirPlugin(MethodPlugin[Classifier[LinearHead]]):
    """Offers each batch to a reservoir after its step.

    :param memory_size: The number of images to store.
    :param replay_size: The most stored images that one step replays.
    :cvar offers_every_epoch: Whether an image is offered again each time that it is trained on.
    """

    streams = Streams(no_boundaries=True)
    masks_other_tasks = suits_replay = suits_alignment = False
    offers_every_epoch = False
    state_class: type[ReservoirState] = ReservoirState
    state: ReservoirState

    def __init__(self, *, memory_size: int = 10_000, replay_size: int = 10, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1, memory_size=memory_size, replay_size=replay_size)
        self.memory_size, self.replay_size = memory_size, replay_size

    size_option = "memory_size"

    def sizes(self, plan: Plan) -> range:
        return range(1, sum(plan.samples) + 1)

    def planned_bytes(self, plan: Plan) -> int:
        return plan.trained + plan.head + self.memory_size * plan.exemplar

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        head = CosineHead(feature_width(backbone), train_old=True, scale=_SCALE)
        return Classifier(backbone, head, frozen=False)

    def replay_loss(self) -> Tensor:
        """Return the cross-entropy of a batch from the buffer, over all classes seen."""
        return replay_loss(self.model, self.state.exemplars, self.replay_size, PassContext())

    def offer(self, strategy: Strategy) -> dict[int, int]:
        """Offer the step's batch. Returns the slots that were written, and their rows in it."""
        images, raw = self.step_images(strategy), self.model.prepare.raw
        return self.state.exemplars.offer(images, strategy.mb_y, raw, self.memory_size)

    def after_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if self.offers_every_epoch or self.is_first_pass(strategy):
            self.offer(strategy)
