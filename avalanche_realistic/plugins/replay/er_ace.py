"""ER-ACE: replay, where incoming samples compete only with their own batch's classes."""

from typing import Any

from torch import Tensor

from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin


class ERACEPlugin(ReservoirPlugin):
    """Experience replay with asymmetric cross-entropy (Caccia et al., ICLR 2022, arXiv:2104.05025).

    From the second task on, the stream's loss leaves out the classes that its batch lacks, so
    that new samples do not push old classes away. Stores a reservoir of images.

    >>> plugin = ERACEPlugin(memory_size=500)
    """

    def after_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().after_forward(strategy)
        if self.old_classes:
            strategy.mb_output = only_classes(strategy.mb_output, [], strategy.mb_y)

    def penalty(self, strategy: Any) -> Tensor | None:
        return self.replay_loss() if self.old_classes else None
