"""Lowers the learning rate when the loss stops falling, and ends the task when it is tiny."""

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from torch import Tensor

from avalanche_realistic.benchmarks.experiences import benchmark_of, place_of, whole_experience
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.models.passes import PassContext
from avalanche_realistic.plugins.core.method import method_of
from avalanche_realistic.state.declarations import Stateful, reset_task_state
from avalanche_realistic.strategy import Strategy


class _Plateau(Stateful):
    best: float
    waited: int
    done: bool
    weights: dict[str, Tensor] | None

    def __init__(self) -> None:
        super().__init__()
        self.declare("bookkeeping", lifetime="task", best=math.inf, waited=0, done=False)
        self.declare("model", lifetime="task", weights=None)


class PatiencePlugin(SupervisedPlugin):
    """Lowers the learning rate when the loss stops falling, and stops when the rate is tiny.

    This is the schedule of GPM and its successors. It starts anew with each experience.

    :param patience: The number of epochs without a new best loss after which the rate is lowered.
    :param factor: The rate is then divided by this.
    :param floor: Training stops once the rate is below this.
    :param validation: Watch the loss on the benchmark's ``valid_stream`` and end on the best
        weights, as the authors do. Otherwise watch the training loss, as LibContinual does.

    >>> plugin = PatiencePlugin(patience=5, factor=3, floor=1e-3)
    """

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
        require_at_least(1, patience=patience)
        require_at_least(1.000001, factor=factor)
        self.patience, self.factor, self.floor = patience, factor, floor
        self.validation = validation
        self.state = _Plateau()

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if whole_experience(strategy.experience) is not strategy.experience:
            raise ValueError(
                "PatiencePlugin counts epochs of a task, so it needs whole experiences."
            )
        if self.validation and not hasattr(benchmark_of(strategy.experience), "valid_stream"):
            raise ValueError("Patience on validation needs make_benchmark(validation=...).")
        self._rates = [group["lr"] for group in strategy.optimizer.param_groups]
        reset_task_state(self.state)

    def before_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._sum: Tensor | float = 0.0
        if self.state.done:  # here, and not after an epoch, where it could skip the next experience
            strategy.stop_training()

    def after_training_iteration(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._sum = self._sum + strategy.loss.detach() * len(strategy.mb_y)

    @torch.no_grad()
    def _validation_loss(self, strategy: Strategy) -> Tensor:
        method, benchmark = method_of(strategy), benchmark_of(strategy.experience)
        dataset = benchmark.valid_stream[place_of(strategy.experience).position].dataset  # type: ignore[union-attr]
        # Shuffled, since a model may normalise with its batch's statistics.
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        context, losses = PassContext(method.cache, task=-1, shared=True), []
        with method.model.evaluating():
            for images, labels in method.batches(strategy, dataset.eval().subset(order.tolist())):
                logits = only_classes(method.model.run(images, context).logits, method.classes)
                losses.append(F.cross_entropy(logits, labels, reduction="sum"))
        return torch.stack(losses).sum()

    def after_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        loss, state = (
            float(self._validation_loss(strategy) if self.validation else self._sum),
            self.state,
        )
        if loss < state.best and self.validation:
            state.weights = deepcopy(strategy.model.state_dict())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            strategy.optimizer,
            factor=1 / self.factor,
            patience=self.patience - 1,
            threshold=0,
            eps=0,
        )
        plateau.best, plateau.num_bad_epochs = state.best, state.waited
        plateau.step(loss)
        lowered = loss >= state.best and not plateau.num_bad_epochs
        state.best, state.waited = plateau.best, plateau.num_bad_epochs
        state.done = lowered and bool(max(plateau.get_last_lr()) < self.floor)
        if state.done or strategy.clock.train_exp_epochs + 1 == strategy.train_epochs:
            if state.weights is not None:  # before the method ends the task on them
                strategy.model.load_state_dict(state.weights)
            state.weights = None

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        for group, rate in zip(strategy.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        self.state.weights, self._sum = None, 0.0
