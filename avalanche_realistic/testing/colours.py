"""Noisy squares of one colour for each class, which stay easy under any crop or flip."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, class_incremental_benchmark, nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from torch import Tensor
from torch.utils.data import TensorDataset

from avalanche_realistic.benchmarks import Benchmark, Source, make_benchmark
from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.benchmarks.source import Split

NAMES = ["red", "green", "blue", "yellow", "pink", "cyan", "white", "grey", "brown"]
COLOURS = np.array(
    [
        *([230, 25, 25], [25, 230, 25], [25, 25, 230], [230, 230, 25], [230, 25, 230]),
        *([25, 230, 230], [230, 230, 230], [25, 25, 25], [230, 125, 25]),
    ]
)
# Shuffled ids, unequal tasks and a task of one class.
TASKS = [[5, 2, 7], [0, 6], [3], [4, 1]]
Tasks = Sequence[Sequence[int]]


def coloured(
    per_class: int, classes: int = 8, size: int = 16, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return so many images of each class, as bytes, and their labels."""
    labels = np.tile(np.arange(classes), per_class)
    noise = np.random.RandomState(seed).randint(-25, 26, (len(labels), size, size, 3))
    return (COLOURS[labels][:, None, None] + noise).astype(np.uint8), labels


def as_floats(pixels: np.ndarray) -> Tensor:
    """Turn images of bytes into a batch in [0, 1]."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def probe_images(count: int = 2) -> Tensor:
    """Return so many new images of each class."""
    return as_floats(coloured(count, seed=9)[0])


def colour_source(
    name: str = "colours", train: int = 11, test: int = 4, classes: int = 8, size: int = 16
) -> Source:
    """Return a source with so many training and test images of each class."""
    parts = [coloured(n, classes, size, seed) for seed, n in enumerate((train, test))]
    training, testing = (Split(ArrayImages(images), labels) for images, labels in parts)
    return Source(name, training, testing, NAMES[:classes])


def colour_benchmark(
    tasks: Tasks = TASKS, train: int = 11, test: int = 4, size: int = 16, **options: Any
) -> Benchmark:
    """Return one of our benchmarks, whose tasks hold these classes."""
    order = [label for task in tasks for label in task]
    source = colour_source(train=train, test=test, classes=len(order), size=size)
    return make_benchmark(source, class_order=order, task_sizes=list(map(len, tasks)), **options)


def colour_datasets(
    classes: Sequence[int] = range(8), prepare: Callable[[Tensor], Tensor] = torch.clone
) -> list[TensorDataset]:
    """Return the training and the test images of some classes, as plain datasets."""
    parts = []
    for seed, count in enumerate((11, 4)):
        pixels, labels = coloured(count, seed=seed)
        own = np.isin(labels, classes)
        parts.append(TensorDataset(prepare(as_floats(pixels[own])), torch.from_numpy(labels[own])))
        vars(parts[-1])["targets"] = labels[own].tolist()
    return parts


def upstream_benchmark(
    api: str, tasks: Tasks = TASKS, prepare: Callable[[Tensor], Tensor] = torch.clone
) -> CLScenario:
    """Return the same tasks, made by Avalanche.

    :param api: ``"nc"`` or ``"class_incremental"``, its two ways to make them, or ``"restarting"``
        for task labels, with class labels that count from 0 in each task.
    """
    parts = colour_datasets(prepare=prepare)
    order, sizes = [label for task in tasks for label in task], list(map(len, tasks))
    if api == "class_incremental":
        datasets = dict(zip(("train", "test"), map(as_classification_dataset, parts), strict=True))
        return class_incremental_benchmark(datasets, class_order=order, num_classes_per_exp=sizes)
    return nc_benchmark(
        *parts,
        len(tasks),
        task_labels=api == "restarting",
        class_ids_from_zero_in_each_exp=api == "restarting",
        fixed_class_order=order,
        per_exp_classes=dict(enumerate(sizes)),
    )
