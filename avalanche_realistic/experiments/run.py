"""One run, from settings to ``result.json``."""

import platform
import random
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.training.plugins import EvaluationPlugin
from rich.console import Console

from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.evaluation import MemoryBudgetPlugin, WandBLogger
from avalanche_realistic.evaluation.metrics import ContinualMetrics
from avalanche_realistic.experiments import assemble
from avalanche_realistic.experiments.figure import draw
from avalanche_realistic.experiments.folder import claim, read_json, write_json
from avalanche_realistic.experiments.progress import Bars
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.models.backbone import create_backbone, weights_name
from avalanche_realistic.plugins import load_state, save_state

_PACKAGES = ("avalanche-realistic", "avalanche-lib", "torch", "timm", "open_clip_torch", "peft")


def run(settings: Settings, console: Console | None = None) -> dict[str, Any]:
    """Train and evaluate, going on from the last finished task if the folder holds one.

    Returns the content of ``result.json``.
    """
    started = time.perf_counter()
    console = console or Console(quiet=True)
    plugin, options = assemble.make_plugin(settings)
    benchmark = assemble.make_tasks(settings)
    metrics = ContinualMetrics(_reference(settings, benchmark))
    with claim(settings, benchmark.digest()) as folder:
        if not (folder / "result.json").exists():
            settings = replace(settings, options=options, out=str(folder))
            with _loggers(settings, folder) as loggers:
                result = _train(settings, plugin, benchmark, metrics, loggers, console, started)
            write_json(folder / "result.json", result)
        result = read_json(folder / "result.json")
        draw([result], folder / "result.png")
    return result


def _reference(settings: Settings, benchmark: Benchmark) -> list[float] | None:
    """The joint run's accuracy on each task, from when that task was its newest if it has that."""
    if settings.reference is None:
        return None
    result = read_json(Path(settings.reference).expanduser() / "result.json")
    if result["task_classes"] != benchmark.task_classes:
        raise ValueError(f"The reference run {settings.reference} has other tasks than this one.")
    rows = result["accuracy_matrix"]
    return [rows[-1][task] if row[task] is None else row[task] for task, row in enumerate(rows)]


@contextmanager
def _loggers(settings: Settings, folder: Path) -> Iterator[list[WandBLogger]]:
    if settings.wandb is None:
        yield []
        return
    logger = WandBLogger(settings.wandb, config=asdict(settings), name=folder.name, dir=folder)
    failed = True
    try:
        yield [logger]
        failed = False
    finally:
        logger.close(failed)


def _seed(seed: int, stage: int) -> None:
    """Give each task its own random numbers, so that resuming or evaluating changes none."""
    state = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.manual_seed(state)


def _train(
    settings: Settings,
    plugin: Any,
    benchmark: Benchmark,
    metrics: ContinualMetrics,
    loggers: list[WandBLogger],
    console: Console,
    started: float,
) -> dict[str, Any]:
    _seed(settings.seed, 0)
    backbone = create_backbone(settings.backbone, settings.image_size, settings.pretrained)
    budget = MemoryBudgetPlugin(settings.memory_budget)
    with warnings.catch_warnings(action="ignore"):  # about having no logger
        evaluator = EvaluationPlugin(metrics, loggers=loggers, collect_all=False)
    strategy = assemble.make_strategy(settings, backbone, [plugin, budget], evaluator)
    plugin.attach(strategy)

    checkpoint = Path(settings.out or "", "state.safetensors")
    so_far: dict[str, Any] = {"memory": [], "seconds": 0.0, "train_passes": 0}
    if checkpoint.exists():
        so_far = load_state(strategy, checkpoint)
        metrics.load_state_dict(so_far["metrics"])
    started -= so_far["seconds"]

    split = settings.evaluate_on
    count, done = len(benchmark.train_stream), len(so_far["memory"])
    bars = Bars(settings.method, count, done, console)
    with bars.progress:
        for task in range(done, count):
            _seed(settings.seed, task + 1)
            with bars.phase(
                "train", benchmark.task_images["train"][task : task + 1], settings.epochs
            ):
                strategy.train(benchmark.train_stream[task], num_workers=settings.workers)
            message = f"{settings.method} task {task + 1}/{count}:"
            if settings.evaluate == "each" or task == count - 1:
                upto = count if strategy.model.scores_unseen else task + 1
                with bars.phase("test", benchmark.task_images[split][:upto]):
                    strategy.eval(benchmark.streams[split][:upto], num_workers=settings.workers)
                message += f" accuracy {metrics.matrices[split].mean_accuracy(task):.2%},"
            so_far = {
                "memory": [*so_far["memory"], budget.history[-1].as_dict()],
                "seconds": time.perf_counter() - started,
                "train_passes": max(so_far["train_passes"], benchmark.train_passes),
                "metrics": metrics.state_dict(),
            }
            save_state(strategy, checkpoint, so_far)
            bars.advance(f"{message} memory {budget.history[-1].total_mb:,.2f} MB")

    matrix = metrics.matrices[split]
    return {
        **matrix.summary(metrics.reference),
        "accuracy_matrix": matrix.rows(),
        "accuracy_after_task": [matrix.mean_accuracy(task) for task in range(count)],
        "memory": so_far["memory"][-1] | {"checkpoint_bytes": checkpoint.stat().st_size},
        "memory_after_task": [report["by_kind"] for report in so_far["memory"]],
        "train_passes": so_far["train_passes"],
        "seconds": time.perf_counter() - started,
        "leaks": plugin.leaks,
        "settings": asdict(settings),
        "class_order": benchmark.classes_order,
        "task_classes": benchmark.task_classes,
        "class_names": benchmark.class_names,
        "class_sources": benchmark.class_sources,
        "weights": weights_name(backbone) if settings.pretrained else None,
        "device": str(strategy.device),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
    }
