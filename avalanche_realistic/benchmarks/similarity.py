"""Tasks of similar classes, or of unlike ones."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from avalanche_realistic.benchmarks.task_images import TaskImages
from avalanche_realistic.messages import require_one_of


@torch.no_grad()
def mean_feature(images: TaskImages, features: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Average the images' features, which are their pixels unless ``features`` is given."""
    batches = (x for x, _ in DataLoader(images, 64, generator=torch.Generator()))
    sums = ((features(x) if features else x).flatten(1).cpu().sum(0) for x in batches)
    return sum(sums, torch.tensor(0)) / len(images)


def _clustered(order: list[int], means: Tensor, sizes: Sequence[int]) -> list[int]:
    """Order the classes in runs of these sizes. Each grows from the most outlying class left."""
    left, result = list(order), []
    for size in sizes:
        members = [left.pop(int((means[left] - means[left].mean(0)).norm(dim=1).argmax()))]
        while len(members) < size and left:
            members.append(
                left.pop(int((means[left] - means[members].mean(0)).norm(dim=1).argmin()))
            )
        result += members
    return result


def regroup(
    tasks: list[list[int]], assignment: str, likeness: Sequence[Hashable] | Tensor
) -> list[list[int]]:
    """Return tasks of the same sizes, with similar classes ``together`` or ``apart``.

    :param likeness: For each class id, the name of its group or its mean feature.

    >>> regroup([[0, 1], [2, 3]], "together", ["pet", "fruit", "pet", "fruit"])
    [[0, 2], [1, 3]]
    """
    require_one_of("assignment", assignment, ("together", "apart"))
    order, sizes = [label for task in tasks for label in task], list(map(len, tasks))
    if len(likeness) != len(order):
        raise ValueError(f"groups needs one entry for each of the {len(order)} classes.")
    rounds = [[t for t, size in enumerate(sizes) if size > turn] for turn in range(max(sizes))]
    if isinstance(likeness, Tensor):
        order = _clustered(
            order, likeness, sizes if assignment == "together" else list(map(len, rounds))
        )
    else:
        groups = list(dict.fromkeys(likeness[label] for label in order))
        order.sort(key=lambda label: groups.index(likeness[label]))
    if assignment == "together":
        return [order[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]
    dealt = list(zip(order, (task for turn in rounds for task in turn), strict=True))
    return [[label for label, owner in dealt if owner == task] for task in range(len(tasks))]
