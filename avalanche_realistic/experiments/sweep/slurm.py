"""Queueing a sweep's jobs on Slurm, through submitit."""

import getpass
import math
import re
import subprocess
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import submitit
from filelock import FileLock

from avalanche_realistic.experiments.folder import read_json, write_json
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.experiments.sweep.jobs import Job, Stages
from avalanche_realistic.experiments.sweep.reading import Sweep
from avalanche_realistic.experiments.sweep.search import Search

Work = Callable[[str | None], None]  # takes the device
_LARGEST_ARRAY = 1000  # a cluster's default MaxArraySize is 1001
_GPU_KEYS = ("gres", "gpus", "gpus_per_node", "gpus_per_task", "num_gpus")


def minutes(time: object) -> int:
    """Read a time limit in any of sbatch's forms. submitit can requeue only with minutes.

    >>> [minutes(time) for time in (90, "90", "1:30", "12:00:00", "2-12", "1-0:30", "1-00:00:01")]
    [90, 90, 2, 720, 3600, 1470, 1441]
    """
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time).strip())
    parts = [int(part) for part in match[2].split(":")] if match else []
    days = match and match[1]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(map(math.prod, zip(parts, units, strict=False)))
    if not seconds:
        raise ValueError(f"Slurm's time is minutes, H:M:S or D-H:M:S, and above 0, not {time!r}.")
    return math.ceil(seconds / 60)


def parameters(written: Plain, runs: Iterable[Settings]) -> tuple[Plain, bool]:
    """Fill in the resources that a sweep leaves open, and tell whether a GPU is among them."""
    chosen = {key: value for key, value in written.items() if value is not None}
    extra = {k.replace("-", "_"): v for k, v in chosen.pop("additional_parameters", {}).items()}
    if "gpus" in chosen:  # sbatch has this flag, but submitit has no name for it
        extra["gpus"] = chosen.pop("gpus")
    chosen["time"] = minutes(extra.pop("time", chosen.get("time", 24 * 60)))
    asked, runs = chosen | extra, list(runs)
    if not asked.keys() & set(_GPU_KEYS) and any(run.device != "cpu" for run in runs):
        chosen["gres"] = asked["gres"] = "gpu:1"
    if not asked.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        chosen["cpus_per_task"] = max(4, *((run.threads or 1) + (run.workers or 0) for run in runs))
    if not asked.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
        chosen["mem"] = "32G"
    counts = (asked.get(key) for key in _GPU_KEYS[1:])
    has_gpu = "gpu" in str(asked.get("gres")) or any(n not in (None, 0, "0") for n in counts)
    chosen = {k: v for k, v in chosen.items() if v or k not in _GPU_KEYS}
    extra = {k: v for k, v in extra.items() if v or k not in _GPU_KEYS}
    return {"job_name": "avalanche-realistic", **chosen, "additional_parameters": extra}, has_gpu


class Requeued(submitit.helpers.Checkpointable):
    """Work that submitit queues again when Slurm pre-empts it or its time is up. It resumes."""

    def __call__(self, work: Work, device: str | None) -> None:
        work(device)


def _run(job: Job, device: str | None) -> None:
    if (outcome := job.on(device).execute()).failed:
        raise RuntimeError(f"{job.folder.name} {outcome.text}")  # so that Slurm shows a failure


def _choose(search: Search, device: str | None) -> None:
    for wave in search.trial_waves():
        for job in wave:
            if not job.is_settled:
                _run(job, device)


def _run_final(search: Search, index: int, device: str | None) -> None:
    is_complete = all(job.is_settled for wave in search.trial_waves() for job in wave)
    if not is_complete or search.winner is None:
        raise RuntimeError(f"The search {search.name} has no winner. Repeat the sweep to see why.")
    _run(search.finals()[index], device)


class _Queue:
    """Slurm's queue, with a record of which job does what, so that nothing is queued twice."""

    def __init__(self, folder: Path, chosen: Plain, device: str | None) -> None:
        self.folder, self.chosen, self.device = folder, chosen, device
        self.new: list[str] = []
        self._path = folder / "queued.json"
        recorded = read_json(self._path)["jobs"] if self._path.exists() else {}
        alive = _alive() if recorded else set()
        self.jobs: dict[str, str] = {key: job for key, job in recorded.items() if job in alive}

    def add(self, works: dict[str, Work], after: Iterable[str] = ()) -> None:
        """Queue the works whose names are not queued, to start when those named ``after`` end."""
        try:
            executor = submitit.SlurmExecutor(self.folder, max_num_timeout=100)
        except RuntimeError as error:
            raise ValueError(f"Slurm cannot be used here: {error}") from error
        executor.update_parameters(**self.chosen)
        if arrays := sorted({self.jobs[key].split("_")[0] for key in after if key in self.jobs}):
            conditions = [self.chosen.get("dependency"), ":".join(["afterany", *arrays])]
            executor.update_parameters(dependency=",".join(filter(None, conditions)))
        keys = [key for key in works if key not in self.jobs]
        for start in range(0, len(keys), _LARGEST_ARRAY):
            part = keys[start : start + _LARGEST_ARRAY]
            try:
                jobs = executor.map_array(
                    Requeued(), [works[key] for key in part], [self.device] * len(part)
                )
            except submitit.core.utils.FailedJobError as error:
                raise ValueError(f"Slurm refused the jobs: {error}") from error
            self.new += [job.job_id for job in jobs]
            self.jobs |= {key: job.job_id for key, job in zip(part, jobs, strict=True)}
            write_json(self._path, {"jobs": self.jobs})


def _alive() -> set[str]:
    """Ask for the ids of this user's waiting and running jobs, one for each element of an array."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i", "-u", getpass.getuser()]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise ValueError(f"squeue cannot tell which runs are queued: {answer.stderr.strip()}")
    return set(answer.stdout.split())


def submit(sweep: Sweep, stages: list[Stages], out: Path) -> tuple[list[str], int]:
    """Queue all that is neither finished nor queued. Final runs wait for their search's trials.

    Returns the new jobs' ids, and the number of jobs that were in the queue already.

    :param stages: From :meth:`Sweep.stages`.
    """
    chosen, has_gpu = parameters(sweep.slurm, [*sweep.runs, *(s.base for s in sweep.searches)])
    (folder := out / "slurm").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        # A job that was to get a GPU must fail without one, and not train on the CPU for days.
        queue = _Queue(folder, chosen, "cuda" if has_gpu else None)
        runs: dict[str, Work] = {job.folder.name: partial(_run, job) for job in stages[0].waiting}
        trials: dict[str, Work] = {}
        choices: dict[str, Work] = {}
        finals: dict[str, Work] = {}
        for search, stage in zip(sweep.searches, stages[1:], strict=True):
            if search.winner is not None:
                waiting = stage.waiting
                runs |= {f"{search.name} {j.settings.seed}": partial(_run, j) for j in waiting}
            elif stage.waiting:
                if search.name not in queue.jobs:  # or that job is making these trials itself
                    trials |= {job.folder.name: partial(_run, job) for job in stage.waiting}
                if search.is_adaptive:
                    choices[search.name] = partial(_choose, search)
                for index, seed in enumerate(search.seeds):
                    finals[f"{search.name} {seed}"] = partial(_run_final, search, index)
        queue.add(trials)
        queue.add(runs)
        queue.add(choices, after=trials)
        queue.add(finals, after=[*trials, *choices])
    return queue.new, len(queue.jobs) - len(queue.new)
