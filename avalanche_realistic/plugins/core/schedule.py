"""Learning-rate schedules that restart with each task."""

import math
from typing import Literal, get_args

from avalanche.core import SupervisedPlugin

from avalanche_realistic.benchmarks.tasks import TaskTracker
from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy

Shape = Literal["constant", "cosine", "quarter_cosine", "steps", "warmup_cosine"]


class _Position(Stateful):
    steps_of_a_piece: int

    def __init__(self) -> None:
        super().__init__()
        self.tasks = TaskTracker()
        self.declare("bookkeeping", steps_of_a_piece=0)


class SchedulePlugin(SupervisedPlugin):
    """Scales each parameter group's learning rate, and restores it after the experience.

    The online pieces of a task go through one schedule together.

    :param shape: In epoch e of E, ``cosine`` gives (1 + cos(πe/E))/2 and ``quarter_cosine`` gives
        cos(0.495πe/(E − 1)). ``steps`` multiplies by ``gamma`` at each milestone. ``warmup_cosine``
        changes at every step: it rises linearly, then falls as a cosine.
    :param milestones: The epochs at which ``steps`` changes the rate, counted from 0.
    :param gamma: The factor by which ``steps`` multiplies the rate at each milestone.
    :param warmup: The number of rising steps of ``warmup_cosine``.
    :param delay: The schedule starts so many epochs (or steps) late. The code of CODA-Prompt and
        InfLoRA has a delay of 1.

    >>> SchedulePlugin(shape="steps", milestones=[4, 10]).factor(4, 15)
    0.1
    """

    storage_kinds = {"milestones": "bookkeeping"}
    supports_distributed = True

    def __init__(
        self,
        *,
        shape: Shape = "cosine",
        milestones: list[int] | None = None,
        gamma: float = 0.1,
        warmup: int = 30,
        delay: int = 0,
    ) -> None:
        super().__init__()
        require_one_of("schedule", shape, get_args(Shape))
        require_at_least(0, gamma=gamma, warmup=warmup, delay=delay)
        self.shape, self.milestones, self.gamma, self.warmup = shape, milestones, gamma, warmup
        self.delay = delay
        self.state = _Position()
        self._rates: list[float] = []

    def factor(self, now: int, total: int) -> float:
        """Return the learning rate's multiplier at epoch (or step) ``now`` of ``total``."""
        now = max(now - self.delay, 0)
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

    def _scale(self, strategy: Strategy, factor: float) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._task = self.state.tasks.start(strategy.experience)
        if self.shape == "warmup_cosine" and not self._task.has_boundaries:
            raise ValueError("A warmup_cosine schedule needs task boundaries. Use a constant one.")
        # Rates are still held if the last experience was interrupted.
        self._rates = self._rates or [group["lr"] for group in strategy.optimizer.param_groups]

    def before_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        task, epochs, epoch = self._task, strategy.train_epochs, strategy.clock.train_exp_epochs
        if task.piece == 0:
            self.state.steps_of_a_piece = epochs * len(strategy.dataloader)
        if task.has_boundaries:
            epoch = (task.piece * epochs + epoch) // task.pieces
        self._scale(strategy, self.factor(epoch, epochs))

    def before_backward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if self.shape == "warmup_cosine":
            steps = self.state.steps_of_a_piece  # the last piece may have fewer
            now = self._task.piece * steps + strategy.clock.train_exp_iterations
            self._scale(strategy, self.factor(now, self._task.pieces * steps))

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._scale(strategy, 1.0)
        self._rates = []
