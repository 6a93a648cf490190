"""Every registered method, made small."""

from typing import NamedTuple

import pytest
import torch
from helpers import (
    NAMES,
    naive,
    steady_cnn,
    tiny_clip,
    tiny_cnn,
    tiny_vit,
)

from avalanche_realistic.experiments.assemble import plugin_class
from avalanche_realistic.experiments.recipes import methods
from avalanche_realistic.plugins import Transforms


class Case(NamedTuple):
    """How a method is made small. One that is not listed runs with no arguments on a tiny ViT."""

    backbone: object = tiny_vit
    options: dict = {}
    lr: float = 0.02
    epochs: int = 6


BRIEF_ALIGNMENT = {"alignment_epochs": 2, "draws": 16}
CASES = {
    "finetune": Case(lr=0.005),
    "joint": Case(lr=0.005),
    **dict.fromkeys(("gpm", "trgp", "api"), Case(tiny_cnn, {"threshold": 0.9}, lr=0.01, epochs=10)),
    **dict.fromkeys(
        ("zero_shot", "rapf", "moe_adapter"), Case(tiny_clip, {"class_names": NAMES[:8]})
    ),
    **dict.fromkeys(("task_models", "er_ace", "er_aml"), Case(tiny_cnn, lr=0.01)),
    **dict.fromkeys(("lwf", "ewc"), Case(steady_cnn, {"transforms": Transforms(pad=1)}, lr=0.003)),
    **dict.fromkeys(("icarl", "bic", "wa", "lucir"), Case(tiny_cnn, {"memory_size": 32}, lr=0.01)),
    **dict.fromkeys(("er", "derpp"), Case(tiny_cnn, {"transforms": Transforms(pad=1)}, lr=0.01)),
    **dict.fromkeys(("slca", "ssiat", "mos", "tuna"), Case(options=BRIEF_ALIGNMENT, epochs=3)),
    **dict.fromkeys(("aper", "ease"), Case(epochs=2)),
    "ocm": Case(steady_cnn, {"replay_size": 16, "projection_size": 8}, lr=0.01, epochs=10),
    "vae": Case(options={"hidden": 8}, lr=0.003),
    "strata": Case(options={"budget_mb": 0.05}),
    "ranpac": Case(options={"projection_size": 100}),
}
every_method = pytest.mark.parametrize("method", list(methods()))
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="No GPU.")]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def build(method, *others, optimizer=None, changes=None, **options):
    case = CASES.get(method, Case())
    backbone = case.backbone()
    plugin = plugin_class(method)(**case.options | (changes or {}))
    options = {"lr": case.lr, "train_epochs": case.epochs, **options}
    optimizer = optimizer and optimizer(backbone, case.lr)
    return naive(backbone, plugin, *others, optimizer=optimizer, **options), backbone
