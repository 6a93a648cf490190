"""From settings to a benchmark and a stock ``Naive``."""

import inspect
import json
import os
import pkgutil
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from avalanche.core import BasePlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from docstring_parser import parse as parse_docstring
from platformdirs import user_cache_dir
from torch import nn

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import Benchmark, make_benchmark
from avalanche_realistic.evaluation import Finding, audit
from avalanche_realistic.experiments.recipes import argument_names, method_named, parse_arguments
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.messages import require_one_of
from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import create_backbone
from avalanche_realistic.state.cache import FeatureCache

_PYTHON_ONLY = ("preprocess", "tokenizer", "selector_features")
_SET_BY_RUN = ("cache", "execution")


@dataclass
class Method:
    """A run's plugins.

    :param companions: A user's plain Avalanche plugin, which runs beside plain fine-tuning.
    :param options: All arguments, as plain values.
    :param sized: The option that the memory budget has set, with its value.
    """

    plugin: plugins.MethodPlugin
    companions: list[Any]
    options: dict[str, Any]
    sized: dict[str, float] = field(default_factory=dict)


def seed_stage(seed: int, stage: int) -> None:
    """Give each task its own random numbers, so that resuming or evaluating changes none."""
    state = int(np.random.SeedSequence([seed, stage]).generate_state(1)[0])
    random.seed(state)
    np.random.seed(state)
    torch.manual_seed(state)


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # set by torchrun
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {name!r} cannot be used: {error}") from error


def plugin_class(method: str) -> Any:
    if ":" not in (path := method_named(method).plugin):
        return getattr(plugins, path)
    if "" not in sys.path:  # a module in the working folder is found, as under `python -m`
        sys.path.append("")
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the method {path}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, BasePlugin)):
        raise ValueError(f"{path} is not an Avalanche plugin class.")
    return kind


def make_method(settings: Settings) -> Method:
    kind, values = plugin_class(settings.method), dict(settings.options)
    what = f"option of {settings.method}"
    execution = plugins.Execution(
        settings.precision, settings.compile, settings.gradient_checkpointing
    )
    if not issubclass(kind, plugins.MethodPlugin):
        companion = kind(**parse_arguments(kind, values, what))
        return Method(plugins.FinetunePlugin(execution=execution), [companion], values)
    if isinstance(changes := values.get("transforms") or {}, dict):
        values["transforms"] = asdict(kind.paper_transforms) | changes
    for name in _PYTHON_ONLY:  # a file must not name code to import and call
        if values.get(name) not in (None, "auto", "raw", "prepared"):
            raise ValueError(f"{name}={values[name]!r} cannot be set from a recipe or a flag.")
    if "transforms" not in (accepted := argument_names(kind)):
        del values["transforms"]
    arguments = parse_arguments(kind, values, what)
    for name in _SET_BY_RUN:
        if arguments.pop(name, None) is not None:
            raise ValueError(
                f"The {name} is a setting of the run, not an option. See `run --help`."
            )
    plugin = kind(**arguments)
    plugin.execution = execution
    plugin.cache = FeatureCache(settings.cache or user_cache_dir("avalanche-realistic"))
    plain = {"transforms": asdict(plugin.transforms)} if "transforms" in accepted else {}
    return Method(plugin, [], arguments | plain)


def describe_options(method: str) -> Iterator[tuple[str, str, str]]:
    """The name, default and meaning of each of a method's options, from its plugin's signature."""
    kind = plugin_class(method)
    documented = (parse_docstring(cls.__doc__ or "").params for cls in reversed(kind.__mro__))
    meanings = {p.arg_name: p.description or "" for params in documented for p in params}
    defaults = parse_arguments(kind, method_named(method).defaults.get("options", {}), "option")
    defaults["transforms"] = defaults["transforms"] or asdict(kind.paper_transforms)
    for name in (*_SET_BY_RUN, *_PYTHON_ONLY[1:]):
        defaults.pop(name, None)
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
    settings: Settings,
    method: Method,
    benchmark: Benchmark | None = None,
    observers: Sequence[Any] = (),
    metrics: Any = (),
    loggers: Sequence[Any] = (),
) -> Naive:
    """A strategy with the method attached and, given a benchmark, sized to the memory budget."""
    seed_stage(settings.seed, 0)
    backbone = create_backbone(settings.backbone, settings.image_size, settings.pretrained)
    plugin = method.plugin
    if benchmark and settings.memory_budget is not None:
        size = plugins.fit_to_budget(plugin, backbone, benchmark, settings.memory_budget)
        method.sized = {} if size is None else {str(plugin.size_option): size}
    with warnings.catch_warnings(action="ignore"):  # about having no logger
        evaluator = EvaluationPlugin(metrics, loggers=list(loggers), collect_all=False)
    strategy = Naive(
        model=backbone,
        optimizer=_optimizer(settings, backbone),
        train_mb_size=settings.batch_size,
        train_epochs=settings.epochs,
        eval_mb_size=settings.eval_batch_size,
        device=choose_device(settings.device),
        plugins=[plugin, *method.companions, _schedule(settings), *observers],
        evaluator=evaluator,
    )
    if method.companions and parallel.processes() > 1:
        raise ValueError(f"{settings.method} runs in one process, but several were started.")
    plugin.attach(strategy)
    return strategy


def audit_method(settings: Settings) -> list[Finding]:
    method, benchmark = make_method(settings), make_tasks(settings)
    return audit(make_strategy(settings, method, benchmark), benchmark)
