"""Learning-rate schedules that restart with each experience."""

import math
from typing import Any, Literal, get_args

from avalanche.core import SupervisedPlugin

from avalanche_realistic.messages import require_at_least, require_one_of

Shape = Literal["constant", "cosine", "quarter_cosine", "steps", "warmup_cosine"]


class SchedulePlugin(SupervisedPlugin):
    """Scales each parameter group's learning rate, and restores it after the experience.

    :param shape: In epoch e of E, ``cosine`` gives (1 + cos(πe/E))/2 and ``quarter_cosine`` gives
        cos(0.495πe/(E − 1)). ``steps`` multiplies by ``gamma`` at each milestone.
        ``warmup_cosine`` changes at every step: it rises linearly, then falls as a cosine.
    :param milestones: The epochs of ``steps``, counted from 0.
    :param gamma: The factor of ``steps``.
    :param warmup: The rising steps of ``warmup_cosine``.

    >>> SchedulePlugin(shape="steps", milestones=[4, 10]).factor(4, 15)
    0.1
    """

    supports_distributed = True

    def __init__(
        self,
        *,
        shape: Shape = "cosine",
        milestones: list[int] | None = None,
        gamma: float = 0.1,
        warmup: int = 30,
    ) -> None:
        super().__init__()
        require_one_of("schedule", shape, get_args(Shape))
        require_at_least(0, gamma=gamma, warmup=warmup)
        self.shape, self.milestones, self.gamma, self.warmup = shape, milestones, gamma, warmup
        self._rates: list[float] = []

    def factor(self, now: int, total: int) -> float:
        """The multiplier at epoch (or step) ``now`` of ``total``."""
        if self.shape == "cosine":
            return (1 + math.cos(math.pi * now / total)) / 2
        if self.shape == "quarter_cosine":
            return math.cos(0.495 * math.pi * now / max(total - 1, 1))
        if self.shape == "steps":
            return self.gamma ** sum(now >= milestone for milestone in self.milestones or ())
        if self.shape == "warmup_cosine":
            if now < self.warmup:
                return (now + 1) / self.warmup
            return (1 + math.cos(math.pi * (now - self.warmup) / max(total - self.warmup, 1))) / 2
        return 1.0

    def _scale(self, strategy: Any, factor: float) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # Rates are still held if the last experience was interrupted.
        self._rates = self._rates or [group["lr"] for group in strategy.optimizer.param_groups]

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._steps = strategy.train_epochs * len(strategy.dataloader)
        self._scale(strategy, self.factor(strategy.clock.train_exp_epochs, strategy.train_epochs))

    def before_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self.shape == "warmup_cosine":
            self._scale(strategy, self.factor(strategy.clock.train_exp_iterations, self._steps))

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._scale(strategy, 1.0)
        self._rates = []
