"""Differences from a chosen method, and from published scores."""

import math
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from avalanche_realistic.experiments.report.groups import Group, Study
from avalanche_realistic.experiments.settings import name_of


class Difference(NamedTuple):
    """A mean difference over pairs of runs that share a seed, and so their tasks.

    :param margin: Half the width of its 95% confidence interval, by Student's t.
    """

    mean: float
    margin: float | None
    pairs: int


def paired_difference(ours: dict[int, float], theirs: dict[int, float]) -> Difference | None:
    """Compare two methods' scores by seed. Seeds that only one of them has are left out."""
    gaps = [score - theirs[seed] for seed, score in ours.items() if seed in theirs]
    if (count := len(gaps)) < 2:
        return Difference(gaps[0], None, 1) if gaps else None
    margin = float(stdtrit(count - 1, 0.975)) * stdev(gaps) / math.sqrt(count)
    return Difference(fmean(gaps), margin, count)


def is_called(group: Group, name: str) -> bool:
    """Tell whether this is the group's label or method, or its whole name in the report."""
    return name in (group.name, name_of(group.settings))


def pairs(study: Study, baseline: str) -> Iterator[tuple[Group, Group]]:
    """Give each group with the baseline on the same tasks, under its own budget if there is one."""
    for groups in study.by_setting().values():
        bases = [group for group in groups if is_called(group, baseline)]
        for group in groups:
            budget = group.settings["memory_budget"]
            equals = [base for base in bases if base.settings["memory_budget"] == budget]
            if not is_called(group, baseline):
                yield from ((group, base) for base in equals or bases)


class Reproduction(NamedTuple):
    """One published score, and the runs that followed its protocol.

    :param measure: ``last`` or ``average``.
    """

    study: Study
    group: Group
    measure: str
    published: float
    ours: float


def reproductions(studies: list[Study]) -> list[Reproduction]:
    """List every published score that has been rerun."""
    return [
        Reproduction(study, group, measure, published, ours)
        for study in studies
        for group in study.groups
        for measure in ("last", "average")
        if (published := group.published.get(f"{measure}_accuracy")) is not None
        and (ours := group.mean(f"{measure}_accuracy")) is not None
    ]
