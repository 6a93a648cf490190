"""Streams that are less tidy than balanced tasks of disjoint classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np
import torch

from avalanche_realistic.benchmarks.selection import ClassImages, Sample

Tasks = list[list[Sample]]


def long_tail(
    classes: Sequence[ClassImages], ranks: Sequence[int], ratio: float
) -> list[ClassImages]:
    """Thin the classes out as Liu et al. do (ECCV 2022, arXiv:2210.00266), in each domain.

    Of C classes, that of rank i keeps ⌊n · ratio^(i / (C - 1))⌋ images, where n is the size of
    the first. It keeps at least one. As in the paper's code, seed 0 chooses them for every run.

    :param classes: They come in the order of their ids.
    :param ranks: The rank of each class id.
    """
    first = {c.domain: len(c.indices) for c in sorted(classes, key=lambda c: -ranks[c.label])}
    random, thinned = np.random.RandomState(0), []
    for c in classes:
        share = ratio ** (ranks[c.label] / max(len(ranks) - 1, 1))
        count = max(1, math.floor(first[c.domain] * share + 1e-9))
        thinned.append(c._replace(indices=sorted(random.permutation(c.indices)[:count].tolist())))
    return thinned


def frequency_groups(classes: Sequence[ClassImages], ranks: Sequence[int]) -> dict[str, list[int]]:
    """Cut the class ids into thirds, from the most training images to the fewest."""
    counts = Counter[int]()
    for c in classes:
        counts[c.label] += len(c.indices)
    order = sorted(counts, key=lambda label: (-counts[label], ranks[label]))
    thirds = (sorted(third.tolist()) for third in np.array_split(np.array(order), 3))
    return dict(zip(("head", "middle", "tail"), thirds, strict=True))


def _cut(count: int, parts: int, generator: torch.Generator) -> list[tuple[int, int]]:
    """Cut ``range(count)`` at random places into parts, which may be empty."""
    places = torch.randint(count, (parts - 1,), generator=generator).tolist() if count else []
    return list(pairwise([0, *sorted(places or [0] * (parts - 1)), count]))


def _shuffled(samples: Sequence[Sample], generator: torch.Generator) -> list[Sample]:
    return [samples[i] for i in torch.randperm(len(samples), generator=generator).tolist()]


def si_blurry(
    samples: Sequence[Sample],
    n_classes: int,
    n_tasks: int,
    disjoint: float,
    blurry: float,
    seed: int,
    order: Sequence[int] | None = None,
) -> Tasks:
    """Draw a Si-Blurry stream (Moon et al., ICCV 2023, arXiv:2308.09303).

    Each class gets a home task at random. Disjoint classes stay there, while some images of the
    others move to any task. Methods cannot learn from an empty task, so where the draw leaves
    one, it takes a class from the task that has the most.

    :param samples: They come in the data set's order, which decides the ones that move.
    :param disjoint: The share of classes that are disjoint, rounded down to a multiple of tasks.
    :param blurry: The share of the other classes' images that may move.
    :param order: The classes in an order of the caller's, in place of the drawn one.
    """
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randperm(n_classes, generator=generator).tolist()
    order = list(order or drawn)
    n_disjoint = math.floor(n_classes * Fraction(str(disjoint))) // n_tasks * n_tasks
    homes: list[list[int]] = [[] for _ in range(n_tasks)]
    for group in (order[:n_disjoint], order[n_disjoint:]):
        for home, (start, stop) in zip(homes, _cut(len(group), n_tasks, generator), strict=True):
            home += group[start:stop]
    for home in homes:
        if not home:
            home.append(max(homes, key=len).pop())

    home_of = {label: task for task, home in enumerate(homes) for label in home}
    is_disjoint = set(order[:n_disjoint]).__contains__
    fixed: Tasks = [[] for _ in homes]
    loose: Tasks = [[] for _ in homes]
    for sample in samples:
        (fixed if is_disjoint(sample.label) else loose)[home_of[sample.label]].append(sample)

    moving = math.floor(sum(map(len, loose)) * Fraction(str(blurry)))
    quotas = _cut(moving, n_tasks, generator)
    pool = []
    for own, (start, stop) in zip(loose, quotas, strict=True):
        pool += own[: stop - start]
        del own[: stop - start]
    pool = _shuffled(pool, generator)
    for own, (start, stop) in zip(loose, quotas, strict=True):
        own += pool[start:stop]
    for task in range(n_tasks):
        if not fixed[task] and not loose[task]:  # it gave all that it had, and the pool ran dry
            donor = max(range(n_tasks), key=lambda t: len(loose[t]) - (not fixed[t]))
            loose[task].append(loose[donor].pop())
    return [_shuffled(first + rest, generator) for first, rest in zip(fixed, loose, strict=True)]


def repeat_classes(tasks: Tasks, repeats: int, seed: int, shuffle: bool) -> Tasks:
    """Let each class return in up to ``repeats`` later tasks, with equal shares of its images.

    No image is added or used twice. A class returns less often if it has too few images, or too
    few tasks follow the one that holds most of it.

    :param shuffle: Store each task in a random order, rather than class by class.
    """
    random = np.random.RandomState([seed, repeats])
    held: dict[int, Tasks] = defaultdict(lambda: [[] for _ in tasks])
    for task, samples in enumerate(tasks):
        for sample in samples:
            held[sample.label][task].append(sample)
    for parts in held.values():
        home = max(range(len(tasks)), key=lambda task: len(parts[task]))
        own, parts[home] = parts[home], []
        later = random.permutation(range(home + 1, len(tasks)))[: min(repeats, len(own) - 1)]
        shares = np.array_split(random.permutation(len(own)), 1 + len(later))
        for task, rows in zip([home, *later], shares, strict=True):
            parts[task] += [own[row] for row in sorted(rows)]
    result = [[s for parts in held.values() for s in parts[task]] for task in range(len(tasks))]
    return [[own[i] for i in random.permutation(len(own))] for own in result] if shuffle else result


def first_appearances(tasks: Tasks) -> list[list[int]]:
    """Return the classes that each task is the first to show."""
    first: dict[int, int] = {}
    for task, samples in enumerate(tasks):
        for sample in samples:
            first.setdefault(sample.label, task)
    return [[label for label in first if first[label] == task] for task in range(len(tasks))]
