"""Strata's features: a sketch of what a frozen backbone computes at several depths."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.execution import full_precision
from avalanche_realistic.models.stages import extract_watching, stages
from avalanche_realistic.ops.sketch import sketch


def _windows(side: int, cells: int, like: Tensor) -> Tensor:
    """Rows that average over adaptive pooling's windows, which not every device can do itself."""
    cells = min(cells, side)
    place = torch.arange(side, device=like.device)
    cell = torch.arange(cells, device=like.device)[:, None]
    inside = ((place + 1) * cells > cell * side) & (place * cells < (cell + 1) * side)
    return inside.to(like) / inside.sum(1, keepdim=True)


def pooled(grid: Tensor, cells: int) -> Tensor:
    """The means of a batch x height x width x C map in ``cells`` x ``cells`` windows."""
    rows, columns = (_windows(side, cells, grid) for side in grid.shape[1:3])
    return torch.kron(rows, columns) @ grid.flatten(1, 2)


def _normalised(vectors: Tensor) -> Tensor:
    """Each vector by its own mean and variance, so that no other image has a say."""
    return F.layer_norm(vectors, vectors.shape[-1:]).flatten(1)


class Strata(nn.Module):
    """Three groups of features, sketched together.

    They are the backbone's output, the class and mean tokens of its last third, and coarse grids
    from a third, a half and two thirds of its depth.
    """

    def __init__(self, width: int, grid: int, shares: tuple[float, float, float]) -> None:
        super().__init__()
        self.width, self.grid, self.shares = width, grid, shares

    def forward(self, backbone: Any, images: Tensor) -> Tensor:
        depth = len(stages(backbone))
        middle = [math.ceil(depth * sixths / 6) - 1 for sixths in (2, 3, 4)]
        late: list[Tensor] = []
        grids: list[Tensor] = []

        def read(index: int, class_token: Tensor | None, grid: Tensor) -> None:
            with full_precision(grid):
                if index in middle:
                    grids.append(_normalised(pooled(grid.to(images), self.grid)))
                if index >= middle[-1]:
                    tokens = (class_token, pooled(grid.to(images), 1))
                    late.extend(_normalised(t.to(images)) for t in tokens if t is not None)

        output = [_normalised(extract_watching(backbone, images, read))]
        groups = zip((output, late, grids), self.shares, strict=True)
        used = [(torch.cat(group, 1), share) for group, share in groups if group and share]
        return sketch([group for group, _ in used], [share for _, share in used], self.width)


class StrataClassifier(Classifier):
    def __init__(self, backbone: nn.Module, strata: Strata, head: Any) -> None:
        super().__init__(backbone, head)
        self.strata = strata

    def encode(self, prepared: Tensor) -> Tensor:
        return self.strata(self.backbone, prepared)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.backbone, self.strata]
