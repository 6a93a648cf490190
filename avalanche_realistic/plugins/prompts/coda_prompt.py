"""CODA-Prompt: each image's prefix is a weighted sum of components."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import Backbone
from avalanche_realistic.ops.subspace import orthonormal_after
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.prompts.base import (
    PromptPlugin,
    PromptPool,
    Prompts,
    check_prefix_lengths,
    checked_blocks,
)
from avalanche_realistic.state.declarations import GrowingRows


def fresh_rows(old: Tensor, count: int) -> Tensor:
    """Return random unit rows, orthogonal to each other and to ``old`` while there is room."""
    rows = F.normalize(torch.randn(count, old.shape[1], dtype=torch.float64))
    if (room := old.shape[1] - len(old)) > 0 and not old.is_meta:
        rows[:room] = orthonormal_after(old.detach().cpu().double().T, rows[:room].T).T
    return rows


def component_weights(queries: Tensor, attention: Tensor, keys: Tensor) -> Tensor:
    """Return cos(query ⊙ attention_j, key_j) for each query and each component j."""
    lengths = (queries.square() @ attention.square().T).clamp(min=1e-24).sqrt()
    return queries @ (attention * F.normalize(keys)).T / lengths


def orthogonality_error(rows: Tensor) -> Tensor:
    """Return the mean squared distance of the rows' Gram matrix from the identity."""
    return (rows @ rows.T - torch.eye(len(rows), device=rows.device)).square().mean()


class CodaPool(PromptPool):
    """An image's prefix is Σ_j cos(query ⊙ attention_j, key_j) · component_j."""

    components: GrowingRows  # each of the three is rows x blocks x numbers
    keys: GrowingRows
    attention: GrowingRows

    def __init__(self, width: int, blocks: list[int], length: int, count: int, mu: float) -> None:
        super().__init__()
        self.width, self.blocks, self.count, self.mu = width, blocks, count, mu
        self.declare(
            "prompt",
            components=GrowingRows("prompt", len(blocks), length * width),
            keys=GrowingRows("prompt", len(blocks), width),
            attention=GrowingRows("prompt", len(blocks), width),
        )

    def _tables(self) -> tuple[GrowingRows, ...]:
        return self.components, self.keys, self.attention

    def start_task(self) -> None:
        for table in self._tables():
            table.grow(torch.stack([fresh_rows(old, self.count) for old in table().unbind(1)], 1))

    def forward(self, queries: Tensor) -> Prompts:
        by_block = zip(self.blocks, *(table().unbind(1) for table in self._tables()), strict=True)
        prefixes = {
            block: (component_weights(queries, attention, keys) @ parts).unflatten(
                1, (-1, self.width)
            )
            for block, parts, keys, attention in by_block
        }
        return Prompts(prefixes=prefixes)

    def penalty(self, queries: Tensor) -> Tensor | None:
        if not self.mu:
            return None
        errors = [orthogonality_error(r) for table in self._tables() for r in table().unbind(1)]
        return self.mu * torch.stack(errors).sum()


class CodaPromptPlugin(PromptPlugin):
    """CODA-Prompt: decomposed attention-based prompting (Smith et al., CVPR 2023).

    Some blocks of a frozen vision transformer get a prefix, which is a few extra keys and values.
    Each image's prefix is a weighted sum of learned components P_j::

        prefix = Σ_j cos(q ⊙ A_j, K_j) P_j

    Here q is the image's frozen feature, and A_j and K_j are a component's attention vector and
    key. Each task adds components that start orthogonal to the old ones, which are then fixed. The
    number of tasks need not be known.

    It stores the components, their keys and attention vectors, and the head.

    Paper: https://arxiv.org/abs/2211.13218

    :param components_per_task: The number of components that each task adds. The authors use 100
        divided by the number of tasks.
    :param length: The number of rows in a prefix. Half are keys, and half are values.
    :param blocks: The blocks that get a prefix. By default the first five.
    :param orthogonality: The weight of the orthogonality penalty: 0 in the authors' code.

    >>> plugin = CodaPromptPlugin(components_per_task=20)
    """

    def __init__(
        self,
        *,
        components_per_task: int = 10,
        length: int = 8,
        blocks: list[int] | None = None,
        orthogonality: float = 0.0,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_prefix_lengths(length=length)
        require_at_least(1, components_per_task=components_per_task, length=length)
        require_at_least(0, orthogonality=orthogonality)
        self.components_per_task, self.length = components_per_task, length
        self.blocks, self.orthogonality = blocks, orthogonality

    size_option = "components_per_task"

    def sizes(self, plan: Plan) -> range:
        return range(1, 10_000)

    def make_pool(self, backbone: Backbone) -> PromptPool:
        blocks = checked_blocks(self.blocks or range(backbone.depth)[:5], backbone.depth, "blocks")
        count = self.components_per_task
        return CodaPool(backbone.width, blocks, self.length, count, self.orthogonality)
