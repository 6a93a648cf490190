"""ER-ACE: replay, where incoming samples compete only with their own batch's classes."""

from torch import Tensor

from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin
from avalanche_realistic.strategy import Strategy


class ERACEPlugin(ReservoirPlugin):
    """Experience replay with asymmetric cross-entropy (Caccia et al., ICLR 2022, arXiv:2104.05025).

    The stream's loss leaves out the classes that its batch lacks, so that new samples do not push
    old classes away. It needs no task boundaries. Stores a reservoir of images.

    >>> plugin = ERACEPlugin(memory_size=500)
    """

    def after_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().after_forward(strategy)
        strategy.mb_output = only_classes(strategy.mb_output, [], strategy.mb_y)

    def penalty(self, strategy: Strategy) -> Tensor | None:
        return self.replay_loss() if len(self.state.exemplars) else None
