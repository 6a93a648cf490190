"""Strata's features: a sketch of many layers of the backbone."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import Backbone
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.execution import full_precision
from avalanche_realistic.ops.sketch import sketch
from avalanche_realistic.plugins.frozen.discriminant import DiscriminantHead


def _windows(side: int, cells: int, dtype: torch.dtype) -> Tensor:
    """Rows that average over adaptive pooling's windows, which not every device can do itself."""
    cells = min(cells, side)
    place, cell = torch.arange(side), torch.arange(cells)[:, None]
    inside = ((place + 1) * cells > cell * side) & (place * cells < (cell + 1) * side)
    return inside.to(dtype) / inside.sum(1, keepdim=True)


@lru_cache(64)
def _averages(sides: torch.Size, cells: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.kron(*(_windows(side, cells, dtype) for side in sides)).to(device)


def pooled(grid: Tensor, cells: int) -> Tensor:
    """Return the means of a batch x height x width x C map in ``cells`` x ``cells`` windows."""
    return _averages(grid.shape[1:3], cells, grid.dtype, grid.device) @ grid.flatten(1, 2)


def read_strata(backbone: Backbone, images: Tensor, cells: int) -> list[list[Tensor]]:
    """Return three groups of tensors, each batch x vectors x channels.

    They are the backbone's output, the class and mean tokens of its last third, and coarse grids
    from a third, a half and two thirds of its depth.
    """
    depth = backbone.depth
    middle = [math.ceil(depth * sixths / 6) - 1 for sixths in (2, 3, 4)]
    late: list[Tensor] = []
    grids: list[Tensor] = []

    def read(index: int, class_token: Tensor | None, grid: Tensor) -> None:
        with full_precision(grid):
            if index in middle:
                grids.append(pooled(grid.to(images), cells))
            if index >= middle[-1]:
                if class_token is not None:  # a view would keep all the other tokens alive
                    late.append(class_token[:, None].to(images, copy=True))
                late.append(pooled(grid.to(images), 1))

    return [[backbone.features(images, tap=read)[:, None]], late, grids]


def sketch_strata(groups: Sequence[list[Tensor]], shares: Sequence[float], width: int) -> Tensor:
    """Hash the layers' vectors into one sketch for each image.

    Each vector is normalised by its own mean and variance, so the sketch depends on no other image.
    """
    used = [(group, share) for group, share in zip(groups, shares, strict=True) if group and share]
    rows = [
        torch.cat([F.layer_norm(vectors, vectors.shape[2:]).flatten(1) for vectors in group], 1)
        for group, _ in used
    ]
    return sketch(rows, [share for _, share in used], width)


class Strata(nn.Module):
    """Computes the sketch. As a module, it has its settings in the feature cache's key."""

    def __init__(self, width: int, grid: int, shares: Sequence[float]) -> None:
        super().__init__()
        self.width, self.grid, self.shares = width, grid, tuple(shares)

    def forward(self, backbone: Backbone, images: Tensor) -> Tensor:
        return sketch_strata(read_strata(backbone, images, self.grid), self.shares, self.width)


class StrataClassifier(Classifier[DiscriminantHead]):
    """A frozen backbone whose features are the sketch of its layers."""

    def __init__(self, backbone: nn.Module, strata: Strata, head: DiscriminantHead) -> None:
        super().__init__(backbone, head)
        self.strata = strata

    def encode(self, view: Tensor) -> Tensor:
        return self.strata(self.encoder, view)

    def encoder_parts(self) -> list[nn.Module]:
        return [*super().encoder_parts(), self.strata]
