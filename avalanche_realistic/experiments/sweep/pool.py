"""Running a sweep's jobs on this machine, each in a process of its own."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from threading import Thread

import torch

from avalanche_realistic.experiments.sweep.jobs import Job, Outcome, Stages
from avalanche_realistic.experiments.workers import context


def _work(job: Job, pipe: Connection, environment: dict[str, str]) -> None:
    def end_with_the_sweep() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    Thread(target=end_with_the_sweep, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C, and ends its jobs
    os.environ.clear()
    os.environ.update(environment)
    if (job.settings.device or "").startswith("cuda:") and torch.cuda.is_available():
        torch.cuda.set_device(job.settings.device)
    pipe.send(job.execute(pipe.send))


@dataclass
class _Running:
    job: Job
    stages: Stages
    slot: int
    process: BaseProcess
    is_alone: bool
    outcome: Outcome | None = None


class Pool:
    """Keeps so many jobs running, with the cores and the GPUs divided among them.

    A job that dies for lack of memory beside others gets a second chance at the end, alone.

    :param on_progress: Is told a running job, and the share of it that is done.
    """

    def __init__(self, size: int, on_progress: Callable[[Job, float], None]) -> None:
        self.size, self.on_progress = size, on_progress
        self._threads, self._cards = torch.get_num_threads(), torch.cuda.device_count()
        self._running: dict[Connection, _Running] = {}

    def _start(self, job: Job, stages: Stages, sharers: int) -> None:
        slot = min(set(range(self.size)) - {other.slot for other in self._running.values()})
        device = f"cuda:{slot % self._cards}" if self._cards else None
        ours, theirs = context().Pipe(duplex=False)
        arguments = job.on(device, max(1, self._threads // sharers)), theirs, dict(os.environ)
        process = context().Process(target=_work, args=arguments)
        process.start()
        theirs.close()
        self._running[ours] = _Running(job, stages, slot, process, is_alone=sharers == 1)
        self.on_progress(job, 0.0)

    def _ended(self) -> Iterator[tuple[_Running, Outcome]]:
        """Wait for news from any job, and give those whose processes have ended."""
        sentinels = {running.process.sentinel: pipe for pipe, running in self._running.items()}
        ready = wait([*self._running, *sentinels])
        for sentinel, pipe in sentinels.items():
            running = self._running[pipe]
            try:
                while pipe.poll():
                    if isinstance(message := pipe.recv(), Outcome):
                        running.outcome = message
                    else:
                        self.on_progress(running.job, message)
            except EOFError:
                ready.append(sentinel)
            if sentinel in ready:
                running.process.join()
                self._running.pop(pipe)
                pipe.close()
                yield running, running.outcome or _death(running)

    def run(self, all_stages: list[Stages]) -> Generator[tuple[Job, Outcome], None, None]:
        """Run every job, those of later waves included, and give each as it ends."""
        queue = deque((job, stages) for stages in all_stages for job in stages.waiting)
        alone: deque[tuple[Job, Stages]] = deque()
        try:
            while queue or alone or self._running:
                while queue and len(self._running) < self.size:
                    job, stages = queue[0]
                    if any(job.folder == other.job.folder for other in self._running.values()):
                        break  # a search has chosen a run that the sweep has anyway
                    self._start(*queue.popleft(), sharers=self.size)
                if not self._running:
                    self._start(*alone.popleft(), sharers=1)
                for running, outcome in self._ended():
                    if outcome.lacked_memory and not running.is_alone:
                        alone.append((running.job, running.stages))
                        self.on_progress(running.job, 0.0)
                        continue
                    yield running.job, outcome
                    queue.extend((job, running.stages) for job in running.stages.advance())
        finally:
            for running in self._running.values():
                running.process.kill()
                running.process.join()


def _death(running: _Running) -> Outcome:
    code = running.process.exitcode or 0
    if code >= 0:
        return running.job.fail(f"Its process ended early, with the exit code {code}.")
    reason = f"Its process was killed by {signal.Signals(-code).name}, perhaps for lack of memory."
    return running.job.fail(reason)._replace(lacked_memory=True)
