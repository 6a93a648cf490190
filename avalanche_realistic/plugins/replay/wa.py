"""Weight aligning: new classes' weights are scaled to the length of old ones."""

from typing import Any

import torch
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.replay.herding import HerdingPlugin
from avalanche_realistic.strategy import Strategy


def aligned(weight: Tensor, is_new: Tensor) -> Tensor:
    """Scale the new rows so that their mean norm equals the old rows'."""
    norms = weight.norm(dim=1)
    return weight * (norms[~is_new].mean() / norms[is_new].mean()).where(is_new, 1)[:, None]


class WAPlugin(HerdingPlugin):
    """WA: weight aligning (Zhao et al., CVPR 2020).

    Training with replay and distillation leaves new classes with longer weight vectors, which tilts
    predictions their way. After each task, this rescales the new classes' rows of a head that has
    no bias::

        w_new ← w_new · mean ‖w_old‖ / mean ‖w_new‖

    It stores the network, the previous network as a teacher, and the images.

    Paper: https://arxiv.org/abs/1911.07053

    :param temperature: The temperature that softens the logits in the distillation.
    :param clip: Keep the head's weights from going below zero, as the original paper does.
        LibContinual does not. Old rows can then be the longer ones, and aligning adds to the bias.

    >>> plugin = WAPlugin(memory_size=500)
    """

    def __init__(self, *, temperature: float = 2.0, clip: bool = True, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1e-6, temperature=temperature)
        self.temperature, self.clip = temperature, clip

    def make_head(self, width: int) -> LinearHead:
        return LinearHead(width, bias=False, train_old=True)

    def loss(self, strategy: Strategy) -> Tensor:
        if not (share := self.old_share):
            return strategy.loss
        distilled = self.distil(self.task.absent_classes, self.temperature)
        return (1 - share) * strategy.loss + share * distilled

    def after_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().after_update(strategy)
        if self.clip:
            self.model.head.table.live.data.clamp_(min=0)

    @torch.no_grad()
    def finish(self, strategy: Strategy) -> None:
        if 0 < self.old_share < 1:
            weight, old = self.model.head.table.live, set(self.task.absent_classes)
            is_new = torch.tensor(
                [c not in old for c in self.model.head.classes], device=weight.device
            )
            weight.copy_(aligned(weight, is_new))
        super().finish(strategy)
