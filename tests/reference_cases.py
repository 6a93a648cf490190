"""The short runs on which each method was compared with a reference implementation.

Weights, images and starting values come from NumPy's legacy generator, and all else that is random
is fixed, so a run is the same on every machine. The numbers in ``references/`` hold only for the
runs as they are defined here. A parameter's name seeds its values, so it is part of the definition.
"""

from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple
from unittest.mock import patch
from zlib import crc32

import numpy as np
import open_clip
import timm
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import TensorDataset

from avalanche_realistic import plugins

CLASSES_PER_TASK = 3
IMAGES_PER_CLASS = 6
NAMES = ["apple", "bear", "cloud", "dolphin", "forest", "lamp", "otter", "rocket", "tulip"]
HEAD = "*.table.live"


def draw(name, shape):
    """Standard normal numbers that depend only on the name and the shape."""
    generator = np.random.RandomState(crc32(name.encode()))
    return torch.from_numpy(np.asarray(generator.standard_normal(tuple(shape))))


def permutation(count):
    return torch.from_numpy(np.random.RandomState(count).permutation(count))


@contextmanager
def fixed_draws():
    """Make every shuffle and every noise depend only on its size, and switch dropout off."""

    def randn(*shape, dtype=None, **_):
        shape = shape if isinstance(shape[0], int) else shape[0]
        return draw("noise", shape[-2:]).to(dtype or torch.get_default_dtype()).expand(shape) * 1

    replacements = {
        "torch.randperm": lambda count, **_: permutation(count),
        "torch.randn": randn,
        "torch.randn_like": lambda like: draw("noise", like.shape[-1:]).to(like).expand_as(like),
        "torch.nn.functional.dropout": lambda inputs, *_, **__: inputs,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield


@contextmanager
def fixed_choices():
    """Make ER-AML take the first candidate, and OCM's augmentation a plain mirror image."""
    with (
        patch("torch.rand", lambda *shape, **options: 0.4 * torch.ones(*shape, **options)),
        patch("torch.Tensor.uniform_", lambda self, low=0, high=1, **_: self.fill_(high)),
    ):
        yield


@torch.no_grad()
def with_drawn_weights(model):
    for name, weight in model.double().named_parameters():
        values = draw(name, weight.shape)
        if weight.ndim > 1:
            weight.copy_(values / weight[0].numel() ** 0.5)
        else:
            weight.copy_(0.1 * values + name.endswith("weight") + 2 * (name == "logit_scale"))
    return model


def vit():
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 6, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)


def clip():
    vision = {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2}
    text = {"width": 8, "heads": 1, "layers": 2, "context_length": 12}
    return open_clip.CLIP(12, vision, text, quick_gelu=True)


def alexnet():
    """The layers of GPM's AlexNet, with far fewer channels."""
    layers = []
    for before, after, kernel in ((3, 4, 4), (4, 6, 3), (6, 4, 2)):
        layers += [nn.Conv2d(before, after, kernel, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for before in (16, 48):
        layers += [nn.Linear(before, 48, bias=False), nn.BatchNorm1d(48), nn.ReLU()]
    return nn.Sequential(*layers)


def cnn(norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 4, stride=4), norm(6), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(96, 12), nn.Tanh()),
    )


def cnn_without_batch_norm():
    """For the methods whose reference groups the same images into other forward passes."""
    return cnn(partial(nn.GroupNorm, 1))


class Case(NamedTuple):
    """One short run.

    :param starts: The patterns of the parameters that start at random, besides the head.
    """

    plugin: str
    backbone: object
    optimizer: object
    options: dict = {}
    schedule: dict = {"shape": "constant"}
    starts: tuple = ()
    tasks: int = 3
    epochs: int = 3
    batch_size: int = 8

    def images(self, name, labels):
        """Noise around a pattern for each class."""
        shape = (3, 32, 32) if self.backbone is alexnet else (3, 16, 16)
        return draw("classes", (len(NAMES), *shape))[labels] + draw(name, (len(labels), *shape))

    def training_set(self):
        labels = torch.arange(self.tasks * CLASSES_PER_TASK).repeat_interleave(IMAGES_PER_CLASS)
        return self.images("training", labels), labels

    def probe(self):
        return self.images("probe", torch.tensor([0, 2, 4, 7]))


LATE_COSINE = {"shape": "quarter_cosine", "delay": 1}
ADAM = partial(Adam, lr=0.01)
MOMENTUM = partial(SGD, lr=0.1, momentum=0.9)
DECAY = partial(MOMENTUM, weight_decay=5e-4)
CODA = Case("CodaPromptPlugin", vit, ADAM, {"components_per_task": 2}, LATE_COSINE, ("pool.*",))
MOE = Case(
    "MoEAdapterPlugin",
    clip,
    partial(AdamW, lr=0.01, weight_decay=0.0),
    {"class_names": NAMES, "rank": 4},
    {"shape": "warmup_cosine", "warmup": 4},
    ("*.down.weight",),
)
RAPF = Case(
    "RAPFPlugin",
    clip,
    ADAM,
    {"class_names": NAMES, "classes_per_step": 2, "pair_distance": 0.9},
    {"shape": "steps", "milestones": [1, 2]},
    ("adapter.weight",),
)
PROJECTION = {"horizon": 10, "batch_statistics": True}
# One batch holds a task and all exemplars, so their order does not matter.
REHEARSAL = {"options": {"memory_size": 12}, "epochs": 4, "batch_size": 64}
RESERVOIR = {"options": {"replay_size": 10}, "epochs": 1, "batch_size": 6}
ADAPTERS = Case("", vit, DECAY, {"adapter_rank": 4}, {"shape": "cosine"}, ("*.down.weight",))
# Later sets start as copies of the first. Seven epochs of alignment go past TUNA's period.
SETS = ADAPTERS._replace(
    options={"adapter_rank": 16, "alignment_epochs": 7}, starts=("sets.0.*.down.weight",)
)


def variant(case, plugin, **options):
    return case._replace(plugin=plugin, options=case.options | options)


CASES = {
    "coda_prompt": CODA,
    "coda_prompt_orthogonality": CODA._replace(options={**CODA.options, "orthogonality": 0.1}),
    "dualprompt": Case("DualPromptPlugin", vit, ADAM, {}, LATE_COSINE, ("pool.*",)),
    "l2p": Case("L2PPlugin", vit, ADAM, starts=("pool.*",), epochs=1, batch_size=1),
    "l2p_batch_voting": Case("L2PPlugin", vit, ADAM, {"batch_voting": True}, starts=("pool.*",)),
    "inflora": Case("InfLoRAPlugin", vit, ADAM, {"rank": 2, "horizon": 3}, LATE_COSINE),
    "sd_lora": Case(
        "SDLoRAPlugin", vit, MOMENTUM, {"rank": 2, "magnitude": 0.8}, starts=("down.live",)
    ),
    "ranpac": Case(
        "RanPACPlugin",
        vit,
        DECAY,
        {"projection_size": 40, "adapter_rank": 4, "seed": 0},
        {"shape": "cosine"},
        ("*.down.weight",),
    ),
    "aper": variant(ADAPTERS, "APERPlugin"),
    "ease": variant(ADAPTERS, "EASEPlugin"),
    "ssiat": variant(ADAPTERS, "SSIATPlugin", margin=0.1, later_epochs=2)._replace(
        optimizer=partial(DECAY, lr=0.01)
    ),
    "mos": variant(SETS, "MOSPlugin", merging="paper"),
    "mos_as_coded": variant(SETS, "MOSPlugin", merging="code"),
    "tuna": variant(SETS, "TUNAPlugin", partner="universal"),
    "tuna_as_coded": variant(SETS, "TUNAPlugin", partner="newest", orthogonality=1.0, ageing=True),
    "slca": Case(
        "SLCAPlugin", vit, partial(DECAY, lr=0.01), {}, {"shape": "steps", "milestones": [2]}
    ),
    "fecam": Case("FeCAMPlugin", vit, MOMENTUM),
    "fecam_off_diagonal": Case(
        "FeCAMPlugin", vit, MOMENTUM, {"shrinkage": 10, "off_diagonal_shrinkage": 10}
    ),
    "layup": Case("LayUPPlugin", vit, MOMENTUM, {"layers": 3, "tuning": "none"}),
    "layup_adapter": variant(ADAPTERS, "LayUPPlugin", layers=3, tuning="adapter")._replace(
        optimizer=partial(AdamW, lr=0.003, weight_decay=5e-4)
    ),
    "moe_adapter": MOE,
    "moe_adapter_five_experts": MOE._replace(options={**MOE.options, "experts": 5}),
    "rapf": RAPF,
    "rapf_shrinkage": RAPF._replace(options={**RAPF.options, "shrinkage": True}),
    "gpm": Case("GPMPlugin", alexnet, partial(SGD, lr=0.05), PROJECTION, batch_size=9),
    "trgp": Case(
        "TRGPPlugin",
        alexnet,
        partial(SGD, lr=0.05),
        {**PROJECTION, "train_norms": True},
        batch_size=9,
    ),
    "api": Case("APIPlugin", alexnet, partial(SGD, lr=0.01), PROJECTION, batch_size=9),
    "lwf": Case("LwFPlugin", cnn, DECAY),
    "ewc": Case("EWCPlugin", cnn_without_batch_norm, MOMENTUM, {"strength": 5.0}, batch_size=6),
    "icarl": Case("ICaRLPlugin", cnn, DECAY, **REHEARSAL),
    "wa": Case(
        "WAPlugin", cnn, DECAY, **REHEARSAL | {"options": {"memory_size": 12, "clip": False}}
    ),
    "lucir": Case("LUCIRPlugin", cnn, DECAY, **REHEARSAL),
    "bic": Case(
        "BiCPlugin",
        cnn,
        DECAY,
        **REHEARSAL | {"options": {"memory_size": 60, "held_out": 0.34}, "tasks": 2},
    ),
    "er": Case("ERPlugin", cnn, partial(SGD, lr=0.02), {"replay_size": 10}),
    "derpp": Case(
        "DERPlusPlusPlugin", cnn, partial(SGD, lr=0.02), {"replay_size": 10, "n_classes": 9}
    ),
    "er_ace": Case("ERACEPlugin", cnn, partial(SGD, lr=0.02), **RESERVOIR),
    "er_aml": Case("ERAMLPlugin", cnn_without_batch_norm, partial(SGD, lr=0.02), **RESERVOIR),
    "ocm": Case(
        "OCMPlugin",
        cnn_without_batch_norm,
        partial(SGD, lr=0.005, momentum=0.9),
        **RESERVOIR | {"options": {"projection_size": 11}, "starts": ("projector.*",)},
    ),
}


class Watcher(SupervisedPlugin):
    """Gives new parameters their starting values, and records the loss of every step."""

    def __init__(self, case):
        super().__init__()
        self.case, self.task, self.losses, self.started = case, 0, [], set()

    def start(self, name, values):
        values.copy_(0.3 * draw(f"{name} {self.task}", values.shape))

    @torch.no_grad()
    def start_new_parameters(self, model):
        named = dict(model.named_parameters())
        for name, parameter in named.items():
            key = self.task if fnmatchcase(name, HEAD) else parameter  # a head is regrouped
            if key in self.started:
                continue
            self.started.add(key)
            if fnmatchcase(name, HEAD) and "n_classes" in self.case.options:
                if not self.task:  # DER++ has all its rows from the start
                    self.start(name, parameter)
            elif fnmatchcase(name, HEAD):
                if not (self.case.plugin == "LUCIRPlugin" and self.task):  # it imprints its rows
                    self.start(name, parameter[-CLASSES_PER_TASK:])
            elif any(fnmatchcase(name, pattern) for pattern in self.case.starts):
                self.start(name, parameter)
            elif name.endswith(".extra") and len(mixers := named[name[:-5] + "mixers.live"]):
                # API's new weights start at zero, since the signs of its mixers are arbitrary.
                parameter[:, -len(mixers) :] = 0

    def before_training_exp(self, strategy, *args, **kwargs):
        self.start_new_parameters(strategy.model)

    def after_backward(self, strategy, *args, **kwargs):
        self.losses.append(strategy.loss.item())


@torch.no_grad()
def probe_logits(case, model, task):
    """The logits of the classes so far. A projection method is told each class's task."""
    model.eval()
    if case.backbone is not alexnet:
        return model(case.probe())[:, : CLASSES_PER_TASK * (task + 1)]
    by_task = (model(case.probe(), task=t).split(CLASSES_PER_TASK, 1)[t] for t in range(task + 1))
    return torch.cat(list(by_task), 1)


def run(case):
    """Train in a stock Naive. Returns each step's loss, and the probe's logits after each task."""
    images, labels = case.training_set()
    tasks = list(map(TensorDataset, images.chunk(case.tasks), labels.chunk(case.tasks)))
    for task in tasks:
        task.targets = task.tensors[1].tolist()
    benchmark = benchmark_from_datasets(train=list(map(as_classification_dataset, tasks)))
    backbone, watcher = with_drawn_weights(case.backbone()), Watcher(case)
    method = getattr(plugins, case.plugin)(
        preprocess="prepared", initialization="paper", **case.options
    )
    strategy = Naive(
        model=backbone,
        optimizer=case.optimizer(backbone.parameters()),
        train_mb_size=case.batch_size,
        train_epochs=case.epochs,
        plugins=[method, plugins.SchedulePlugin(**case.schedule), watcher],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    if case.backbone is alexnet:  # TRGP and API use the new head before any plugin's next hook
        backbone.register_forward_pre_hook(lambda *_: watcher.start_new_parameters(strategy.model))
    logits = []
    with fixed_draws(), fixed_choices():
        for watcher.task, experience in enumerate(benchmark.train_stream):
            strategy.train(experience)
            logits.append(probe_logits(case, strategy.model, watcher.task).tolist())
    return {"losses": watcher.losses, "logits": logits}
