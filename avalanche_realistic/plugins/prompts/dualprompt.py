"""DualPrompt: shared prefixes in early blocks, and one expert prefix for each task after them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import Backbone
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.prompts.base import (
    PromptPlugin,
    PromptPool,
    Prompts,
    check_prefix_lengths,
    checked_blocks,
)
from avalanche_realistic.state.declarations import GrowingRows


class DualPool(PromptPool):
    """The general prefixes, and each task's expert prefixes with their keys."""

    general: nn.Parameter  # blocks x length x width
    experts: GrowingRows  # tasks x blocks x length x width
    keys: GrowingRows  # tasks x blocks x width

    def __init__(
        self, width: int, blocks: tuple[list[int], list[int]], lengths: tuple[int, int]
    ) -> None:
        super().__init__()
        self.general_blocks, self.expert_blocks = blocks
        self.declare(
            "prompt",
            general=nn.Parameter(torch.rand(len(blocks[0]), lengths[0], width)),
            experts=GrowingRows("prompt", len(blocks[1]), lengths[1], width),
            keys=GrowingRows("prompt", len(blocks[1]), width),
        )

    def start_task(self) -> None:
        for table in (self.experts, self.keys):
            table.grow(torch.rand(1, *table.live.shape[1:]))

    def start_gently(self, is_first: bool) -> None:
        for values in (self.experts.live, self.keys.live, *[self.general] * is_first):
            values.sub_(0.5).mul_(0.02)

    def _similarity(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.einsum("bd,tld->lbt", F.normalize(queries), F.normalize(keys, dim=2))

    def forward(self, queries: Tensor) -> Prompts:
        def for_all(prefixes: Tensor) -> Tensor:
            return prefixes[:, None].expand(-1, len(queries), -1, -1)

        prefixes = dict(zip(self.general_blocks, for_all(self.general), strict=True))
        if len(self.keys.live) and self.training:
            prefixes |= zip(self.expert_blocks, for_all(self.experts.live[0]), strict=True)
        elif len(self.keys.live):
            experts, nearest = self.experts(), self._similarity(queries, self.keys()).argmax(2)
            prefixes |= {b: experts[nearest[i], i] for i, b in enumerate(self.expert_blocks)}
        return Prompts(prefixes=prefixes)

    def penalty(self, queries: Tensor) -> Tensor:
        return (1 - self._similarity(queries, self.keys.live)).sum()


class DualPromptPlugin(PromptPlugin):
    """DualPrompt, as CODA-Prompt's code implements it (Wang et al., ECCV 2022).

    The early blocks of a frozen vision transformer get a general prefix of extra keys and values,
    which all tasks share. The next blocks get an expert prefix for each task t. Training draws that
    task's key k_t towards the images' frozen features q::

        loss = CE + Σ (1 − cos(q, k_t))

    At test time each image takes, in each block, the expert whose key is nearest.

    It stores the prefixes, the keys and the head. The number of experts grows with the tasks.

    Paper: https://arxiv.org/abs/2204.04799

    :param general_length: The number of rows in a general prefix. Half are keys, and half are
        values.
    :param expert_length: The number of rows in an expert prefix.
    :param general_blocks: The blocks that get a general prefix. By default they are 0 and 1, or
        fewer in a ViT of under four blocks.
    :param expert_blocks: The blocks that get an expert prefix. By default they are the next three.

    >>> plugin = DualPromptPlugin(expert_length=40)
    """

    def __init__(
        self,
        *,
        general_length: int = 6,
        expert_length: int = 20,
        general_blocks: list[int] | None = None,
        expert_blocks: list[int] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_prefix_lengths(general_length=general_length, expert_length=expert_length)
        self.general_length, self.expert_length = general_length, expert_length
        self.general_blocks, self.expert_blocks = general_blocks, expert_blocks

    size_option = "expert_length"

    def sizes(self, plan: Plan) -> range:
        return range(2, 1000, 2)

    def make_pool(self, backbone: Backbone) -> PromptPool:
        depth, general, experts = backbone.depth, self.general_blocks, self.expert_blocks
        if general is None:
            general = [b for b in range(min(2, depth // 2)) if b not in (experts or ())]
        if experts is None:
            experts = list(range(max(general, default=-1) + 1, depth))[:3]
        checked_blocks([*general, *experts], backbone.depth, "general_blocks + expert_blocks")
        lengths = self.general_length, self.expert_length
        return DualPool(backbone.width, (general, experts), lengths)
