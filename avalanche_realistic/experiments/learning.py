"""Teaching a trained learner one more source, as one more task."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np
from rich.console import Console
from torch import nn

from avalanche_realistic.benchmarks import Benchmark, Source, load_source, loader_workers
from avalanche_realistic.benchmarks.build import SourceLike
from avalanche_realistic.benchmarks.names import match_names
from avalanche_realistic.benchmarks.pixels import Size, common_size
from avalanche_realistic.benchmarks.selection import Sample, Selection, samples_of, select
from avalanche_realistic.benchmarks.task_images import TaskImages
from avalanche_realistic.evaluation import ComputeBudgetPlugin, MemoryBudgetPlugin
from avalanche_realistic.experiments import assemble
from avalanche_realistic.experiments.loading import Description, build_strategy
from avalanche_realistic.experiments.predicting import Predictor
from avalanche_realistic.experiments.progress import Bars
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.plugins import extending
from avalanche_realistic.plugins.core.checkpoint import restore, state_of
from avalanche_realistic.plugins.core.component import Component
from avalanche_realistic.plugins.core.method import method_of
from avalanche_realistic.plugins.core.stream import UnsupportedStream
from avalanche_realistic.strategy import Strategy

_SPLIT_OPTIONS = ("test_share", "split_seed", "allow_duplicates")


@dataclass(frozen=True)
class Lesson:
    """What one call of ``learn`` has added.

    :param known_classes: The source's classes that had been learned before, by their old names.
    :param accuracy: On the source's test images, among all classes, or ``None`` if it has none.
    :param memory_mb: All that the learner holds afterwards.
    """

    source: str
    new_classes: list[str]
    known_classes: list[str]
    training_images: int
    test_images: int
    accuracy: float | None
    memory_mb: float


def read_source(source: SourceLike, settings: Settings, options: Plain) -> Source:
    """Load a source, and split it as the run would have, unless ``options`` say otherwise."""
    if isinstance(source, Source):
        return source
    inherited = {
        key: settings.benchmark[key] for key in _SPLIT_OPTIONS if key in settings.benchmark
    }
    load = partial(load_source, source, **inherited | options)
    if "test_share" in options:
        return load()
    whole = load(test_share=0)
    has_lone_image = np.bincount(whole.train.labels).min() < 2  # which no run could have split
    return whole if len(whole.test) or has_lone_image else load()


def _parts(strategy: Strategy) -> list[Component]:
    method = method_of(strategy)
    return [method, *method.addons]


def _as_benchmark(
    description: Description, tasks: Sequence[list[Sample]], size: Size, content: Selection
) -> Benchmark:
    settings, names = description.settings, description.class_names
    images = [TaskImages(samples, size) for samples in tasks]
    return Benchmark(
        {"train": images, "test": images[-1:]},  # only sizing looks at a test image, for its shape
        names,
        content.source_names * len(names),
        content=content,
        task_aware=bool(settings.benchmark.get("task_aware")),
        has_boundaries=settings.setting != "blurry",
    )


def _refit(
    description: Description, trained: Strategy, backbone: nn.Module, stream: Benchmark
) -> Plain:
    """Return the sizes that must change for the budget to hold after the whole stream."""
    if (budget := description.settings.memory_budget) is None:
        return {}
    parts = assemble.make_method(description.settings).parts
    for option, size in description.sized.items():
        parts[option].resize(size)
    try:
        sizes = extending.refit_to_budget(
            _parts(trained), list(parts.values()), backbone, stream, budget
        )
    except UnsupportedStream:
        raise
    except ValueError as error:
        raise assemble.OverBudget(
            f"With this source too, {error} To allow that, give learn a larger memory_budget "
            "(--memory-budget)."
        ) from error
    return {option: size for option, size in zip(parts, sizes, strict=True) if size is not None}


def _accuracy(strategy: Strategy, description: Description, tested: TaskImages) -> float | None:
    predictor = Predictor(method_of(strategy), description)
    rows, correct = range(len(tested)), 0
    for start in rows[:: predictor.batch_size]:
        images, labels = tested.batch(rows[start : start + predictor.batch_size])
        correct += int((predictor.logits(images / 255).argmax(1) == labels).sum())
    return correct / len(rows) if rows else None


def learn(
    before: Description, trained: Strategy, source: Source, console: Console
) -> tuple[Description, Strategy]:
    """Return a new learner that has learned the source too. The old one stays as it is."""
    settings, old = before.settings, method_of(trained)
    content = select([source], False, None, None, None)
    merged, (_, ids) = match_names([before.class_names, content.names])
    names = before.class_names + merged[len(before.class_names) :]
    classes = [ids[name] for name in content.names]
    known = [names[label] for label in classes if label in old.model.head.classes]
    if known and not old.streams.returning_classes:
        raise UnsupportedStream(
            f"{settings.method} needs each class to be in one task, but it has learned "
            f"{known[:10]} before. Leave those out. {old.streams.hint}".strip()
        )
    train, test = (
        [s._replace(label=classes[s.label]) for s in samples_of(content.splits[part])]
        for part in ("train", "test")
    )
    size = before.image_size or common_size({s.images.shape(s.row)[:2] for s in train})
    for split in (source.train, source.test):  # this names a damaged file before training starts
        split.images.prepare(range(len(split)), size)
    after = replace(
        before,
        class_names=names,
        task_classes=[*before.task_classes, classes],
        task_samples=[*before.task_samples, len(train)],
    )

    # Sizing counts each earlier task's classes and images, so any image can stand in for those.
    counted = [
        [train[0]._replace(label=label) for label in islice(cycle(labels), count)]
        for labels, count in zip(before.task_classes, before.task_samples, strict=True)
    ]
    backbone = assemble.make_backbone(settings)
    resized = _refit(
        after, trained, backbone, _as_benchmark(after, [*counted, train], size, content)
    )
    after = replace(after, sized=before.sized | resized)

    memory = MemoryBudgetPlugin(settings.memory_budget)
    compute = ComputeBudgetPlugin(settings.compute_budget)
    observers = [memory, *[compute] * (settings.compute_budget is not None)]
    strategy = build_strategy(after, observers, backbone)
    restore(strategy, deepcopy(state_of(trained)), "The learner")
    assemble.seed_stage(settings.seed, len(after.task_classes))
    extending.forget_names(method_of(strategy))
    for option, part in zip(assemble.make_method(settings).parts, _parts(strategy), strict=True):
        if option in resized:
            extending.shrink(part, resized[option])

    # Empty tasks keep the earlier ones' places. Otherwise a source with the same labels as the
    # last one would be taken for that task again.
    benchmark = _as_benchmark(after, [*([] for _ in counted), train], size, content)
    task, bars = benchmark.task_images["train"][-1], Bars(settings.name, 1, 0, console)
    task.reads.share_memory_()
    try:
        with bars.progress, bars.phase("train", [task], settings.epochs):
            strategy.train(
                benchmark.train_stream[len(counted)],
                num_workers=loader_workers(benchmark, strategy.device),
                drop_last=settings.drop_last and len(train) >= settings.batch_size,
            )
    finally:
        compute.close()
    lesson = Lesson(
        source=source.name,
        new_classes=[names[label] for label in classes if names[label] not in known],
        known_classes=known,
        training_images=len(train),
        test_images=len(test),
        accuracy=_accuracy(strategy, after, TaskImages(test, size)),
        memory_mb=memory.history[-1].total_mb,
    )
    return replace(after, lessons=[*before.lessons, asdict(lesson)]), strategy
