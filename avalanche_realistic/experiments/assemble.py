"""From settings to a benchmark and a stock ``Naive``."""

import inspect
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from docstring_parser import parse as parse_docstring
from platformdirs import user_cache_dir
from torch import nn

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import Benchmark, make_benchmark
from avalanche_realistic.experiments.recipes import methods, parse_arguments
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.messages import require_one_of


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {name!r} cannot be used: {error}") from error


def plugin_class(method: str) -> type[plugins.MethodPlugin]:
    require_one_of("method", method, methods())
    return getattr(plugins, methods()[method].plugin)


def make_plugin(settings: Settings) -> tuple[plugins.MethodPlugin, dict[str, Any]]:
    """The method's plugin, and all of its arguments as plain values."""
    kind = plugin_class(settings.method)
    values = dict(settings.options)
    if isinstance(changes := values.get("transforms") or {}, dict):
        values["transforms"] = asdict(kind.paper_transforms) | changes
    if values.get("preprocess", "auto") not in ("auto", "raw", "prepared"):
        raise ValueError("In a recipe, preprocess is one of: auto, raw, prepared.")
    arguments = parse_arguments(kind, values, f"option of {settings.method}")
    arguments["cache"] = settings.cache or user_cache_dir("avalanche-realistic")
    plugin = kind(**arguments)
    del arguments["cache"]
    return plugin, arguments | {"transforms": asdict(plugin.transforms)}


def describe_options(method: str) -> Iterator[tuple[str, str, str]]:
    """The name, default and meaning of each of a method's options, from its plugin's signature."""
    kind = plugin_class(method)
    documented = (parse_docstring(cls.__doc__ or "").params for cls in reversed(kind.__mro__))
    meanings = {p.arg_name: p.description or "" for params in documented for p in params}
    defaults = parse_arguments(kind, methods()[method].defaults.get("options", {}), "option")
    defaults["transforms"] = defaults["transforms"] or asdict(kind.paper_transforms)
    del defaults["cache"]
    for name, default in defaults.items():
        yield name, json.dumps(default), " ".join(meanings[name].split(">>>")[0].split())


def make_tasks(settings: Settings) -> Benchmark:
    direct: dict[str, Any] = {
        "setting": settings.setting,
        "n_experiences": settings.experiences,
        "seed": settings.seed,
        "per_class": settings.per_class,
        "root": settings.root,
        "download": settings.download,
    }
    if doubled := direct.keys() & settings.benchmark.keys():
        raise ValueError(f"{doubled.pop()} is a setting of the run, not a benchmark option.")
    options = parse_arguments(make_benchmark, settings.benchmark, "benchmark option")
    benchmark = make_benchmark(settings.data, **options | direct)
    if settings.evaluate_on not in benchmark.streams:
        raise ValueError("To evaluate on valid, hold images out: --benchmark.validation 0.2.")
    if settings.workers:  # so that the workers' reads are counted
        for task in benchmark.task_images["train"]:
            task.reads.share_memory_()
    return benchmark


def _optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    arguments = dict(settings.optimizer)
    name = arguments.pop("name")
    require_one_of("optimizer", name, (n for n in dir(torch.optim) if n[0].isupper()))
    kind = getattr(torch.optim, name)
    for key in arguments:
        require_one_of(f"argument of {name}", key, list(inspect.signature(kind).parameters)[1:])
    try:
        return kind(model.parameters(), **arguments)
    except TypeError as error:
        raise ValueError(f"Bad optimizer {settings.optimizer}: {error}") from error


def _schedule(settings: Settings) -> Any:
    kind: Any = plugins.SchedulePlugin
    values = dict(settings.schedule)
    if values.get("shape") == "patience":
        kind = plugins.PatiencePlugin
        del values["shape"]
    return kind(**parse_arguments(kind, values, "schedule option"))


def make_strategy(
    settings: Settings, backbone: nn.Module, own: Sequence[Any], evaluator: EvaluationPlugin
) -> Naive:
    return Naive(
        model=backbone,
        optimizer=_optimizer(settings, backbone),
        train_mb_size=settings.batch_size,
        train_epochs=settings.epochs,
        eval_mb_size=settings.eval_batch_size,
        device=choose_device(settings.device),
        plugins=[*own, _schedule(settings)],
        evaluator=evaluator,
    )
