"""Which samples a strategy reads while it trains."""

from typing import Any

from torch import Tensor

from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.evaluation.memory import find_holdings
from avalanche_realistic.evaluation.observer import Observer


class ReadWatcher(Observer):
    """Records every read that the online rule forbids, on one of our benchmarks.

    :param enforce: Raise an error after the first experience that breaks the rule.
    :ivar repeated: Evidence that samples of the current task were read more than once.
    :ivar outside: Evidence of reads of other tasks, or of test images, outside a charged buffer.
    """

    def __init__(self, benchmark: Benchmark, enforce: bool = False) -> None:
        super().__init__()
        self.enforce = enforce
        self.repeated: list[str] = []
        self.outside: list[str] = []
        streams = benchmark.task_images
        self._tasks = {
            (s, t): images for s in ("train", "test") for t, images in enumerate(streams[s])
        }
        self._before: dict[Any, Tensor] = {}

    def _reads(self) -> dict[Any, Tensor]:
        return {key: images.reads.clone() for key, images in self._tasks.items()}

    def before_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._before, self._buffered = self._reads(), find_holdings(strategy).holdings.counted

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._paused = self._reads()

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        for key, reads in self._reads().items() if self._before else ():
            self._before[key] += reads - self._paused[key]

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        now = strategy.experience.logging().current_experience
        for (stream, task), reads in self._reads().items():
            reads -= self._before[stream, task]
            if (stream, task) == ("train", now):
                if count := int((reads > 1).sum()):
                    most = int(reads.max())
                    self.repeated.append(f"task {now + 1}: {count} samples read up to {most} times")
                continue
            origin, rows = id(self._tasks[stream, task]), reads.nonzero()[:, 0].tolist()
            is_old = stream == "train" and task < now
            if count := sum(not is_old or (origin, row) not in self._buffered for row in rows):
                self.outside.append(
                    f"task {now + 1} read {count} {stream} images of task {task + 1}"
                )
        self._before = {}
        if self.enforce and (broken := self.repeated + self.outside):
            raise ValueError(f"This run is not online: {'; '.join(broken)}. Drop --online.")
