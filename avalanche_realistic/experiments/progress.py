"""Progress bars for a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from avalanche_realistic.benchmarks.scenario import TaskImages


class Bars:
    """One bar for the tasks, and one for the images that the current phase has read."""

    def __init__(self, title: str, tasks: int, done: int, console: Console) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self.progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._tasks = self.progress.add_task(title, total=tasks, completed=done)

    def advance(self, message: str) -> None:
        self.progress.advance(self._tasks)
        self.progress.console.print(message, markup=False, highlight=False)

    @contextmanager
    def phase(self, name: str, tasks: list[TaskImages], passes: int = 1) -> Iterator[None]:
        """Follow the reads of the data, which shows progress however a method makes its passes."""

        def reads() -> int:
            return sum(int(task.reads.numpy().sum()) for task in tasks)

        def follow() -> None:
            while not ended.wait(0.25):
                done = reads() - start
                self.progress.update(bar, completed=done, total=max(total, done))

        start, total, ended = reads(), passes * sum(map(len, tasks)), Event()
        bar = self.progress.add_task(name, total=total)
        follower = Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
            self.progress.remove_task(bar)
