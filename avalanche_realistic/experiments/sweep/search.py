"""Choosing one method's settings on validation images, and then running all of its seeds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from filelock import FileLock

from avalanche_realistic.experiments import recipes
from avalanche_realistic.experiments.folder import LOST, TRIALS, read_json, write_json
from avalanche_realistic.experiments.settings import Plain, Settings, nested
from avalanche_realistic.experiments.sweep.jobs import Job, placed
from avalanche_realistic.experiments.sweep.space import Sampler, Space
from avalanche_realistic.messages import require_at_least

_VALIDATION = 0.2
_FIRST_CUT = 2  # forgetting shows only from the second task on
# These say what is being measured, so no search may choose them.
_FIXED = (
    "method data setting experiences stop_after per_class benchmark seed memory_budget "
    "compute_budget evaluate evaluate_every evaluate_on label out"
).split()


@dataclass
class Tuning:
    """How a search is carried out.

    :param validation: The share of each class's training images that trials are scored on.
        With 0, they are scored on the validation images that came with the data.
    :param goal: The score that decides.
    :param tasks: Trials learn only the first so many tasks.
    :param trials: The most combinations to try. By default, the whole grid.
    :param sampler: The Optuna sampler that proposes them, where they are fewer than the grid.
    :param stop_early: Drop the worse half of the trials after so many tasks (``true`` means 2),
        and again each time that the number of tasks has doubled.
    """

    validation: float | None = None
    goal: Literal["last_accuracy", "average_accuracy", "anytime_accuracy"] = "last_accuracy"
    tasks: int | None = None
    trials: int | None = None
    sampler: Sampler = "tpe"
    stop_early: bool | int = False


@dataclass
class Search:
    """The trials and the final runs of one method on one stream under one budget.

    :param values: The settings that all of them share, as :func:`recipes.resolve` takes them.
    :param seeds: Those of the final runs. Trials use the first.
    :param out: The sweep's folder.
    """

    values: Plain
    space: Space
    tuning: Tuning
    seeds: list[int]
    out: Path

    def __post_init__(self) -> None:
        tuning = self.tuning
        require_at_least(1, tasks=tuning.tasks, trials=tuning.trials)
        require_at_least(0, stop_early=tuning.stop_early)
        if tuning.validation is not None and not 0 <= tuning.validation < 1:
            raise ValueError(f"validation is a share from 0 to below 1, not {tuning.validation}.")
        if fixed := [key for key in self.space.dimensions if key.split(".")[0] in _FIXED]:
            raise ValueError(f"{fixed[0]} belongs to the experiment, so it cannot be searched.")
        if self.trials == math.inf:
            raise ValueError(
                "A search over a range needs a budget, such as `tuning: {trials: 20}`."
            )
        if self.trials < self.space.size and find_spec("optuna") is None:
            raise ValueError(
                "A search that samples its trials needs Optuna: "
                "pip install 'avalanche-realistic[search]'. A whole grid needs nothing more."
            )
        self.base = recipes.resolve(**recipes.merge(self.values, {"seed": 0}))
        if tuning.goal == "anytime_accuracy" and not self.base.evaluate_every:
            raise ValueError("To search for anytime accuracy, set evaluate_every.")
        self.name = Path(str(placed(self.base, self.out).out)).name.replace("-seed0-", "-")
        self.winner: Plain | None = None
        self._jobs: dict[str, Job] = {}

    @property
    def trials(self) -> float:
        """The number of combinations that will be tried."""
        return min(self.space.size, self.tuning.trials or math.inf)

    @property
    def is_adaptive(self) -> bool:
        """Whether some trials depend on the scores of others."""
        return bool(self.tuning.stop_early) or self.trials < self.space.size

    def settings(self, point: Plain, **changes: object) -> Settings:
        """Resolve the shared settings with the values of one combination."""
        values = recipes.merge(self.values, recipes.as_settings(nested(point)))
        return recipes.resolve(**recipes.merge(values, changes))

    def _trial(self, point: Plain, tasks: int | None) -> Job:
        if (key := repr((point, tasks))) not in self._jobs:
            goal = self.tuning.goal
            if (share := self.tuning.validation) is None:
                share = self.base.benchmark.get("validation") or _VALIDATION
            settings = self.settings(
                point,
                seed=self.seeds[0],
                benchmark={"validation": share},
                evaluate_on="valid",
                evaluate="each" if goal == "average_accuracy" else "final",
                evaluate_every=self.base.evaluate_every if goal == "anytime_accuracy" else None,
                stop_after=tasks,
                reference=None,
                count_flops=False,
            )
            self._jobs[key] = Job(placed(settings, self.out / TRIALS), is_trial=True)
        return self._jobs[key]

    def _final(self, point: Plain, seed: int) -> Job:
        # Only a schedule that watches validation images keeps them out of the final training.
        held_out = self.base.benchmark.get("validation") and not self.base.schedule.get(
            "validation"
        )
        whole = {"validation": 0.0} if held_out else {}
        settings = self.settings(point, seed=seed, evaluate_on="test", benchmark=whole)
        return Job(placed(settings, self.out))

    def _outcome(self, point: Plain, tasks: int | None) -> Plain:
        folder = self._trial(point, tasks).folder
        entry = {"values": point, "folder": folder.name}
        if (folder / LOST).exists():
            return entry | {"score": None, "lost": read_json(folder / LOST)["reason"], "tasks": 0}
        result = read_json(folder / "result.json")
        if result[self.tuning.goal] is None:
            raise ValueError(f"{folder} has no {self.tuning.goal}. Lower evaluate_every.")
        learned = len(result["accuracy_after_task"])
        is_whole = learned == len(result["task_classes"])
        return entry | {"score": result[self.tuning.goal], "tasks": learned, "whole": is_whole}

    def trial_waves(self) -> Iterator[list[Job]]:
        """Give the trials in waves, each once the last is settled, and then record the winner."""
        tuning, last = self.tuning, self.tuning.tasks or self.base.stop_after
        cut = _FIRST_CUT if tuning.stop_early is True else tuning.stop_early
        tasks = min(cut, last or cut) if cut else last
        proposals = iter([self.space.grid()]) if self.trials == self.space.size else None
        points: list[Plain] = []
        for wave in proposals or self.space.sample(
            int(self.trials), tuning.sampler, lambda point: self._outcome(point, tasks)["score"]
        ):
            points += wave
            yield [self._trial(point, tasks) for point in wave]
        outcomes = {repr(point): self._outcome(point, tasks) for point in points}
        ranked = _ranked(list(outcomes.values()))
        while cut and tasks and ranked and tasks != last and not ranked[0]["whole"]:
            if len(kept := [o["values"] for o in ranked[: math.ceil(len(ranked) / 2)]]) == 1:
                break
            before, tasks = tasks, min(2 * tasks, last or 2 * tasks)
            yield [
                replace(self._trial(point, tasks), continues=self._trial(point, before).folder)
                for point in kept
            ]
            outcomes |= {repr(point): self._outcome(point, tasks) for point in kept}
            survivors = _ranked([outcomes[repr(point)] for point in kept])
            ranked = survivors or ranked[len(kept) :]  # the dropped return if all others diverge
            tasks = tasks if survivors else before
        self.winner = ranked[0]["values"] if ranked else None
        self._conclude(list(outcomes.values()))

    def finals(self) -> list[Job]:
        """List the winner's run for each seed. There are none if every trial lost."""
        return [] if self.winner is None else [self._final(self.winner, s) for s in self.seeds]

    def waves(self) -> Iterator[list[Job]]:
        """Give the waves of trials, and then the final runs."""
        yield from self.trial_waves()
        yield self.finals()

    def _conclude(self, outcomes: list[Plain]) -> None:
        """Write the record that reports read, and free the disk of the trials' checkpoints."""
        path = self.out / TRIALS / f"search-{self.name}.json"
        finals = [job.folder.name for job in self.finals()]
        with FileLock(path.with_name(".lock")):
            earlier = read_json(path) if path.exists() else {"chosen": {}}
            record = {
                "name": self.base.name,
                "data": self.base.data,
                "setting": self.base.setting,
                "memory_budget": self.base.memory_budget,
                "goal": self.tuning.goal,
                "trials": outcomes,
                "winner": self.winner,
                "edges": self.space.edges(self.winner) if self.winner else [],
                # Every final run so far. A wider search may since have overturned its values.
                "chosen": earlier["chosen"] | dict.fromkeys(finals, self.winner),
            }
            write_json(path, record)
        for job in self._jobs.values():
            for checkpoint in job.folder.glob("*.safetensors"):
                checkpoint.unlink(missing_ok=True)


def _ranked(outcomes: list[Plain]) -> list[Plain]:
    """Order the trials that have a score from best to worst. The earlier wins a tie."""
    return sorted((o for o in outcomes if o["score"] is not None), key=lambda o: -o["score"])
