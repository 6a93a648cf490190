"""The one prompt mechanism: a query from the frozen ViT chooses what a second pass is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avalanche_realistic.models.backbones import vit
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.state.declarations import Stateful


class Prompts(NamedTuple):
    """What each image of a batch is given.

    :param front: Tokens before the class token. Their mean output is then the feature.
    :param prefixes: For some blocks, extra keys and values.
    """

    front: Tensor | None = None
    prefixes: Mapping[int, Tensor] = {}


class PromptPool(Stateful):
    """Called on a batch of queries, it gives their :class:`Prompts`."""

    rows_per_task = 1  # what each of its growing tables gains

    def grow(self) -> None:
        """Start a task."""

    def penalty(self, queries: Tensor) -> Tensor | None:
        """The pool's term of the loss."""
        raise NotImplementedError


class PromptedClassifier(Classifier):
    """A frozen ViT, a pool of prompts and a linear head."""

    def __init__(self, backbone: Any, pool: PromptPool) -> None:
        super().__init__(backbone, LinearHead(backbone.embed_dim))
        self.pool = pool

    def features(self, images: Tensor, memo: Memo) -> Tensor:
        images = self.prepare.own(images)
        prepared = self.prepare.standard(images, augment=self.training)
        if self.prepare.augments:
            with torch.no_grad():
                queries = self.by_rows(lambda rows: self.encode(prepared[rows]), prepared, memo)
        else:
            queries = self.cached_features(images, memo)
        memo.last["queries"] = queries
        front, prefixes = self.pool(queries)

        def run(part: slice) -> Tensor:
            edits = {block: vit.BlockEdit(prefix[part]) for block, prefix in prefixes.items()}
            if front is None:
                return vit.class_token(self.backbone, prepared[part], edits)
            tokens = vit.tokens(self.backbone, prepared[part], edits, front.shape[1], front[part])
            return self.backbone.fc_norm(tokens.mean(1))

        return self.by_rows(run, prepared, memo)


def checked_blocks(blocks: Sequence[int], backbone: Any, name: str) -> list[int]:
    depth = len(backbone.blocks)
    if len(set(blocks)) < len(blocks) or not set(blocks) <= set(range(depth)):
        raise ValueError(
            f"{name}={list(blocks)} must name distinct blocks of this ViT, from 0 to {depth - 1}."
        )
    return list(blocks)


def check_prefix_lengths(**lengths: int) -> None:
    for name, length in lengths.items():
        if length < 0 or length % 2:
            raise ValueError(f"{name} must be even (half keys, half values), but is {length}.")
