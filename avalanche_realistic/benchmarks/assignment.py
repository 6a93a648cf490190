"""Which classes form which task."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np

from avalanche_realistic.messages import require_one_of

DISJOINT_SETTINGS = ("traditional", "cross_domain", "category_randomized")
SETTINGS = (*DISJOINT_SETTINGS, "domain_incremental", "blurry")


def assign_classes(
    origins: Sequence[int],
    setting: str,
    *,
    n_experiences: int | None,
    order: int | str | Sequence[int],
    first_task: int | None = None,
    task_sizes: Sequence[int] | None = None,
) -> list[list[int]]:
    """Return the class ids of each task, in a setting whose tasks share no class.

    :param origins: The index of each class's source, in rising order.
    :param order: A seed for NumPy's legacy permutation, ``"natural"``, or all the class ids.

    >>> assign_classes([0] * 5, "traditional", n_experiences=3, order="natural")
    [[0, 1], [2, 3], [4]]
    """
    require_one_of("setting", setting, DISJOINT_SETTINGS)
    pools = [0] * len(origins) if setting == "category_randomized" else list(origins)
    classes = _ordered(pools, order)
    pool_sizes = [len(list(run)) for _, run in groupby(pools[c] for c in classes)]
    if len(pool_sizes) != len(set(pools)):
        raise ValueError(
            f"In the {setting} setting, class_order must keep each source's classes together. "
            "Use category_randomized to mix them."
        )

    if setting == "cross_domain":
        if len(pool_sizes) < 2 or first_task or task_sizes:
            raise ValueError(
                "cross_domain makes one task of each source, so it needs at least two sources "
                "and takes neither first_task nor task_sizes."
            )
        sizes = pool_sizes
    elif task_sizes is not None:
        sizes = list(task_sizes)
        if first_task is not None:
            raise ValueError("Give first_task or task_sizes, not both.")
    else:
        usual = len(set(origins)) if len(set(origins)) > 1 else 10 if len(classes) >= 50 else 5
        count = min(usual, len(classes)) if n_experiences is None else n_experiences
        sizes = _sizes(pool_sizes, count, first_task)

    if n_experiences not in (None, len(sizes)):
        raise ValueError(
            f"n_experiences is {n_experiences}, but this {setting} benchmark has {len(sizes)} "
            "tasks. Leave n_experiences out."
        )
    if sum(sizes) != len(classes) or min(sizes) < 1:
        raise ValueError(
            f"Tasks of {sizes} classes do not divide the {len(classes)} classes: "
            "each task needs a class, and each class a task."
        )
    if not set(accumulate(pool_sizes)) <= set(accumulate(sizes)):
        raise ValueError(
            f"Tasks of {sizes} classes would mix sources of {pool_sizes} classes. "
            "Use category_randomized for that."
        )
    return [classes[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]


def _ordered(pools: list[int], order: int | str | Sequence[int]) -> list[int]:
    ids = list(range(len(pools)))
    if isinstance(order, str):
        require_one_of("class_order", order, ["natural"])
        return ids
    if isinstance(order, int | np.integer):
        random = np.random.RandomState(order)
        runs = [list(run) for _, run in groupby(ids, key=pools.__getitem__)]
        return [int(c) for run in runs for c in random.permutation(run)]
    given = [int(c) for c in order]
    if sorted(given) != ids:
        raise ValueError(
            f"class_order must list each id from 0 to {len(ids) - 1} once. It has {len(given)} "
            f"entries and lacks {sorted(set(ids) - set(given))[:10]}."
        )
    return given


def _sizes(pools: list[int], count: int, first_task: int | None) -> list[int]:
    """Cut the pools into ``count`` tasks that are as equal as whole classes allow."""
    first = [] if first_task is None else [first_task]
    pools = [size for size in (pools[0] - sum(first), *pools[1:]) if size]
    least, most = len(first) + len(pools), len(first) + sum(pools)
    if min(pools, default=0) < 0:
        raise ValueError(f"first_task={first_task} is more classes than the first task can have.")
    if not least <= count <= most:
        raise ValueError(f"These classes make {least} to {most} experiences, not {count}.")
    shares = [1] * len(pools)
    for _ in range(count - least):
        shares[max(range(len(pools)), key=lambda i: pools[i] / shares[i])] += 1
    cuts = zip(pools, shares, strict=True)
    return first + [pool // n + (i < pool % n) for pool, n in cuts for i in range(n)]
