"""Avalanche's own strategies and plugins as methods, on the models that each of them expects."""

import inspect
from collections import Counter
from collections.abc import Callable
from copy import deepcopy

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import BaseModel, SCRModel
from avalanche.training import ER_AML, SCR, BiC, Naive
from avalanche.training.plugins import BiCPlugin
from avalanche.training.templates import BaseTemplate, SupervisedTemplate
from torch import Tensor, nn
from torchvision.transforms import v2

from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.benchmarks.experiences import classes_of
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.messages import Diverged, require_one_of
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.models.preprocess import Preprocessor, Transforms
from avalanche_realistic.plugins import MethodPlugin, SchedulePlugin

SUBSAMPLING = ("shots", "validation", "imbalance")  # the benchmark's options that thin out a class
# What the run provides, so that these are no options.
_SUPPLIED = (
    "self model optimizer criterion feature_extractor classifier slda_model input_size num_classes "
    "cwr_layer_name last_layer_name buffer_transform augmentations storage_policy train_mb_size "
    "train_epochs eval_mb_size device plugins evaluator eval_every peval_mode"
).split()
_UNSUPPORTED = (
    "AETraining AR1 CoPE CoPEPlugin ExpertGateStrategy GenerativeReplay GenerativeReplayPlugin "
    "JointTraining LaMAML LearningToPrompt ObjectDetectionTemplate PNNStrategy PackNet VAETraining "
    "CurrentDataFeCAMUpdate CurrentDataNCMUpdate FeCAMOracle FeatureDistillationPlugin "
    "MemoryFeCAMUpdate MemoryNCMUpdate NCMOracle RARPlugin TrainGeneratorAfterExpPlugin"
).split()
_PROJECTION = 128  # the width of SCR's projection head (Mai et al., 2021, arXiv:2103.13885)


def is_baseline(kind: type) -> bool:
    """Tell whether a class is, or extends, one of Avalanche's strategies or method plugins."""
    is_upstream = any(cls.__module__.startswith("avalanche.training.") for cls in kind.__mro__)
    return is_upstream and not issubclass(kind, MethodPlugin)


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """List a class's arguments, with those of the bases to which it passes its keywords."""
    found: dict[str, inspect.Parameter] = {}
    for cls in kind.__mro__:
        if "__init__" in vars(cls) and cls is not object:
            own = inspect.signature(vars(cls)["__init__"]).parameters
            named = (p for p in own.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
            found = {parameter.name: parameter for parameter in named} | found
            passes_on = any(p.kind == p.VAR_KEYWORD for p in own.values())
            if not passes_on or cls.__module__.startswith("avalanche."):
                break
    return found


def defaults(kind: type, settings: Settings) -> Plain:
    """Return a baseline's options. One that has no default is the text ``required``."""
    usual = {"mem_size": 200, "memory_size": 2000, "subsample": 200, "fixed_memory": True}
    usual["batch_size_mem"] = settings.batch_size
    return {
        name: usual.get(name, "required") if p.default is p.empty else p.default
        for name, p in _parameters(kind).items()
        if name not in _SUPPLIED
    }


def size_option(kind: type) -> str | None:
    """Name the option that a memory budget sets, if the baseline runs with a small buffer."""
    names = () if issubclass(kind, ER_AML) else _parameters(kind)
    return next((name for name in names if name in ("mem_size", "memory_size")), None)


def options(kind: type, settings: Settings) -> Plain:
    """Check the run's options against the baseline's signature, and return all of them."""
    if any(cls.__name__ in _UNSUPPORTED for cls in kind.__mro__):
        raise ValueError(
            f"{kind.__name__} needs a model or a loop of its own. Train it from Python, and pass "
            "it to avalanche_realistic.experiments.results.write_run."
        )
    if issubclass(kind, BiC | BiCPlugin):
        raise ValueError("Avalanche's BiC fails on this version of torch. Use the method bic.")
    if settings.addons or settings.precision != "float32":
        raise ValueError(f"{settings.method} takes no add-on, and runs in float32 only.")
    values = defaults(kind, settings)
    for name, value in settings.options.items():
        require_one_of(f"option of {settings.method}", name, values)
        if isinstance(values[name], int | float) and isinstance(value, str):
            raise ValueError(f"The option {name} of {settings.method} is a number, not {value!r}.")
    values |= {name: value for name, value in settings.options.items() if value is not None}
    if missing := [name for name, value in values.items() if value == "required"]:
        raise ValueError(f"{settings.method} needs --options.{missing[0]}.")
    plain = bool | int | float | str | list | tuple | dict | None
    return {name: value for name, value in values.items() if isinstance(value, plain)}


class Features(nn.Module):
    """A backbone that takes images in [0, 1], and gives them its size and normalisation."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone, self.encoder = backbone, as_backbone(backbone)
        self.width = self.encoder.width
        for head in self.encoder.own_heads:
            head.requires_grad_(False)
        self.prepare = Preprocessor(self.encoder.input_spec, Transforms(), "raw")

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.features(self.prepare(images))


class PlainClassifier(nn.Module, BaseModel):
    """Features, and a linear layer with a row for every class from the start."""

    def __init__(self, features: Features, classes: int) -> None:
        super().__init__()
        self.features, self.classifier = features, nn.Linear(features.width, classes)

    def get_features(self, images: Tensor) -> Tensor:
        """Return what the linear layer reads."""
        return self.features(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images))


class SameRules(SupervisedPlugin):
    """Holds a baseline to our methods' rules: divergence is an error, and known tasks are used."""

    def __init__(self, task_aware: bool) -> None:
        super().__init__()
        self.task_aware = task_aware

    def after_training(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        if not torch.stack([p.isfinite().all() for p in strategy.model.parameters()]).all():
            raise Diverged(
                f"Training diverged in task {strategy.clock.train_exp_counter}: the weights are "
                "not finite. The learning rate is probably too high."
            )

    def after_eval_forward(
        self, strategy: SupervisedTemplate, *args: object, **kwargs: object
    ) -> None:
        if self.task_aware:
            strategy.mb_output = only_classes(strategy.mb_output, classes_of(strategy.experience))


def make_model(kind: type, backbone: nn.Module, classes: int) -> nn.Module:
    """Put the head that a baseline expects on a backbone."""
    features = Features(backbone)
    if not issubclass(kind, SCR):
        return PlainClassifier(features, classes)
    layers = nn.Linear(features.width, features.width), nn.ReLU()
    return SCRModel(features, nn.Sequential(*layers, nn.Linear(features.width, _PROJECTION)))


def _second_views(size: tuple[int, int]) -> Callable[[Tensor], Tensor]:
    """SCR contrasts each image with a changed copy. Avalanche's default would change nothing."""
    jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    crop = v2.RandomResizedCrop(size, scale=(0.2, 1.0))
    change = v2.Compose([crop, v2.RandomHorizontalFlip(), jitter, v2.RandomGrayscale(0.2)])
    return lambda images: torch.stack([change(image) for image in images]).clamp_(0, 1)


def _require_full_batches(benchmark: Benchmark, buffer: int, batch: int) -> None:
    counts = Counter(label for task in benchmark.task_images["train"] for label in task.targets)
    if min(buffer // len(counts), *counts.values()) < batch:
        raise ValueError(
            f"Avalanche's ER_AML hangs unless its buffer holds {batch} images of every class. "
            "Raise mem_size, lower the batch size, or use the method er_aml."
        )


def build(
    kind: type, model: nn.Module, benchmark: Benchmark, chosen: Plain, shared: Plain
) -> SupervisedTemplate:
    """Build a strategy, or a ``Naive`` with a plugin.

    :param model: From :func:`make_model`.
    :param chosen: From :func:`options`.
    :param shared: The optimizer, the plugins and the other arguments that all strategies have.
    """
    parameters, features = _parameters(kind), getattr(model, "features", None)
    is_lda = "slda_model" in parameters
    offered = {
        "model": model,
        "feature_extractor": features,
        "classifier": getattr(model, "classifier", None),
        "slda_model": features,
        "input_size": features.width if features and is_lda else [3, *benchmark.image_size],
        "num_classes": benchmark.n_classes,
        "cwr_layer_name": "classifier",
        "buffer_transform": None,
        "augmentations": _second_views(benchmark.image_size),
    }
    if (criterion := parameters.get("criterion")) is not None:  # a default one may keep state
        is_required = criterion.default is criterion.empty
        offered["criterion"] = nn.CrossEntropyLoss() if is_required else deepcopy(criterion.default)
    if issubclass(kind, ER_AML):
        _require_full_batches(benchmark, chosen["mem_size"], shared["train_mb_size"])
    own = {name: value for name, value in offered.items() if name in parameters} | chosen
    shared = shared | {"plugins": [*shared["plugins"], SameRules(benchmark.task_aware)]}
    if not issubclass(kind, BaseTemplate):
        return Naive(model=model, **shared | {"plugins": [kind(**own), *shared["plugins"]]})
    if is_lda:  # it takes no gradient step
        del shared["optimizer"]
        shared["plugins"] = [p for p in shared["plugins"] if not isinstance(p, SchedulePlugin)]
    return kind(**own, **shared)
