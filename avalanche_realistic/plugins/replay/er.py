"""Experience replay: each batch is joined by stored images."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, Output, PassContext
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.ops.photos import concatenate
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin
from avalanche_realistic.strategy import Strategy


class _Replay(PassContext):
    """Takes stored images into a step's pass, and brings their logits back."""

    logits: Tensor

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.images, self.labels = images, labels


class ERClassifier(Classifier[LinearHead]):
    """Passes new and stored images together, so that batch norms see them as one batch."""

    def run(self, images: Tensor, context: PassContext) -> Output:
        if not isinstance(context, _Replay):
            return super().run(images, context)
        both, count = super().run(concatenate([images, context.images]), context), len(images)
        context.logits = both.logits[count:]
        return Output(both.logits[:count], both.features[:count], both.view[:count])


class ERPlugin(ReservoirPlugin):
    """ER: experience replay, as Buzzega et al. run it (Chaudhry et al., 2019).

    Reservoir sampling keeps a uniform sample of all images that have been trained on. Each step
    joins its batch (x, y) with a stored one (x′, y′), and takes the mean cross-entropy over all
    classes seen::

        loss = CE([x; x′], [y; y′])

    It needs no task boundaries.

    It stores the network and the images.

    Paper: https://arxiv.org/abs/1902.10486

    >>> plugin = ERPlugin(memory_size=500)
    """

    paper_transforms = Transforms(pad=4, flip=True)
    offers_every_epoch = True

    def __init__(self, *, memory_size: int = 2000, replay_size: int = 32, **shared: Any) -> None:
        super().__init__(memory_size=memory_size, replay_size=replay_size, **shared)
        self._replay: _Replay | None = None

    def build(self, backbone: nn.Module) -> ERClassifier:
        head = LinearHead(feature_width(backbone), train_old=True)
        return ERClassifier(backbone, head, frozen=False)

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_forward(strategy)
        if len(self.state.exemplars):
            self._replay = _Replay(*self.state.exemplars.draw(self.replay_size))
            self._replay.attach(strategy.mb_x, self.model)

    def loss(self, strategy: Strategy) -> Tensor:
        replay, self._replay = self._replay, None
        if replay is None:
            return strategy.loss
        if not hasattr(replay, "logits"):
            raise ValueError("Another plugin replaced the step's images. List it before ERPlugin.")
        share = len(replay.labels) / (len(replay.labels) + len(strategy.mb_y))
        return (1 - share) * strategy.loss + share * F.cross_entropy(replay.logits, replay.labels)
