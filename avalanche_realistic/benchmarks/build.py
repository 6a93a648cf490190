"""From sources to a benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from avalanche_realistic.benchmarks.arrangement import Arrangement
from avalanche_realistic.benchmarks.images import Images
from avalanche_realistic.benchmarks.loading import Data, is_dataset, load_source
from avalanche_realistic.benchmarks.names import distinct_names, given_names
from avalanche_realistic.benchmarks.pixels import Size, common_size
from avalanche_realistic.benchmarks.scenario import Benchmark
from avalanche_realistic.benchmarks.selection import Selection, merge_classes, select
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.benchmarks.task_images import TaskImages
from avalanche_realistic.messages import require_at_least

SourceLike = Source | Data
FIVE_DATASETS = ("cifar10", "mnist", "fashion_mnist", "svhn", "notmnist")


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
    domains: Sequence[str] | None = None,
    disjoint: float = Arrangement.disjoint,
    blurry: float = Arrangement.blurry,
    imbalance: float | None = None,
    tail: str = "shuffled",
    repeats: int = 0,
    task_aware: bool = False,
    per_class: tuple[int, int] | None = None,
    n_classes: int | None = None,
    shots: int | None = None,
    full_first_task: bool = False,
    validation: float = 0.0,
    size: int | None = None,
    class_names: list[str] | str | None = None,
    test_share: float = 0.2,
    split_seed: int = 0,
    allow_duplicates: bool = False,
    domain_folders: bool | None = None,
    root: str | PathLike[str] | None = None,
    download: bool = False,
) -> Benchmark:
    """Divide one or more data sets into tasks, and return them as an Avalanche benchmark.

    A data set is called a source here. The global random state is neither read nor changed.
    ``docs/benchmarks.md`` explains each kind of stream.

    :param sources: One source or a list of them. Each is a :class:`Source`, or anything that
        :func:`load_source` takes.
    :param setting: How classes are grouped into tasks. ``traditional`` divides the first source's
        classes into tasks, then the second's, and so on. ``cross_domain`` makes one task of each
        source, and ``category_randomized`` shuffles the classes of all sources together.
        ``domain_incremental`` makes one task of each domain or source, and matches their classes by
        name. ``blurry`` draws a Si-Blurry stream from the classes of all sources.
    :param n_experiences: The number of tasks. By default there is one for each source, and a single
        source gets 5, or 10 if it has at least 50 classes. If the classes do not divide evenly,
        earlier tasks get one more.
    :param seed: The seed of the class order, the stream, the shots and the validation images.
    :param class_order: All class ids in order, ``"natural"``, or a seed of its own. Seeds use
        NumPy's legacy permutation, so 1993 is the order of most papers.
    :param first_task: The number of classes in a larger first task, such as 50 of CIFAR-100's.
    :param task_sizes: The number of classes in each task.
    :param assignment: Put similar classes ``"together"`` in one task, or spread them ``"apart"``.
    :param groups: For ``assignment``, the group of each class id. By default, classes are similar
        if their training images' mean features are near.
    :param class_features: A function from a batch of images to those features. By default the
        pixels are the features.
    :param permuted: Give every task all the classes, under a shuffle of the pixels of its own.
    :param domains: The domains to use, in their order of arrival. By default, all of them.
    :param disjoint: In a blurry stream, the share of classes that stay within one task.
    :param blurry: In a blurry stream, the share of the other classes' images that may move.
    :param imbalance: Make the training set long-tailed: the last class keeps this share of the
        first one's images, such as 0.01.
    :param tail: With ``shuffled``, classes get rarer by id, and arrive in any order. With
        ``ordered``, they get rarer as they arrive, which is by id unless ``class_order`` is given.
    :param repeats: Each class returns in up to so many later tasks, with images not seen before.
    :param task_aware: Label each sample with its task, and let methods use that at test time.
    :param per_class: Keep only the first so many (training, test) images of each class.
    :param n_classes: Keep only the first so many classes of each source.
    :param shots: Keep so many randomly drawn training images of each class.
    :param full_first_task: Exempt the first task from ``shots``.
    :param validation: The share of each class's training images that moves to ``valid_stream``.
        With 0, that stream holds the data's own validation images, if it has any.
    :param size: The side that images are scaled and centre-cropped to. By default they keep their
        size; mixed sizes and large photos go to the largest shorter side, at most 256.
    :param class_names: Other names for all class ids, or a text file with one on each line.
    :param test_share: See :func:`load_source`.
    :param split_seed: See :func:`load_source`.
    :param allow_duplicates: See :func:`load_source`.
    :param domain_folders: See :func:`load_source`.
    :param root: See :func:`load_source`.
    :param download: See :func:`load_source`.

    >>> make_benchmark("digits", n_experiences=3, first_task=6, class_order="natural").task_classes
    [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9]]
    """
    plan = Arrangement(
        setting=setting,
        n_experiences=n_experiences,
        seed=seed,
        class_order=class_order,
        first_task=first_task,
        task_sizes=task_sizes,
        assignment=assignment,
        groups=groups,
        class_features=class_features,
        permuted=permuted,
        disjoint=disjoint,
        blurry=blurry,
        imbalance=imbalance,
        tail=tail,
        repeats=repeats,
        task_aware=task_aware,
        shots=shots,
        full_first_task=full_first_task,
        validation=validation,
    )
    require_at_least(1, per_class=min(per_class or [1]), n_classes=n_classes, size=size)
    listed = _listed(sources)
    if domain_folders is None and plan.by_domain and len(listed) == 1:
        domain_folders = True
    load = partial(
        load_source,
        root=root,
        download=download,
        test_share=test_share,
        split_seed=split_seed,
        allow_duplicates=allow_duplicates,
        domain_folders=domain_folders,
    )
    loaded = [source if isinstance(source, Source) else load(source) for source in listed]
    content = select(loaded, plan.by_domain, domains, per_class, n_classes)
    if validation:
        content = replace(content, splits=content.splits | {"valid": []})
    chosen = merge_classes(content) if plan.by_domain else content
    given = given_names(class_names, len(chosen.names))
    chosen = replace(chosen, names=distinct_names(given or chosen.names, chosen.class_sources))
    shape = _prepare_images(chosen, size)

    tasks, class_groups = plan.arrange(chosen, shape)
    random = np.random.RandomState(seed)
    shuffles = [
        random.permutation(shape[0] * shape[1]) if permuted else None for _ in tasks["train"]
    ]
    streams = {
        name: [TaskImages(samples, shape, shuffles[task]) for task, samples in enumerate(stream)]
        for name, stream in tasks.items()
    }
    return Benchmark(
        streams,
        chosen.names,
        chosen.class_sources,
        content=replace(content, names=given or content.names),
        task_aware=task_aware,
        has_boundaries=setting != "blurry",
        class_groups=class_groups,
        task_domains=chosen.domains if plan.by_domain else None,
    )


def FiveDatasets(
    setting: str = "cross_domain",
    seed: int = 0,
    root: str | PathLike[str] | None = None,
    download: bool = False,
    **options: Any,
) -> Benchmark:
    """Build a stream of CIFAR-10, MNIST, Fashion-MNIST, SVHN and notMNIST: 50 classes at 32 x 32.

    It takes every option of :func:`make_benchmark`.
    """
    return make_benchmark(
        list(FIVE_DATASETS), setting, seed=seed, root=root, download=download, **options
    )


def _listed(sources: SourceLike | Sequence[SourceLike]) -> list[SourceLike]:
    """List the sources. A tuple of two datasets is one source, as its training and test split."""
    if isinstance(sources, tuple) and len(sources) == 2 and all(map(is_dataset, sources)):
        return [sources]  # type: ignore[list-item]
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        return [sources]
    if not sources:
        raise ValueError("A benchmark needs at least one source.")
    keys = {str(s) if isinstance(s, str | PathLike) else id(s) for s in sources}
    if len(keys) < len(sources):
        raise ValueError("A source is given twice, so its classes could not be told apart.")
    return list(sources)


def _prepare_images(selection: Selection, side: int | None) -> Size:
    """Choose the images' size, and find any damaged file before training starts."""
    splits = selection.splits
    judged = (c for part in ("train", "test") for c in splits[part])
    sizes = {c.images.shape(index)[:2] for c in judged for index in c.indices}
    size = (side, side) if side else common_size(sizes)
    used: dict[Images, list[int]] = {}
    for classes in splits.values():
        for c in classes:
            used.setdefault(c.images, []).extend(c.indices)
    for images, indices in used.items():
        images.prepare(indices, size)
    return size
