"""InfLoRA: low-rank updates confined to input directions that old tasks do not use."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models import parallel
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.execution import full_precision
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.ops.precision import wide
from avalanche_realistic.plugins.adapters.low_rank import (
    LowRankClassifier,
    Projection,
    peft_layer,
)
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.low_rank import LowRankPlugin
from avalanche_realistic.state.subspace import Subspace, check_threshold, rising_threshold


def free_directions(subspace: Subspace, moment: Tensor, rank: int) -> Tensor:
    """A: the strongest free input directions as rows, over √3. Zero rows where none is left."""
    vectors = subspace.free_spectrum(moment)[1][:, :rank]
    return F.pad(vectors, (0, rank - vectors.shape[1])).T / 3**0.5


class InfLoRAClassifier(LowRankClassifier):
    """Finished tasks are stacked factors. The current one is a peft layer in each block."""

    down: Tensor  # blocks x ranks x width
    up: Tensor  # blocks x (keys and values) x ranks
    in_progress = ("moments",)

    def __init__(self, backbone: Any) -> None:
        depth, width = len(backbone.blocks), backbone.embed_dim
        super().__init__(backbone, LinearHead(width))
        self.width = width
        down, up = torch.zeros(depth, 0, width), torch.zeros(depth, 2 * width, 0)
        self.declare("parameter", down=down, up=up)
        self.live: Any = nn.ModuleList()
        self.moments: list[Tensor] | None = None  # while set, training adds its inputs to them

    def open(self, rank: int) -> None:
        self.live = nn.ModuleList()
        pairs = zip(self.folded_weights(), self.qkv_layers, strict=True)
        self.live = nn.ModuleList(peft_layer(weight, qkv.bias, rank) for weight, qkv in pairs)

    def close(self) -> None:
        self.down, self.up = self._stacked()
        self.live = nn.ModuleList()

    def _stacked(self) -> tuple[Tensor, Tensor]:
        if not self.live:
            return self.down, self.up
        down = torch.stack([layer.lora_A.task.weight for layer in self.live])
        up = torch.stack([layer.lora_B.task.weight[self.width :] for layer in self.live])
        return torch.cat([self.down, down.detach()], 1), torch.cat([self.up, up.detach()], 2)

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        down, up = self._stacked()
        return list(zip(down, F.pad(up, (0, 0, self.width, 0)), strict=True))

    def training_projections(self, memo: Memo) -> list[Projection]:
        layers: list[Projection] = [partial(_split, layer) for layer in self.live]
        layers = layers or self.folded_projections()
        return _recording(layers, self.moments) if self.moments else layers

    def no_moments(self) -> list[Tensor]:
        return [wide(self.down.new_zeros(self.width, self.width)) for _ in self.down]

    @torch.no_grad()
    def input_moments(self, batches: Iterable[Tensor]) -> list[Tensor]:
        """For each block, the sum of x xᵀ over all tokens of the augmented images."""
        moments = self.no_moments()
        projections = _recording(self.folded_projections(), moments)
        for images in batches:
            prepared = self.prepare.standard(self.prepare.own(images), augment=True)
            self.run(prepared, projections, Memo(shared=True))
        return moments


def _split(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    return layer(x).chunk(3, dim=2)


def _recording(projections: Sequence[Projection], moments: list[Tensor]) -> list[Projection]:
    def record(moment: Tensor, projection: Projection, x: Tensor) -> Sequence[Tensor]:
        tokens = x.detach().flatten(0, 1)
        with full_precision(tokens):
            moment += wide(parallel.summed(tokens.T @ tokens))
        return projection(x)

    return [partial(record, *pair) for pair in zip(moments, projections, strict=True)]


class InfLoRAPlugin(LowRankPlugin):
    """InfLoRA (Liang and Li, CVPR 2024, arXiv:2404.00228).

    Each task trains the B of a low-rank update to the keys and values. Its A is fixed to the
    task's strongest input directions outside those of old tasks, which takes one pass over the
    data before training and one after. Stores the old directions, the head, and each task's
    factors: the authors merge these into the backbone, and we leave the backbone as it is.

    :param rank: Of each task's update.
    :param threshold: The share of the first task's input energy to protect.
    :param horizon: The expected number of tasks, over which the threshold rises towards 1 as in
        the paper. By default it stays constant.
    :param max_directions: The most that a task adds to a basis, whatever the threshold asks.
    :param online: Read each sample once: A comes from the first batch, and the old directions
        are gathered while training. This is our variant, not the authors'.

    >>> plugin = InfLoRAPlugin(horizon=10)
    """

    paper_transforms = Transforms("bilinear", scale=(0.08, 1.0), flip=True)

    def __init__(
        self,
        *,
        rank: int = 10,
        threshold: float = 0.95,
        horizon: int | None = None,
        max_directions: int | None = None,
        online: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_at_least(1, rank=rank, max_directions=max_directions)
        self.max_directions = max_directions
        check_threshold(threshold, horizon)
        self.rank, self.threshold, self.horizon, self.online = rank, threshold, horizon, online

    def resize(self, size: int) -> None:
        self.rank, self.max_directions = size, 4 * size  # on ViT-B, no limit at the paper's rank

    def planned_bytes(self, plan: Plan) -> int:
        basis = min(plan.width // 2, plan.tasks * (self.max_directions or plan.width))
        columns = basis + 3 * self.rank * plan.tasks
        return plan.head + 4 * columns * plan.width * len(plan.backbone.blocks)

    def build(self, backbone: Any) -> Classifier:
        spaces = (Subspace(backbone.embed_dim, compact=True) for _ in backbone.blocks)
        self.state.declare("feature", subspaces=nn.ModuleList(spaces))
        return InfLoRAClassifier(backbone)

    def _moments_of_task(self, strategy: Any) -> list[Tensor]:
        batches = self.batches(strategy, strategy.experience.dataset.train())
        return self.model.input_moments(images for images, _ in batches)

    @torch.no_grad()
    def _aim(self, moments: list[Tensor]) -> None:
        for layer, space, moment in zip(
            self.model.live, self.state.subspaces, moments, strict=True
        ):
            layer.lora_A.task.weight.copy_(free_directions(space, moment, self.rank))

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.open(self.rank)
        self.model.moments = None
        if not self.online:
            self._aim(self._moments_of_task(strategy))

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().before_forward(strategy)
        if self.online and self.model.moments is None:
            self._aim(self.model.input_moments([strategy.mb_x]))
            self.model.moments = self.model.no_moments()

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().after_backward(strategy)
        for layer in self.model.live:  # the queries' rows start at zero, and stay there
            layer.lora_B.task.weight.grad[: self.model.width] = 0

    def finish(self, strategy: Any) -> None:
        self.model.close()
        moments = self.model.moments if self.online else self._moments_of_task(strategy)
        task = len(self.state.trained) - 1
        threshold = rising_threshold(self.threshold, task, self.horizon)
        for space, moment in zip(self.state.subspaces, moments or (), strict=False):
            space.cover(moment, threshold, self.max_directions, one_short=task == 0)
        self.model.moments = None
