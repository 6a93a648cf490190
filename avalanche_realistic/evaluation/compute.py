"""Counts a strategy's arithmetic, and holds it to a limit."""

import sys
from contextlib import ExitStack

import torch

from avalanche_realistic.benchmarks.tasks import TaskTracker
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.passes import PassContext, context_of, detach
from avalanche_realistic.ops.flops import FlopCounter
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.strategy import Strategy


def peak_memory_bytes(device: torch.device) -> int | None:
    """Return this process's peak GPU memory or, without a GPU, its largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


class ComputeBudgetPlugin(Observer):
    """Counts the floating-point operations (FLOPs) of any strategy's training and inference.

    Training includes all work before and after each task. Counting is slow, so after an
    experience's first step, one step of each batch size is counted and stands for the rest.
    Features that came from a cache count as if they had been computed.

    :param limit_flops: A task stops taking steps once it has spent this many.
    :ivar training_flops: The FLOPs of all training so far.
    :ivar inference_flops: The FLOPs of classifying one image, at the latest evaluation.
    """

    def __init__(self, limit_flops: float | None = None) -> None:
        super().__init__()
        require_at_least(0, limit_flops=limit_flops)
        self.limit_flops = limit_flops
        self.training_flops = self.inference_flops = self._start = 0
        self._step_flops: dict[int, int] = {}
        self._counter: FlopCounter | None = None
        self._stack = ExitStack()
        self._untested = False
        self._tasks = TaskTracker()
        self._encoding_flops: int | None = None

    def progress(self) -> dict[str, object]:
        """Return the counts so far, for a checkpoint between two epochs."""
        return {name: getattr(self, name) for name in ("training_flops", "_start", "_step_flops")}

    def _open(self, strategy: Strategy) -> None:
        self.close()
        self._hits = sum(cache.hits for cache in _caches(strategy))
        self._counter = self._stack.enter_context(FlopCounter())

    def close(self) -> None:
        """Stop counting. This is needed only after training was interrupted."""
        self._stack.close()
        self._counter = None

    def _take(self, strategy: Strategy) -> int:
        """End the count, and add it to the training's."""
        if (counter := self._counter) is None:
            return 0
        self.close()
        hits = sum(cache.hits for cache in _caches(strategy)) - self._hits
        spent = counter.total + (hits and hits * self._flops_of_a_hit(strategy))
        self.training_flops += spent
        return spent

    def _flops_of_a_hit(self, strategy: Strategy) -> int:
        model, (cache, *_) = strategy.model, _caches(strategy)
        if self._encoding_flops is None and isinstance(model, Classifier):
            image = torch.zeros(1, *cache.shape).to(next(model.parameters(), strategy.device))
            with model.evaluating(), FlopCounter() as counter:
                model.cached_features(image, PassContext())
            self._encoding_flops = counter.total
        return self._encoding_flops or 0

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: object, **kwargs: object
    ) -> None:
        if (task := self._tasks.start(strategy.experience)).piece == 0:
            self._start, self._step_flops, self._encoding_flops = self.training_flops, {}, None
        self._is_first_piece = task.piece == 0
        self._open(strategy)

    def before_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._take(strategy)
        self._open(strategy)
        if not self._is_first_piece and self._is_spent():
            strategy.stop_training()

    def _is_spent(self) -> bool:
        return (
            self.limit_flops is not None and self.training_flops - self._start >= self.limit_flops
        )

    def before_training_iteration(
        self, strategy: Strategy, *args: object, **kwargs: object
    ) -> None:
        self._take(strategy)
        if len(strategy.mb_y) not in self._step_flops:
            self._open(strategy)

    def after_training_iteration(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        size, first = len(strategy.mb_y), strategy.clock.train_exp_iterations == 0
        first = first and self._is_first_piece
        if size in self._step_flops:
            self.training_flops += self._step_flops[size]
        elif spent := self._take(strategy):
            self._step_flops |= {} if first else {size: spent}
        if self._is_spent():
            strategy.stop_training()
        if strategy._stop_training or _ends_epoch(strategy):  # other plugins work between epochs
            self._open(strategy)

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._take(strategy)
        strategy._stop_training = False  # left set in the last epoch, it skips the next experience
        self._untested = True
        step = strategy.clock.train_exp_counter + 1
        self.publish(strategy, {"compute/training_flops": self.training_flops}, step)

    def before_eval(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._resumes = self._counter is not None
        self._take(strategy)

    def before_eval_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if not self._untested:
            return
        self._untested, whole, counts = False, strategy.mbatch, []
        given = context_of(strategy.mb_x, strategy.model)
        strategy.mbatch = [part[:1] for part in whole]
        PassContext(task=given.task if given else None).attach(strategy.mb_x, strategy.model)
        for _ in range(2):
            with FlopCounter() as counter:
                strategy.forward()
            counts.append(counter.total)
        detach(strategy.mb_x)
        strategy.mbatch, self.inference_flops = whole, counts[1]
        self.training_flops += counts[0] - counts[1]  # work put off until the first prediction
        values = {f"compute/{n}": getattr(self, n) for n in ("training_flops", "inference_flops")}
        self.publish(strategy, values, strategy.clock.train_exp_counter)

    def after_eval(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if self._resumes:
            self._open(strategy)


def _ends_epoch(strategy: Strategy) -> bool:
    return strategy.clock.train_epoch_iterations + 1 >= len(strategy.dataloader)


def _caches(strategy: Strategy) -> list[FeatureCache]:
    held = (getattr(plugin, "cache", None) for plugin in strategy.plugins)
    return [cache for cache in held if isinstance(cache, FeatureCache)]
