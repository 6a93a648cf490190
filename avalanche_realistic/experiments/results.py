"""The content of ``result.json``, for our runs and for any strategy that was trained in Python."""

import inspect
import platform
from collections import defaultdict
from dataclasses import asdict, is_dataclass
from importlib.metadata import version
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TypeVar

import numpy as np
from avalanche.benchmarks import CLScenario, CLStream
from avalanche.training.templates import SupervisedTemplate
from xxhash import xxh3_128

import avalanche_realistic
from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.benchmarks.experiences import classes_of
from avalanche_realistic.evaluation import ComputeBudgetPlugin, MemoryBudgetPlugin, measure_memory
from avalanche_realistic.evaluation.matrix import AccuracyMatrix
from avalanche_realistic.evaluation.metrics import ContinualMetrics
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.experiments import identity
from avalanche_realistic.experiments.folder import write_json
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.experiments.signatures import parse_settings
from avalanche_realistic.models.backbone import weights_name

T = TypeVar("T")
_PACKAGES = ("avalanche-lib", "torch", "timm", "open_clip_torch", "peft")
_NO_OPTIONS = ("seed", "cache", "device", "train_mb_size", "train_epochs", "eval_mb_size")


def scores(metrics: ContinualMetrics, stream: str) -> Plain:
    """Return the accuracy matrix of a stream, and every metric that follows from it."""
    matrix = metrics.matrices.get(stream) or AccuracyMatrix(metrics.trained)
    anytime = metrics.anytime if metrics.anytime and metrics.anytime.name == stream else None
    return {
        **metrics.summary(stream),
        "anytime_accuracy": anytime and anytime.mean,
        "anytime_curve": anytime.curve["points"] if anytime and anytime.curve else None,
        "accuracy_matrix": matrix.rows(),
        "accuracy_after_task": list(map(matrix.mean_accuracy, range(matrix.now + 1))),
    }


def of_benchmark(benchmark: Benchmark) -> Plain:
    """Describe the tasks and the classes."""
    names = (
        "task_classes class_names class_sources data_digest image_size class_groups task_domains"
    )
    return {"class_order": benchmark.classes_order} | {
        n: getattr(benchmark, n) for n in names.split()
    }


def provenance(begun: Plain) -> Plain:
    """Say which run this is, and what software made it.

    :param begun: The run's identity.
    """
    versions = {"python": platform.python_version(), "avalanche-realistic": begun["version"]}
    if avalanche_realistic.__version__ != begun["version"]:
        versions["finished by"] = avalanche_realistic.__version__
    return {"identity": begun, "versions": versions | {p: version(p) for p in _PACKAGES}}


def _stream_digest(stream: CLStream) -> str:
    """Hash the samples of any stream, whatever their order and the numbering of their classes."""
    by_class = defaultdict(set)
    for experience in stream:
        for image, label, *_ in experience.dataset.eval():
            by_class[int(label)].add(xxh3_128(np.asarray(image).tobytes()).digest())
    return xxh3_128(repr(sorted(map(sorted, by_class.values()))).encode()).hexdigest()


def _setting(benchmark: Benchmark) -> str:
    """Tell from the tasks how a benchmark of ours has grouped its classes."""
    if not benchmark.has_boundaries or benchmark.task_domains:
        return "domain_incremental" if benchmark.task_domains else "blurry"
    sources = [{benchmark.class_sources[c] for c in task} for task in benchmark.task_classes]
    count = len(set(benchmark.class_sources))
    if max(map(len, sources)) > 1 or len(list(groupby(sources))) > count:
        return "category_randomized"
    return "cross_domain" if 1 < count == len(sources) else "traditional"


def _arguments(owner: object) -> Plain:
    """Read the plain values that an object keeps under the names of its constructors' arguments."""
    names = (n for cls in type(owner).__mro__[:-1] for n in inspect.signature(cls).parameters)
    held = {name: vars(owner).get(name) for name in names if name not in _NO_OPTIONS}
    held = {
        k: asdict(v) if is_dataclass(v) and not isinstance(v, type) else v for k, v in held.items()
    }
    return _plain(held)


def _plain(values: Plain) -> Plain:
    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple | dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, bool | int | float | str | None)

    return {name: value for name, value in values.items() if value is not None and is_plain(value)}


def _first(kind: type[T], among: list[object]) -> T | None:
    return next((item for item in among if isinstance(item, kind)), None)


def write_run(
    strategy: SupervisedTemplate,
    benchmark: CLScenario,
    folder: str | PathLike[str],
    *,
    label: str,
    seed: int,
    **settings: object,
) -> Plain:
    """Write a trained strategy's results as a folder that ``report`` reads, and return them.

    Any strategy and benchmark will do, if its evaluator has :func:`continual_metrics` and it has
    been evaluated. Its FLOPs are included if a :class:`ComputeBudgetPlugin` has counted them.

    :param label: The name of its row. Give another label to other code or starting weights.
    :param seed: The seed that you ran it with. Runs that differ only in this are averaged.
    :param settings: What cannot be read from the strategy, as for a run, such as ``online=True``.
    """
    if (path := Path(folder).expanduser() / "result.json").exists() or path.with_name(
        "run.json"
    ).exists():
        raise ValueError(f"{folder} holds a run already. Choose another folder, or delete it.")
    stream = str(settings.get("evaluate_on", "test"))
    metrics = _first(ContinualMetrics, strategy.evaluator.metrics)
    if metrics is None or (measured := scores(metrics, stream))["last_accuracy"] is None:
        raise ValueError(
            "The strategy has no accuracy to report. Build its EvaluationPlugin with "
            f"continual_metrics(), and evaluate on all {stream} experiences so far after training."
        )
    tasks = list(benchmark.train_stream)
    own = strategy.plugins[: strategy.plugins.index(strategy.evaluator)]
    learners = [strategy, *(plugin for plugin in own if not isinstance(plugin, Observer))]
    network = getattr(strategy.model, "backbone", strategy.model)
    values: Plain = {"method": type(strategy).__name__, "label": label, "seed": seed}
    values |= {"epochs": strategy.train_epochs, "batch_size": strategy.train_mb_size}
    values |= {"eval_batch_size": strategy.eval_mb_size, "data": ["own data"]}
    values["evaluate_every"] = metrics.anytime and metrics.anytime.every
    values["backbone"] = weights_name(network) or type(network).__name__
    values["options"] = {type(learner).__name__: _arguments(learner) for learner in learners}
    values["options"]["training images"] = sum(len(task.dataset) for task in tasks)
    values["options"]["weights"] = sum(weight.numel() for weight in network.parameters())
    if (optimizer := strategy.optimizer) is not None:
        values["optimizer"] = {"name": type(optimizer).__name__, **_plain(optimizer.defaults)}
    if isinstance(benchmark, Benchmark):
        values |= {"setting": _setting(benchmark), "data": sorted(set(benchmark.class_sources))}
        values["benchmark"] = {"task_aware": True} if benchmark.task_aware else {}
        described, data = of_benchmark(benchmark), benchmark.content_digest
    run = parse_settings(vars(Settings()) | values | settings)
    if not isinstance(benchmark, Benchmark):
        described = {"task_classes": list(map(classes_of, tasks)), "class_sources": run.data}
        described["data_digest"] = _stream_digest(benchmark.streams[stream])
        data = described["data_digest"] + _stream_digest(benchmark.train_stream)
    leaks = [leak for learner in learners for leak in getattr(learner, "leaks", ())]
    memory, compute = _first(MemoryBudgetPlugin, own), _first(ComputeBudgetPlugin, own)
    result = {
        **measured,
        "memory": measure_memory(strategy).as_dict(),
        "memory_after_task": [report.by_kind for report in memory.history] if memory else None,
        "compute": {
            "training_flops": compute and compute.training_flops,
            "inference_flops": compute and compute.inference_flops,
            "updates": strategy.clock.train_iterations,
        },
        "train_passes": None,  # the benchmark's count would include every strategy that used it
        "seconds": None,
        "leaks": leaks,
        "settings": run.as_plain(),
        **described,
        **provenance(identity.of_run(run, leaks=bool(leaks), data=data, weights=None)),
    }
    write_json(path, result)
    return result
