"""From sources to a benchmark."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch

from avalanche_realistic.benchmarks.assignment import SETTINGS, assign_classes
from avalanche_realistic.benchmarks.loading import load_source
from avalanche_realistic.benchmarks.names import distinct_names, given_names
from avalanche_realistic.benchmarks.scenario import Benchmark, ClassImages, TaskImages
from avalanche_realistic.benchmarks.similarity import mean_feature, regroup
from avalanche_realistic.benchmarks.source import Source, Split
from avalanche_realistic.messages import require_at_least, require_one_of

SourceLike = Source | str | PathLike[str]
FIVE_DATASETS = ("cifar10", "mnist", "fashion_mnist", "svhn", "notmnist")
_LARGEST_COMMON_SIDE = 256


def make_benchmark(
    sources: SourceLike | Sequence[SourceLike],
    setting: str = "traditional",
    n_experiences: int | None = None,
    seed: int = 0,
    *,
    class_order: int | str | Sequence[int] | None = None,
    first_task: int | None = None,
    task_sizes: Sequence[int] | None = None,
    assignment: str | None = None,
    groups: Sequence[str | int] | None = None,
    class_features: Callable | None = None,
    permuted: bool = False,
    task_aware: bool = False,
    per_class: tuple[int, int] | None = None,
    n_classes: int | None = None,
    shots: int | None = None,
    full_first_task: bool = False,
    validation: float = 0.0,
    size: int | None = None,
    class_names: list[str] | str | None = None,
    root: str | PathLike[str] | None = None,
    download: bool = False,
) -> Benchmark:
    """Cut sources into tasks. The global random state is neither read nor changed.

    :param sources: Names, paths or loaded sources.
    :param setting: ``traditional`` cuts each source in turn, ``cross_domain`` makes one task of
        each source, and ``category_randomized`` shuffles the classes of all sources together.
    :param n_experiences: By default one for each source; for a single source 5, or 10 from 50
        classes up. Where the classes do not divide, earlier tasks get one more.
    :param seed: Draws the class order, the shots and the validation images.
    :param class_order: All class ids in order, ``"natural"``, or a seed of its own. Seeds use
        NumPy's legacy permutation, so 1993 is the order of most papers.
    :param first_task: The classes in a larger first task, such as 50 for b50-10-6.
    :param task_sizes: The number of classes in each task.
    :param assignment: Put similar classes ``"together"`` in one task, or spread them ``"apart"``.
    :param groups: For that, each class id's group. By default, classes are similar if their
        training images' mean features are near.
    :param class_features: Maps a batch of images to those features. By default, the pixels.
    :param permuted: Give every task all the classes, under a shuffle of the pixels of its own.
    :param task_aware: Label each sample with its task, and let methods use that at test time.
    :param per_class: Keep only the first so many (training, test) images of each class.
    :param n_classes: Keep only the first so many classes of each source.
    :param shots: Keep so many randomly drawn training images of each class.
    :param full_first_task: Exempt the first task from ``shots``.
    :param validation: The share of each class's training images that moves to ``valid_stream``.
    :param size: The side that images are scaled and centre-cropped to. By default they keep
        their size; mixed sizes go to the largest shorter side among them, at most 256.
    :param class_names: Other names for all class ids, or a text file with one on each line.
    :param root: See :func:`load_source`.
    :param download: See :func:`load_source`.

    >>> make_benchmark("digits", n_experiences=3, first_task=6, class_order="natural").task_classes
    [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9]]
    """
    require_one_of("setting", setting, SETTINGS)
    most_train, most_test = per_class or (None, None)
    require_at_least(
        1, per_class=min(per_class or [1]), shots=shots, n_classes=n_classes, size=size
    )
    if not 0 <= validation < 1:
        raise ValueError(f"validation is a share from 0 to below 1, not {validation}.")
    loaded = _load_all(sources, root, download)
    source_names = distinct_names([s.name for s in loaded], range(1, len(loaded) + 1))

    origins: list[int] = []
    names: list[str] = []
    train: list[ClassImages] = []
    test: list[ClassImages] = []
    for origin, source in enumerate(loaded):
        kept = source.class_names[:n_classes]
        train += _by_class(source.train, len(names), len(kept), most_train)
        test += _by_class(source.test, len(names), len(kept), most_test)
        origins += [origin] * len(kept)
        names += distinct_names(kept, range(len(kept)))
    class_sources = [source_names[origin] for origin in origins]
    names = distinct_names(given_names(class_names, len(names)) or names, class_sources)

    for c in (*train, *test):
        c.images.check(c.indices)
    shape = (size, size) if size else _common_size([*train, *test])
    tasks = assign_classes(
        origins,
        setting,
        n_experiences=1 if permuted else n_experiences,
        order=seed if class_order is None else class_order,
        first_task=first_task,
        task_sizes=task_sizes,
    )
    if permuted:
        if assignment or first_task or task_sizes:
            raise ValueError(
                "Permuted tasks all hold every class, so they cannot be sized or assigned."
            )
        require_at_least(1, n_experiences=n_experiences)
        tasks = [sorted(tasks[0])] * (n_experiences or 10)
    if assignment is not None:
        if setting != "category_randomized" and len(loaded) > 1:
            raise ValueError("An assignment mixes sources, so it needs category_randomized.")
        each = (TaskImages([c], shape) for c in train)
        likeness = groups or torch.stack([mean_feature(images, class_features) for images in each])
        tasks = regroup(tasks, assignment, likeness)
    exempt = tasks[0] if full_first_task else []
    drawn = [
        _draw(c, names[c.label], validation, None if c.label in exempt else shots, seed)
        for c in train
    ]
    parts = {"train": [kept for kept, _ in drawn], "test": test}
    if validation:
        parts["valid"] = [held for _, held in drawn]
    random = np.random.RandomState(seed)
    shuffles = [random.permutation(shape[0] * shape[1]) if permuted else None for _ in tasks]
    streams = {
        name: [
            TaskImages([part[label] for label in task], shape, shuffle)
            for task, shuffle in zip(tasks, shuffles, strict=True)
        ]
        for name, part in parts.items()
    }
    return Benchmark(streams, tasks, names, class_sources, task_aware, train, test)


def FiveDatasets(
    setting: str = "cross_domain",
    seed: int = 0,
    root: str | PathLike[str] | None = None,
    download: bool = False,
    **options: Any,
) -> Benchmark:
    """CIFAR-10, MNIST, Fashion-MNIST, SVHN and notMNIST: 50 classes in five tasks, at 32 x 32.

    Takes every option of :func:`make_benchmark`.
    """
    return make_benchmark(
        FIVE_DATASETS, setting, seed=seed, root=root, download=download, **options
    )


def _load_all(
    sources: SourceLike | Sequence[SourceLike], root: str | PathLike[str] | None, download: bool
) -> list[Source]:
    given = [sources] if isinstance(sources, Source | str | PathLike) else list(sources)
    if not given:
        raise ValueError("A benchmark needs at least one source.")
    keys = [id(s) if isinstance(s, Source) else str(s) for s in given]
    if len(set(keys)) < len(keys):
        raise ValueError("A source is given twice, so its classes could not be told apart.")
    return [s if isinstance(s, Source) else load_source(s, root, download) for s in given]


def _by_class(split: Split, first_id: int, count: int, most: int | None) -> list[ClassImages]:
    order = np.argsort(split.labels, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(split.labels)))
    return [
        ClassImages(first_id + i, split.images, groups[i][:most].tolist()) for i in range(count)
    ]


def _draw(
    images: ClassImages, name: str, validation: float, shots: int | None, seed: int
) -> tuple[ClassImages, ClassImages]:
    """One class's training and validation images, the same in every setting."""
    held = max(1, round(validation * len(images.indices))) if validation else 0
    if len(images.indices) < held + (shots or 1):
        raise ValueError(
            f"The class {name!r} has {len(images.indices)} training images, too few for "
            f"{shots or 1} to train on and {held} for validation."
        )
    shuffled = np.random.RandomState([seed, images.label]).permutation(images.indices).tolist()
    kept, valid = sorted(shuffled[held:][:shots]), sorted(shuffled[:held])
    return images._replace(indices=kept), images._replace(indices=valid)


def _common_size(classes: Iterable[ClassImages]) -> tuple[int, int]:
    sizes = {c.images.shape(index)[:2] for c in classes for index in c.indices}
    if len(sizes) == 1:
        return sizes.pop()
    side = min(_LARGEST_COMMON_SIDE, max(map(min, sizes)))
    return side, side
