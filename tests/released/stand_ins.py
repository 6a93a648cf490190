"""The backbones and images behind the released run folders, equal on every machine."""

import numpy as np
import open_clip
import timm
import torch
from torch import nn

NAMES = ["red", "green", "blue", "yellow", "pink", "cyan"]


def backbone(name, *_, **__):
    """A tiny network of the named family, with weights from NumPy's legacy generator."""
    if name.startswith("ViT"):
        vision = {"image_size": 8, "patch_size": 4, "width": 8, "head_width": 4, "layers": 2}
        text = {"width": 8, "heads": 2, "layers": 1, "context_length": 12}
        model = open_clip.CLIP(8, vision, text)
    elif name.startswith("vit"):
        shape = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 3, "num_heads": 2}
        model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    else:
        model = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()),
            *(nn.Linear(36, 10), nn.Tanh()),
        )
    random = np.random.RandomState(0)
    for key, weight in sorted(model.named_parameters()):
        drawn = random.standard_normal(weight.shape or 1).reshape(weight.shape)
        is_scale = weight.ndim < 2 and not key.endswith("bias")
        drawn = 1 + drawn / 10 if is_scale else drawn / max(weight.shape[1:].numel(), 9) ** 0.5
        weight.data.copy_(torch.as_tensor(drawn))
    torch.manual_seed(0)
    return model


def images(count, seed):
    """So many noisy images of each class, and their labels."""
    patterns = np.random.RandomState(9).randint(0, 196, (6, 8, 8, 3))
    labels = np.tile(np.arange(6), count)
    noise = np.random.RandomState(seed).randint(0, 60, (len(labels), 8, 8, 3))
    return (patterns[labels] + noise).astype(np.uint8), labels


def save_data(path, each=4):
    (x_train, y_train), (x_test, y_test) = images(each, 0), images(2, 1)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez(path, class_names=np.array(NAMES), **arrays)


def probe():
    return torch.from_numpy(images(1, 2)[0]).permute(0, 3, 1, 2) / 255
