"""Many runs from one file: here, or as a Slurm array."""

import multiprocessing
import re
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import submitit

from avalanche_realistic.experiments import recipes
from avalanche_realistic.experiments.folder import check_identity, identity_digest
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.messages import require_one_of

_AXES = {"data": "data", "settings": "setting", "budgets": "memory_budget", "seeds": "seed"}
_MOST_RUNS = 10_000


def read_sweep(name_or_path: str, out: Path, **given: Any) -> tuple[list[Settings], dict[str, Any]]:
    """Every run of a sweep, checked, and its Slurm parameters.

    :param given: Settings for all runs, above the file's.
    """
    sweep = recipes.read_named("sweeps", name_or_path)
    for key in sweep:
        require_one_of("key of a sweep", key, ("common", "methods", "slurm", *_AXES))
    axes = {_AXES[key]: sweep[key] for key in _AXES if key in sweep and _AXES[key] not in given}
    for key, listed in {"methods": sweep.get("methods"), **axes}.items():
        if not isinstance(listed, list) or not listed:
            raise ValueError(f"A sweep needs a list of {key}, such as [a, b], but has {listed!r}.")
    if (count := len(sweep["methods"]) * prod(map(len, axes.values()))) > _MOST_RUNS:
        raise ValueError(f"This sweep has {count:,} runs, over the limit of {_MOST_RUNS:,}.")

    runs = {}
    for entry, *point in product(sweep["methods"], *axes.values()):
        if not isinstance(entry, dict):
            entry = {"recipe" if entry in recipes.shipped("recipes") else "method": entry}
        values: dict[str, Any] = {}
        for layer in (sweep.get("common") or {}, entry, dict(zip(axes, point, strict=True)), given):
            values = recipes.merge(values, recipes.as_settings(layer))
        settings = recipes.resolve(**values)
        words = re.sub(r"[^a-z0-9]+", "-", settings.name.lower())[:40].strip("-")
        folder = out.resolve() / f"{words}-seed{settings.seed}-{identity_digest(settings)}"
        runs[folder] = replace(settings, out=str(folder))
    return list(runs.values()), sweep.get("slurm") or {}


def is_finished(settings: Settings) -> bool:
    if finished := Path(str(settings.out), "result.json").exists():
        check_identity(settings)
    return finished


class Job(submitit.helpers.Checkpointable):
    """One run. When Slurm pre-empts it, submitit queues it again, and it resumes."""

    def __call__(self, settings: Settings) -> str | None:
        """Returns the error that ended the run, if one did."""
        from avalanche_realistic.experiments.run import run

        log = Path(str(settings.out), "error.txt")
        try:
            run(settings)
        except Exception as error:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(traceback.format_exc(), encoding="utf-8")
            return str(error) or repr(error)
        log.unlink(missing_ok=True)
        return None


def run_here(runs: list[Settings]) -> Iterator[tuple[Settings, str | None]]:
    """Each run with its error. They share a worker process, which is replaced if it dies."""
    pending = list(runs)
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            while pending:
                settings = pending.pop(0)
                try:
                    yield settings, pool.submit(Job(), settings).result()
                except BrokenProcessPool:
                    yield settings, "Its process was killed, perhaps for lack of memory."
                    break


def submit(runs: list[Settings], out: Path, slurm: dict[str, Any]) -> list[str]:
    """Queue the runs as one Slurm array, and return the jobs' ids.

    :param slurm: submitit's Slurm parameters, such as ``partition`` or ``time`` in minutes.
    """
    try:
        executor = submitit.SlurmExecutor(out / "slurm", max_num_timeout=100)
    except RuntimeError as error:
        raise ValueError(f"Slurm cannot be used here: {error}") from error
    executor.update_parameters(**{"job_name": "avalanche-realistic", "time": 24 * 60, **slurm})
    return [job.job_id for job in executor.map_array(Job(), runs)]
