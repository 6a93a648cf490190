"""InfLoRA: low-rank updates confined to input directions that old tasks do not use."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.benchmarks.experiences import whole_experience
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.classifier import PassContext
from avalanche_realistic.models.execution import full_precision
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.ops.flops import counted_once
from avalanche_realistic.ops.linear import outer_sum
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.plugins.adapters.low_rank import (
    LowRankClassifier,
    LowRankPlugin,
    Projection,
)
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import GrowingModules, Stateful
from avalanche_realistic.state.subspace import Subspace, check_threshold, rising_threshold
from avalanche_realistic.strategy import Strategy


def free_directions(subspace: Subspace, moment: Tensor, rank: int) -> Tensor:
    """Return the fixed factor A of a task's update B A.

    Its rows are the leading singular vectors of the task's inputs, after the old tasks' directions
    have been projected out. The authors divide them by √3. Where no direction is left, rows are 0.
    """
    vectors = subspace.free_spectrum(moment)[1][:, :rank]
    return F.pad(vectors, (0, rank - vectors.shape[1])).T / 3**0.5


def _peft_layer(weight: Tensor, bias: Tensor | None, rank: int) -> nn.Module:
    """Return one of peft's LoRA layers around a fixed weight. A is frozen, and B starts at zero."""
    from peft import LoraConfig
    from peft.tuners.lora import Linear

    base = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    base.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        base.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    layer = Linear(base, "task", config=LoraConfig(r=rank), r=rank, lora_alpha=rank)
    layer.lora_A.requires_grad_(False)
    return layer


class InfLoRAClassifier(LowRankClassifier):
    """Finished tasks are stacked factors. The current one is a peft layer in each block.

    :ivar moments: While these are set, training adds each block's input moments to them.
    """

    down: Tensor  # blocks x ranks x width
    up: Tensor  # blocks x (keys and values) x ranks
    live: GrowingModules[nn.Module]
    moments: list[Tensor] | None

    def __init__(self, backbone: nn.Module, rank: int) -> None:
        super().__init__(backbone, LinearHead(width := as_backbone(backbone).width))
        self.width, self.rank, depth = width, rank, self.encoder.depth
        down, up = torch.zeros(depth, 0, width), torch.zeros(depth, 2 * width, 0)
        self.declare("parameter", down=down, up=up, live=GrowingModules(self._next_layer))
        self.declare("feature", lifetime="task", moments=None)

    @torch.no_grad()
    def _next_layer(self) -> nn.Module:
        qkv, block = self.encoder.qkv_layers[len(self.live)], len(self.live)
        up = F.pad(self.up[block], (0, 0, self.width, 0))
        return _peft_layer(torch.addmm(qkv.weight, up, self.down[block]), qkv.bias, self.rank)

    def live_factors(self) -> list[tuple[Tensor, Tensor]]:
        """Return the current task's A and B in each block."""
        names = "lora_A.task.weight", "lora_B.task.weight"
        return [(m.get_parameter(names[0]), m.get_parameter(names[1])) for m in self.live]

    def start_task(self, classes: list[int]) -> None:
        super().start_task(classes)
        self._add_live_layers()

    def _add_live_layers(self) -> None:
        self.live.clear()
        for _ in self.down:
            self.live.grow(freeze_earlier=False)

    def end_task(self) -> None:
        """Stack the current task's factors on the earlier ones."""
        self.down, self.up = self._stacked()
        self.live.clear()

    @torch.no_grad()
    def reopen_task(self) -> None:
        """Undo :meth:`end_task`."""
        last = zip(self.down[:, -self.rank :], self.up[..., -self.rank :], strict=True)
        self.down, self.up = self.down[:, : -self.rank], self.up[..., : -self.rank]
        self._add_live_layers()
        for (a, b), (down, up) in zip(self.live_factors(), last, strict=True):
            a[:], b[self.width :] = down, up

    def _stacked(self) -> tuple[Tensor, Tensor]:
        if not self.live:
            return self.down, self.up
        down, up = (torch.stack(parts).detach() for parts in zip(*self.live_factors(), strict=True))
        return torch.cat([self.down, down], 1), torch.cat([self.up, up[:, self.width :]], 2)

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        down, up = self._stacked()
        return list(zip(down, F.pad(up, (0, 0, self.width, 0)), strict=True))

    def training_projections(self, context: PassContext) -> list[Projection]:
        layers: list[Projection] = [partial(_split, layer) for layer in self.live]
        layers = layers or self.folded_projections()
        return _recording(layers, self.moments) if self.moments else layers

    def no_moments(self) -> list[Tensor]:
        """Return a zero matrix for each block, to sum input moments into."""
        return [to_float64(self.down.new_zeros(self.width, self.width)) for _ in self.down]

    @torch.no_grad()
    def input_moments(self, batches: Iterable[Tensor]) -> list[Tensor]:
        """Return, for each block, the sum of x xᵀ over all tokens of the augmented images."""
        moments = self.no_moments()
        projections = _recording(self.folded_projections(), moments)
        flops: dict[Hashable, int] = {}
        for images in batches:
            view = self.prepare.standard(self.prepare.apply_custom(images), augment=True)
            with counted_once(flops, view.shape):
                self.features(view, projections, PassContext(shared=True))
        return moments


def _split(layer: nn.Module, x: Tensor) -> Sequence[Tensor]:
    return layer(x).chunk(3, dim=2)


def _recording(projections: Sequence[Projection], moments: list[Tensor]) -> list[Projection]:
    def record(moment: Tensor, projection: Projection, x: Tensor) -> Sequence[Tensor]:
        tokens = x.detach().flatten(0, 1)
        with full_precision(tokens):
            moment += to_float64(parallel.summed(outer_sum(tokens, tokens)))
        return projection(x)

    return [partial(record, *pair) for pair in zip(moments, projections, strict=True)]


class _OldInputs(Stateful):
    subspaces: Sequence[Subspace]  # one for each block


class InfLoRAPlugin(LowRankPlugin[InfLoRAClassifier]):
    """InfLoRA: interference-free low-rank adaptation (Liang and Li, CVPR 2024).

    Each task adds a low-rank update to the key and value weights of a frozen vision transformer.
    The factor A is fixed so that the update hardly changes the outputs for old tasks, and only B is
    trained::

        W_t = W_(t−1) + B_t A_t

    The rows of A are the strongest directions of the task's inputs, after the directions that old
    tasks use have been projected out. Finding these takes one pass over the data before training
    and one after.

    It stores the old tasks' directions, the head, and each task's factors. The authors merge the
    factors into the backbone, whereas we leave the backbone as it is.

    Paper: https://arxiv.org/abs/2404.00228

    :param rank: The rank of each task's update.
    :param threshold: The share of the first task's input energy (its sum of squared singular
        values) that later tasks must leave undisturbed.
    :param horizon: The expected number of tasks, over which the threshold rises towards 1 as in the
        paper. By default it stays constant.
    :param max_directions: The most directions that one task may protect in a block, whatever the
        threshold asks for.
    :param online: Read each sample once: A comes from the first batch, and the old directions are
        gathered while training. This is our variant, not the authors'.

    >>> plugin = InfLoRAPlugin(horizon=10)
    """

    paper_transforms = Transforms("bilinear", scale=(0.08, 1.0), flip=True)
    state_class = _OldInputs
    state: _OldInputs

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

    def resize(self, size: float | str) -> None:
        self.rank = int(size)
        self.max_directions = 4 * self.rank  # on ViT-B, no limit at the paper's rank

    def planned_bytes(self, plan: Plan) -> int:
        basis = min(plan.width // 2, plan.tasks * (self.max_directions or plan.width))
        columns = basis + 3 * self.rank * plan.tasks
        return plan.head + 4 * columns * plan.width * plan.encoder.depth

    def build(self, backbone: nn.Module) -> InfLoRAClassifier:
        model = InfLoRAClassifier(backbone, self.rank)
        spaces = (Subspace(model.width, compact=True) for _ in range(model.encoder.depth))
        self.state.declare("feature", subspaces=nn.ModuleList(spaces))
        return model

    def _moments_of_task(self, strategy: Strategy) -> list[Tensor]:
        batches = self.batches(strategy, whole_experience(strategy.experience).dataset.train())
        return self.model.input_moments(images for images, _ in batches)

    @torch.no_grad()
    def _choose_directions(self, moments: list[Tensor]) -> None:
        blocks = zip(self.model.live_factors(), self.state.subspaces, moments, strict=True)
        for (down, _), space, moment in blocks:
            down.copy_(free_directions(space, moment, self.rank))

    def begin(self, strategy: Strategy) -> None:
        if not self.online:
            self._choose_directions(self._moments_of_task(strategy))

    def resume(self, strategy: Strategy) -> None:
        if not self.model.live:
            self.model.reopen_task()

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_forward(strategy)
        if self.online and self.model.moments is None and not self.task.repeated:
            self._choose_directions(self.model.input_moments([self.step_images(strategy)]))
            self.model.moments = self.model.no_moments()

    def adjust_gradients(self, strategy: Strategy) -> None:
        for _, up in self.model.live_factors():  # the queries' rows start at zero, and stay there
            if up.grad is not None:
                up.grad[: self.model.width] = 0

    def finish(self, strategy: Strategy) -> None:
        self.model.end_task()
        if self.task.repeated:  # its directions are protected already
            return
        moments = self.model.moments if self.online else self._moments_of_task(strategy)
        threshold = rising_threshold(self.threshold, self.task.number, self.horizon)
        for space, moment in zip(self.state.subspaces, moments or (), strict=False):
            space.cover(moment, threshold, self.max_directions, one_short=self.task.number == 0)
