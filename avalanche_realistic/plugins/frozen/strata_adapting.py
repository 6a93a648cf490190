"""Strata while it adapts: its model, the division of its budget, and its single pass.

Each image goes through three adapters and is then dropped. The present adapter is the one that
predicts. The following one will replace it when the head's window is full, and the two sets of
features show how the statistics must move. The live adapter takes a gradient step.
"""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Output, PassContext
from avalanche_realistic.models.patching import overriding
from avalanche_realistic.models.pixels import PixelRange
from avalanche_realistic.ops.flops import counted_once
from avalanche_realistic.ops.sketch import sketch
from avalanche_realistic.plugins.core.health import diverged
from avalanche_realistic.plugins.frozen.discriminant import (
    NARROWEST,
    WIDEST,
    discriminant_bytes,
    width_within,
)
from avalanche_realistic.plugins.frozen.drifting_head import DIRECTIONS, DriftingHead
from avalanche_realistic.plugins.frozen.strata_model import Strata, StrataClassifier
from avalanche_realistic.plugins.frozen.strata_tuning import (
    BYTES_PER_WEIGHT,
    STEP_IMAGES,
    AdapterLearner,
    LowRankLayout,
)
from avalanche_realistic.state.declarations import Stateful

ADAPTER_SHARE, WINDOW_SHARE = 0.25, 0.2  # the most of the budget; the head gets what is left
LONGEST_WINDOW = 384  # a longer one would keep a short stream waiting for its first adapter
BATCH_IMAGES = 8 * STEP_IMAGES  # the two fixed adapters need not wait for each step


class Room(NamedTuple):
    """How a budget is divided.

    :ivar rank: The rank of the adapter.
    :ivar window: How many samples the head holds before the adapter is replaced.
    :ivar width: The most features that the head keeps.
    :ivar head_mb: What is left for the statistics, the classifier and the prototypes.
    :ivar reserve: The bytes of one class's prototype, recent count and error.
    """

    rank: int
    window: int
    width: int
    head_mb: float
    reserve: int


def _costs(backbone: nn.Module) -> tuple[int, int]:
    """The bytes that training takes for each rank of the adapter, and for each class."""
    per_class = 4 * (feature_width(backbone) + 1 + DIRECTIONS)
    return BYTES_PER_WEIGHT * LowRankLayout(backbone, 1).size, per_class


def divide_budget(budget_mb: float, backbone: nn.Module, rank: int) -> Room:
    """Share out a budget among the adapter of at most this rank, the window and the head."""
    budget, (per_rank, reserve) = round(budget_mb * 1e6), _costs(backbone)
    if not (rank := min(rank, int(ADAPTER_SHARE * budget / per_rank))):
        raise ValueError(
            f"{budget_mb:g} MB cannot hold an adapter for this backbone, which needs a budget of "
            f"at least {per_rank / ADAPTER_SHARE / 1e6:.7g} MB. Raise it, or pass adapt='none'."
        )
    left = budget - rank * per_rank
    width = width_within((left - WINDOW_SHARE * budget) / 1e6, 1, reserve)
    per_sample = 4 * width + 8  # two rows in float16, and a label
    window = min(int(WINDOW_SHARE * budget / per_sample), LONGEST_WINDOW)
    return Room(rank, window, width, (left - window * per_sample) / 1e6, reserve)


def adapting_budgets(backbone: nn.Module, classes: int) -> list[float]:
    """Return rising budgets, in MB, that are sure to hold an adapter and so many classes."""
    (per_rank, reserve), head_share = _costs(backbone), 1 - ADAPTER_SHARE - WINDOW_SHARE
    heads = (discriminant_bytes(width, classes, reserve) for width in range(NARROWEST, WIDEST + 1))
    budgets = {math.ceil(max(head / head_share, per_rank / ADAPTER_SHARE)) for head in heads}
    return [budget / 1e6 for budget in sorted(budgets)]


class _Adapter(Stateful):
    """The adapter that predicts. As a module, it is part of the key of cached features."""

    adapter: Tensor

    def __init__(self, adapter: Tensor) -> None:
        super().__init__()
        self.declare("parameter", adapter=adapter)

    def _load_from_state_dict(self, saved: dict[str, Tensor], prefix: str, *args: object) -> None:
        if saved.get(f"{prefix}adapter", self.adapter).shape != self.adapter.shape:
            raise ValueError(
                "The saved adapter has another rank than this one. Use the settings that it was "
                "saved with, budget_mb and rank among them."
            )
        super()._load_from_state_dict(saved, prefix, *args)


class AdaptedClassifier(StrataClassifier):
    """Strata's model with a low-rank adapter, which a pass merges into a copy of the weights.

    :param caches: Whether features are worth caching, because the adapter will stop changing.
    """

    head: DriftingHead
    _merged: list[Tensor] | None = None  # only during a pass

    def __init__(
        self, backbone: nn.Module, strata: Strata, head: DriftingHead, rank: int, caches: bool
    ) -> None:
        super().__init__(backbone, strata, head)
        self.layout, self.caches = LowRankLayout(backbone, rank), caches
        self.lora = _Adapter(self.layout.initial().half())

    def encode_with(self, merged: list[Tensor], view: Tensor) -> Tensor:
        """Return the features of prepared images, when the tuned layers have these weights."""
        with self.layout.using(merged):
            return super().encode(view)

    def encode(self, view: Tensor) -> Tensor:
        return self.encode_with(self._merged or self.layout.merge(self.lora.adapter), view)

    def encoder_parts(self) -> list[nn.Module]:
        return [*super().encoder_parts(), self.lora]

    def run(self, images: Tensor, context: PassContext) -> Output:
        merged = context.once("merged", lambda: self.layout.merge(self.lora.adapter))
        with overriding(vars(self), _merged=merged):
            return super().run(images, context if self.caches else PassContext(task=context.task))


@torch.no_grad()
def learn_adapting(
    model: AdaptedClassifier,
    learner: AdapterLearner,
    batches: Iterable[tuple[Tensor, Tensor]],
    limit: float,
    task: int,
) -> None:
    """Add batches of images and labels to the head, and let the adapter learn from them.

    :param limit: The adapter stops learning once it has seen so many images in all.
    :param task: The number of the task, for error messages.
    """
    head, layout = model.head, model.layout
    flops: dict[Hashable, int] = {}

    def encode(adapter: Tensor, view: Tensor) -> Tensor:
        with counted_once(flops, view.shape):
            merged = layout.merge(adapter)
            features = model.by_rows(
                lambda rows: model.encode_with(merged, view[rows]), view, PassContext()
            )
        if not features.isfinite().all():
            PixelRange.of(view).require_finite()
            raise diverged("the features", task, stepped=learner.images > 0)
        return features

    def take(view: Tensor, labels: Tensor) -> None:
        present = encode(model.lora.adapter, view)
        if learner.is_done:
            head.learn(present, labels)
            return
        unchanged = torch.equal(model.lora.adapter, learner.following)
        head.hold(present, present if unchanged else encode(learner.following, view), labels)
        learner.make_room(len(head.classes))
        for step in zip(*(t.split(STEP_IMAGES) for t in (view, head.rows_of(labels))), strict=True):
            if learner.is_learning:
                with counted_once(flops, (step[0].shape, len(head.classes))):
                    learner.step(model.encoder, layout, *step)
            if learner.images >= limit:
                learner.stop()
        if head.held == head.window:
            change = learner.following.to(view) - model.lora.adapter.to(view)
            head.advance(sketch([change[None]], [1], DIRECTIONS)[0])
            model.lora.adapter = learner.hand_over()
            if learner.is_done:
                head.free_window()

    for images, labels in batches:
        view = model.prepare(images)
        while len(labels):  # a batch is cut where the window ends
            room = head.window - head.held
            take(view[:room], labels[:room])
            view, labels = view[room:], labels[room:]
