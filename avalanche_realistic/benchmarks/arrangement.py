"""From the chosen images to the tasks of each stream, in every setting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_realistic.benchmarks import streams
from avalanche_realistic.benchmarks.assignment import SETTINGS, assign_classes
from avalanche_realistic.benchmarks.pixels import Size
from avalanche_realistic.benchmarks.selection import ClassImages, Selection, draw_class, samples_of
from avalanche_realistic.benchmarks.similarity import mean_feature, regroup
from avalanche_realistic.benchmarks.streams import Tasks
from avalanche_realistic.benchmarks.task_images import TaskImages
from avalanche_realistic.messages import require_at_least, require_one_of

_GROUPING = ("first_task", "task_sizes", "assignment")
# The options that would have no effect, or no meaning, in a kind of stream.
_REFUSED = {
    "domain_incremental": (*_GROUPING, "permuted", "repeats"),
    "blurry": (*_GROUPING, "permuted", "full_first_task", "task_aware"),
    "permuted": (*_GROUPING, "repeats"),
    "repeats": ("task_aware",),
}


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """The arguments of :func:`make_benchmark` that decide which image arrives when."""

    setting: str
    n_experiences: int | None
    seed: int
    class_order: int | str | Sequence[int] | None
    first_task: int | None
    task_sizes: Sequence[int] | None
    assignment: str | None
    groups: Sequence[str | int] | None
    class_features: Callable[[Tensor], Tensor] | None
    permuted: bool
    disjoint: float = 0.5
    blurry: float = 0.1
    imbalance: float | None
    tail: str
    repeats: int
    task_aware: bool
    shots: int | None
    full_first_task: bool
    validation: float

    def __post_init__(self) -> None:
        require_one_of("setting", self.setting, SETTINGS)
        require_one_of("tail", self.tail, ("shuffled", "ordered"))
        require_at_least(1, shots=self.shots)
        require_at_least(0, repeats=self.repeats)
        if not 0 <= self.validation < 1:
            raise ValueError(f"validation is a share from 0 to below 1, not {self.validation}.")
        for name, share in (("disjoint", self.disjoint), ("blurry", self.blurry)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} is a share from 0 to 1, not {share}.")
            if self.setting != "blurry" and share != getattr(Arrangement, name):
                raise ValueError(
                    f"{name}={share} needs the setting 'blurry', not {self.setting!r}."
                )
        if self.imbalance is not None and not 0 < self.imbalance <= 1:
            raise ValueError(
                f"imbalance is the last class's share of the first one's images, above 0 and up "
                f"to 1, not {self.imbalance}. For a ratio of 100, give 0.01."
            )
        if self.tail == "ordered" and self.imbalance is None:
            raise ValueError("tail='ordered' needs an imbalance, such as imbalance=0.01.")
        for kind, options in _REFUSED.items():
            applies = self.setting == kind if kind in SETTINGS else getattr(self, kind)
            if applies and (given := [option for option in options if getattr(self, option)]):
                raise ValueError(f"A stream with {kind} cannot take {given[0]}. Leave one out.")

    @property
    def by_domain(self) -> bool:
        """Whether each task is a domain."""
        return self.setting == "domain_incremental"

    @property
    def _order(self) -> int | str | Sequence[int] | None:
        return (
            "natural" if self.class_order is None and self.tail == "ordered" else self.class_order
        )

    def arrange(
        self, chosen: Selection, size: Size
    ) -> tuple[dict[str, Tasks], dict[str, list[int]] | None]:
        """Return the tasks of each stream and, if it is long-tailed, its groups of classes."""
        names, splits = chosen.names, dict(chosen.splits)
        if untrained := set(range(len(names))) - {c.label for c in splits["train"]}:
            raise ValueError(
                f"The class {names[min(untrained)]!r} has no training image in the domains "
                f"{chosen.domains}. Add a domain that has it."
            )
        homes = self._homes(chosen, size)
        train, held = [], []
        for c in splits["train"]:
            is_first = c.domain == chosen.domains[0] if self.by_domain else c.label in homes[0]
            shots = None if self.full_first_task and is_first else self.shots
            kept, valid = draw_class(c, names[c.label], self.validation, shots, self.seed)
            train.append(kept)
            held.append(valid)
        class_groups = None
        if self.imbalance is not None:
            arrivals = list(dict.fromkeys(label for home in homes for label in home))
            ranks = [arrivals.index(c) if self.tail == "ordered" else c for c in range(len(names))]
            train = streams.long_tail(train, ranks, self.imbalance)
            class_groups = streams.frequency_groups(train, ranks)
        splits |= {"train": train, "valid": held if self.validation else splits["valid"]}
        if not splits["valid"]:
            del splits["valid"]
        if self.by_domain:
            return self._by_domain(splits, chosen.domains), class_groups
        return self._by_class(splits, homes, chosen.origins), class_groups

    def _homes(self, chosen: Selection, size: Size) -> list[list[int]]:
        """Give each class a task. Blurry streams take only the order and the number of tasks."""
        if self.by_domain:
            return [list(range(len(chosen.names)))]
        tasks = assign_classes(
            chosen.origins,
            "category_randomized" if self.setting == "blurry" else self.setting,
            n_experiences=1 if self.permuted else self.n_experiences,
            order=self.seed if self._order is None else self._order,
            first_task=self.first_task,
            task_sizes=self.task_sizes,
        )
        if self.permuted:
            require_at_least(1, n_experiences=self.n_experiences)
            return [sorted(tasks[0])] * (self.n_experiences or 10)
        if self.assignment is None:
            return tasks
        if self.setting != "category_randomized" and len(chosen.source_names) > 1:
            raise ValueError("An assignment mixes sources, so it needs category_randomized.")
        each = (TaskImages(samples_of([c]), size) for c in chosen.splits["train"])
        means = (mean_feature(images, self.class_features) for images in each)
        return regroup(tasks, self.assignment, self.groups or torch.stack(list(means)))

    def _by_class(
        self, splits: dict[str, list[ClassImages]], homes: list[list[int]], origins: list[int]
    ) -> dict[str, Tasks]:
        def tasks_of(part: str, classes: list[list[int]]) -> Tasks:
            found = {c.label: c for c in splits[part]}
            return [samples_of([found[c] for c in task if c in found]) for task in classes]

        if self.setting == "blurry":
            samples = sorted(samples_of(splits["train"]), key=lambda s: (origins[s.label], s.row))
            order = None if self._order is None else [c for home in homes for c in home]
            shares = self.disjoint, self.blurry
            train = streams.si_blurry(samples, len(origins), len(homes), *shares, self.seed, order)
        else:
            train = tasks_of("train", homes)
        if self.repeats:
            train = streams.repeat_classes(train, self.repeats, self.seed, self.setting == "blurry")
        tested = homes if self.permuted else streams.first_appearances(train)
        return {part: train if part == "train" else tasks_of(part, tested) for part in splits}

    def _by_domain(
        self, splits: dict[str, list[ClassImages]], domains: list[str]
    ) -> dict[str, Tasks]:
        if len(domains) < 2:
            raise ValueError(
                f"domain_incremental needs at least two domains, but found only {domains[0]}. "
                "Give several sources, <domain>/<class>/ folders, or a list with a domain column."
            )
        if self.n_experiences not in (None, len(domains)):
            raise ValueError(
                f"n_experiences is {self.n_experiences}, but there is one task for each of the "
                f"domains {domains}. Leave n_experiences out."
            )
        tasks = {}
        for part, classes in splits.items():
            if all(c.domain in domains for c in classes):
                tasks[part] = [samples_of([c for c in classes if c.domain == d]) for d in domains]
            elif self.task_aware:
                raise ValueError(f"The {part} images are of no task's domain, so none has a task.")
            else:  # domains that are never trained on are one set for all tasks
                tasks[part] = [samples_of(classes)]
        return tasks
