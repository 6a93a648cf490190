"""Lowers the learning rate when the loss stops falling, and ends the task when it is tiny."""

import math
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_realistic.benchmarks.experiences import benchmark_of
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Memo
from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.plugins.core.method import method_of


class PatiencePlugin(SupervisedPlugin):
    """The schedule of GPM and its successors. It starts anew with each experience.

    :param patience: Epochs without a new best loss before the rate is divided.
    :param factor: What it is divided by.
    :param floor: Training stops once the rate is below this.
    :param validation: Watch the loss on the benchmark's ``valid_stream`` and end on the best
        weights, as the authors do. Otherwise watch the training loss, as LibContinual does.

    >>> plugin = PatiencePlugin(patience=5, factor=3, floor=1e-3)
    """

    in_progress = ("_best", "_waited", "_done", "_weights")

    supports_distributed = True

    def __init__(
        self,
        *,
        patience: int = 6,
        factor: float = 2.0,
        floor: float = 1e-5,
        validation: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(1, patience=patience, factor=factor)
        self.patience, self.factor, self.floor = patience, factor, floor
        self.validation = validation
        self._weights: dict[str, Tensor] | None = None

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self.validation and not hasattr(benchmark_of(strategy.experience), "valid_stream"):
            raise ValueError("Patience on validation needs make_benchmark(validation=...).")
        self._rates = [group["lr"] for group in strategy.optimizer.param_groups]
        self._best, self._waited, self._done = math.inf, 0, False

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._sum: Any = 0.0
        if self._done:  # here, and not after an epoch, where it could skip the next experience
            strategy.stop_training()

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._sum = self._sum + strategy.loss.detach() * len(strategy.mb_y)

    @torch.no_grad()
    def _validation_loss(self, strategy: Any) -> Any:
        method, experience = method_of(strategy), strategy.experience.logging()
        dataset = benchmark_of(experience).valid_stream[experience.current_experience].dataset
        # Shuffled, since a model may normalise with its batch's statistics.
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        memo, total = Memo(method.cache, task=-1, shared=True), 0.0
        with method.model.evaluating():
            for images, labels in method.batches(strategy, dataset.eval().subset(order.tolist())):
                logits = only_classes(method.model.logits(images, memo), method.classes)
                total = total + F.cross_entropy(logits, labels, reduction="sum")  # type: ignore[assignment]
        return total

    def after_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        loss = float(self._validation_loss(strategy) if self.validation else self._sum)
        groups = strategy.optimizer.param_groups
        if loss < self._best:
            self._best, self._waited = loss, 0
            self._weights = deepcopy(strategy.model.state_dict()) if self.validation else None
        elif (waited := self._waited + 1) < self.patience:
            self._waited = waited
        else:
            self._waited = 0
            for group in groups:
                group["lr"] /= self.factor
            self._done = max(group["lr"] for group in groups) < self.floor
        if self._done or strategy.clock.train_exp_epochs + 1 == strategy.train_epochs:
            if self._weights is not None:  # before the method ends the task on them
                strategy.model.load_state_dict(self._weights)
            self._weights = None

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        self._weights, self._sum = None, 0.0
