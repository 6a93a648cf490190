"""ER-ACE: replay, where incoming samples compete only with their own batch's classes."""

from torch import Tensor

from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin
from avalanche_realistic.strategy import Strategy


class ERACEPlugin(ReservoirPlugin):
    """ER-ACE: experience replay with an asymmetric cross-entropy (Caccia et al., ICLR 2022).

    In plain replay, the first images of a new class push the features of old classes away. Here the
    loss of the incoming batch leaves out the classes that the batch lacks, and only the stored
    batch (x′, y′) compares all classes::

        loss = CE(x, y; the batch's classes) + CE(x′, y′; all classes seen)

    It needs no task boundaries.

    It stores the network and a uniform sample of the images.

    Paper: https://arxiv.org/abs/2104.05025

    >>> plugin = ERACEPlugin(memory_size=500)
    """

    def after_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().after_forward(strategy)
        strategy.mb_output = only_classes(strategy.mb_output, [], strategy.mb_y)

    def penalty(self, strategy: Strategy) -> Tensor | None:
        return self.replay_loss() if len(self.state.exemplars) else None
