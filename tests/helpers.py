"""Tiny real models and easy data, shared by the tests."""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn

from avalanche_realistic.testing import tiny_clip, tiny_cnn, tiny_vit
from avalanche_realistic.testing.colours import (  # noqa: F401
    COLOURS,
    NAMES,
    TASKS,
    as_floats,
    colour_benchmark,
    colour_source,
    coloured,
    probe_images,
    upstream_benchmark,
)
from avalanche_realistic.testing.contract import naive, train_and_test  # noqa: F401


def steady_cnn(seed=0):
    """Without batch norms, which make OCM's few steps on plain colours a matter of luck."""
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 4, stride=4), nn.GroupNorm(1, 32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 32), nn.Tanh()),
    )


def backbone_named(name, *_):
    """A tiny stand-in for the model that a run would build or download."""
    if name.startswith("ViT"):
        return tiny_clip()
    return tiny_vit() if name.startswith("vit") else tiny_cnn()


def save_npz(path, train=11, test=4, classes=8, **changes):
    (x_train, y_train), (x_test, y_test) = coloured(train, classes), coloured(test, classes, seed=1)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    arrays = {**arrays, "class_names": np.array(NAMES[:classes]), **changes}
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return path


def start(strategy, experience):
    """Take a strategy up to just before the first step of an experience."""
    strategy.is_training, strategy.experience = True, experience
    strategy._before_training()
    strategy._before_training_exp()
    return strategy


def meta_vit_base():
    with torch.device("meta"):
        return timm.create_model("vit_base_patch16_224", num_classes=0)


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())
