"""One display of a sweep's progress and the time that it has left."""

from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from avalanche_realistic.experiments.sweep.jobs import Job, Outcome

_WHOLE_SWEEP = 1e9  # seconds: runs end too seldom for a speed that is taken over the last few


class Display:
    """A bar for the sweep and one for each running job, below a line for each job that has ended.

    :param total: The jobs that are expected.
    """

    def __init__(self, total: int) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            *(BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
            speed_estimate_period=_WHOLE_SWEEP,
        )
        self._total, self._ended = total, 0
        self._sweep = self.progress.add_task("All runs", total=total)
        self._bars: dict[Path, tuple[TaskID, float]] = {}

    def update(self, job: Job, share: float) -> None:
        """Show how far a running job has come."""
        known = self._bars.get(job.folder)
        bar = known[0] if known else self.progress.add_task(job.folder.name, total=1)
        self._bars[job.folder] = bar, share
        self.progress.update(bar, completed=share)
        self._update_sweep()

    def end(self, job: Job, outcome: Outcome) -> None:
        """Replace a job's bar with a line on how it ended."""
        self.progress.remove_task(self._bars.pop(job.folder)[0])
        self._ended += 1
        self._update_sweep()
        name = f"{'trial ' * job.is_trial}{job.folder.name}"
        self.console.print(f"{self._ended}/{self._total} {name} {outcome.text}")

    def _update_sweep(self) -> None:
        self._total = max(self._total, self._ended + len(self._bars))
        done = self._ended + sum(share for _, share in self._bars.values())
        self.progress.update(self._sweep, completed=done, total=self._total)
