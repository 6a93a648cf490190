"""SD-LoRA: fixed low-rank directions from old tasks, with magnitudes that keep learning."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.plugins.adapters.low_rank import (
    LowRankClassifier,
    Projection,
)
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.low_rank import LowRankPlugin
from avalanche_realistic.state.declarations import GrowingRows


class SDLoRAClassifier(LowRankClassifier):
    """All tasks' factors are stacked along the rank, so a step costs about the same at any task."""

    down: GrowingRows  # A and Bᵀ: both are ranks x blocks x (queries, values) x width
    up: GrowingRows
    magnitudes: nn.Parameter
    ranks: list[int]

    def __init__(self, backbone: Any) -> None:
        width = backbone.embed_dim
        super().__init__(backbone, LinearHead(width, bound=(3 / width) ** 0.5))
        down, up = (GrowingRows("parameter", len(backbone.blocks), 2, width) for _ in range(2))
        self.declare("parameter", down=down, up=up, magnitudes=nn.Parameter(torch.zeros(0)))
        self.note(ranks=[])

    def open(self, rank: int, magnitude: float) -> None:
        shape, bound = (rank, *self.down.live.shape[1:]), self.backbone.embed_dim**-0.5
        self.down.grow(torch.empty(shape).uniform_(-bound, bound))
        self.up.grow(torch.zeros(shape))
        self.ranks = [*self.ranks, rank]
        self.magnitudes = nn.Parameter(self.magnitudes.new_full([len(self.ranks)], magnitude))

    def _normalisers(self) -> Tensor:
        """For each rank, 1 / (‖A‖‖B‖) of its task; 1 for the current task, 0 for an empty one."""
        parts = []
        old = self.ranks[:-1]
        for down, up in zip(
            self.down.fixed.split(old or 1), self.up.fixed.split(old or 1), strict=True
        ):
            norms = down.norm(dim=(0, 3)) * up.norm(dim=(0, 3))
            parts.append((1 / norms).where(norms > 0, 0).expand(down.shape[:3]))
        return torch.cat([*parts, self.down.live.new_ones(self.down.live.shape[:3])])

    def _scales(self, normalisers: Tensor) -> Tensor:
        tasks = [task for task, rank in enumerate(self.ranks) for _ in range(rank)]
        return self.magnitudes[indices(tasks, normalisers), None, None] * normalisers

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        ups = self.up() * self._scales(self._normalisers())[..., None]
        pairs = []
        for down, up in zip(self.down().unbind(1), ups.unbind(1), strict=True):
            no_keys = up.new_zeros(up.shape[2], 0)
            spread = torch.block_diag(up[:, 0].T, no_keys, up[:, 1].T)
            pairs.append((down.transpose(0, 1).flatten(0, 1), spread))
        return pairs

    def training_projections(self, memo: Memo) -> list[Projection]:
        scales = self._scales(memo.once("normalisers", self._normalisers))
        old = len(self.down.fixed)
        branches: list[tuple[Tensor, ...]] = [(self.down.live, self.up.live, scales[old:])]
        if old:  # kept apart, so that no gradient is computed for the fixed factors
            branches.append((self.down.fixed, self.up.fixed, scales[:old]))
        by_block = [zip(*(part.unbind(1) for part in b), strict=True) for b in branches]
        layers = zip(self.qkv_layers, *by_block, strict=True)
        return [partial(_project, qkv, parts) for qkv, *parts in layers]


def _project(qkv: nn.Module, branches: list[Any], x: Tensor) -> Sequence[Tensor]:
    queries, keys, values = qkv(x).chunk(3, dim=2)
    for down, up, scales in branches:
        hidden = F.linear(x, down.transpose(0, 1).flatten(0, 1)).chunk(2, dim=2)
        queries = queries + F.linear(hidden[0] * scales[:, 0], up[:, 0].T)
        values = values + F.linear(hidden[1] * scales[:, 1], up[:, 1].T)
    return queries, keys, values


class SDLoRAPlugin(LowRankPlugin):
    """SD-LoRA (Wu et al., ICLR 2025, arXiv:2501.13198), as in the authors' code.

    Each task adds a low-rank update to the queries and values. Old updates keep their direction,
    and every task's magnitude is learned anew. Stores all factors, the magnitudes and the head.

    :param rank: One rank, or one for each task with the last repeated. The paper's
        rank-reduction schedule is ``[10, 10, 10, 10, 8, 8, 8, 8, 6]``.
    :param magnitude: What every magnitude is reset to when a task starts. The authors use 0.8.

    >>> plugin = SDLoRAPlugin(rank=[10, 10, 10, 10, 8, 8, 8, 8, 6])
    """

    paper_transforms = Transforms(crop=0.875, scale=(0.05, 1.0), flip=True)

    def __init__(self, *, rank: int | list[int] = 10, magnitude: float = 1.0, **shared: Any):
        super().__init__(**shared)
        self.rank, self.magnitude = rank, magnitude
        require_at_least(1, rank=rank if isinstance(rank, int) else min(rank, default=0))

    def _rank_of(self, task: int) -> int:
        return self.rank if isinstance(self.rank, int) else self.rank[min(task, len(self.rank) - 1)]

    def planned_bytes(self, plan: Plan) -> int:
        ranks = sum(map(self._rank_of, range(plan.tasks)))
        return plan.head + 4 * (4 * ranks * plan.width * len(plan.backbone.blocks) + plan.tasks)

    def build(self, backbone: Any) -> Classifier:
        return SDLoRAClassifier(backbone)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.open(self._rank_of(len(self.model.ranks)), self.magnitude)
