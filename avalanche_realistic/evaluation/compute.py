"""Counts a strategy's arithmetic, and holds it to a limit."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from avalanche_realistic.evaluation.flops import FlopCounter
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier, Memo


def peak_memory_bytes(device: torch.device) -> int | None:
    """The most that a GPU has held for this process or, without one, its largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


class ComputeBudgetPlugin(Observer):
    """Counts the FLOPs of training, with all work before and after each task, and of inference.

    Counting is slow, so an experience's steps are counted only until one of each batch size has
    been seen, after the first. Features that came from a cache count as if they were computed.

    :param limit_flops: An experience stops taking steps once it has spent this many.
    :ivar training_flops: So far.
    :ivar inference_flops: For one image, at the latest evaluation.
    """

    in_progress = ("training_flops", "_start", "_step_flops")

    def __init__(self, limit_flops: float | None = None) -> None:
        super().__init__()
        require_at_least(0, limit_flops=limit_flops)
        self.limit_flops = limit_flops
        self.training_flops = self.inference_flops = self._start = 0
        self._step_flops: dict[int, int] = {}
        self._counter: FlopCounter | None = None
        self._stack = ExitStack()
        self._untested = False

    def _open(self, strategy: Any) -> None:
        self.close()
        self._hits = sum(cache.hits for cache in _caches(strategy))
        self._counter = self._stack.enter_context(FlopCounter())

    def close(self) -> None:
        """Stop counting. Needed only after training was interrupted."""
        self._stack.close()
        self._counter = None

    def _take(self, strategy: Any) -> int:
        """End the count, and add it to the training's."""
        if (counter := self._counter) is None:
            return 0
        self.close()
        hits = sum(cache.hits for cache in _caches(strategy)) - self._hits
        spent = counter.total + (hits and hits * self._encoding_flops(strategy))
        self.training_flops += spent
        return spent

    def _encoding_flops(self, strategy: Any) -> int:
        model, (cache, *_) = strategy.model, _caches(strategy)
        if "encoding flops" not in model.derived:
            image = torch.zeros(1, *cache.shape).to(next(model.parameters()))
            with model.evaluating(), FlopCounter() as counter:
                model.cached_features(image, Memo())
            model.derived["encoding flops"] = counter.total
        return model.derived["encoding flops"]

    def before_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._start, self._step_flops = self.training_flops, {}
        self._open(strategy)

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._take(strategy)
        self._open(strategy)

    def before_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._take(strategy)
        if len(strategy.mb_y) not in self._step_flops:
            self._open(strategy)

    def after_training_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        size, first = len(strategy.mb_y), strategy.clock.train_exp_iterations == 0
        if size in self._step_flops:
            self.training_flops += self._step_flops[size]
        elif spent := self._take(strategy):
            self._step_flops |= {} if first else {size: spent}
        if self.limit_flops is not None and self.training_flops - self._start >= self.limit_flops:
            strategy.stop_training()
        if strategy._stop_training or _ends_epoch(strategy):  # other plugins work between epochs
            self._open(strategy)

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._take(strategy)
        strategy._stop_training = False  # left set in the last epoch, it skips the next experience
        self._untested = True
        step = strategy.clock.train_exp_counter + 1
        self.publish(strategy, {"compute/training_flops": self.training_flops}, step)

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._resumes = self._counter is not None
        self._take(strategy)

    def before_eval_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if not self._untested:
            return
        self._untested, whole, memo, counts = False, strategy.mbatch, Memo(), []
        strategy.mbatch = [part[:1] for part in whole]
        for _ in range(2):
            if isinstance(strategy.model, Classifier):
                memo.task = next(p.memo.task for p in strategy.plugins if hasattr(p, "memo"))
                strategy.model.memo = memo
            with FlopCounter() as counter:
                strategy.forward()
            counts.append(counter.total)
        strategy.mbatch, self.inference_flops = whole, counts[1]
        self.training_flops += counts[0] - counts[1]  # work put off until the first prediction
        values = {f"compute/{n}": getattr(self, n) for n in ("training_flops", "inference_flops")}
        self.publish(strategy, values, strategy.clock.train_exp_counter)

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._resumes:
            self._open(strategy)


def _ends_epoch(strategy: Any) -> bool:
    return strategy.clock.train_epoch_iterations + 1 >= len(strategy.dataloader)


def _caches(strategy: Any) -> list[Any]:
    return [p.cache for p in strategy.plugins if hasattr(getattr(p, "cache", None), "hits")]
