"""Strata: one pass, no stored images, any budget, any order."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.frozen.base import FrozenPlugin
from avalanche_realistic.plugins.frozen.discriminant import (
    NARROWEST,
    WIDEST,
    DiscriminantHead,
    discriminant_bytes,
    width_within,
)
from avalanche_realistic.plugins.frozen.drifting_head import DriftingHead
from avalanche_realistic.plugins.frozen.strata_adapting import (
    BATCH_IMAGES,
    AdaptedClassifier,
    adapting_budgets,
    divide_budget,
    learn_adapting,
)
from avalanche_realistic.plugins.frozen.strata_model import Strata, StrataClassifier
from avalanche_realistic.plugins.frozen.strata_tuning import AdapterLearner, tuned_layers
from avalanche_realistic.strategy import Strategy


class StrataPlugin(FrozenPlugin[StrataClassifier]):
    """Strata: streaming linear discriminant analysis on many layers of a frozen backbone.

    Features from several depths of the backbone are hashed into one vector x, called the sketch,
    whose width the memory budget sets. An image is given the class whose mean is nearest in the
    space that the classes' shared scatter matrix S whitens::

        argmax_c cos(L (x − m), L (μ_c − m)),  where LᵀL = (S + λI)⁻¹

    Here m is the mean of the class means μ_c. Each image is read once. Unless the backbone adapts,
    the result does not depend on the order or grouping of the images.

    It stores the class means, one triangle of S, and the classifier. It stores no image.

    Paper: this is our own method, which ``docs/strata.md`` describes. It builds on streaming LDA,
    RanPAC and LayUP (https://arxiv.org/abs/2312.08888).

    :param budget_mb: The most memory that it holds, in MB, however many classes arrive.
    :param adapt: With ``"always"``, a low-rank adapter learns in the same single pass, and the
        statistics are carried along as the features change. With ``"first"`` it learns from the
        first task only. Both need a vision transformer. They take their own steps, so the
        strategy's optimizer, loss and epochs play no part.
    :param shrinkage: The ridge λ, in units of one sample's squared distance from its class mean.
    :param grid: The middle layers are pooled to so many cells a side.
    :param shares: How the sketch is divided among the backbone's output, its late layers' class and
        mean tokens, and its middle layers' grids. What one cannot fill goes to the others.
    :param rank: The adapter's rank. It is lowered where training it would take more than a quarter
        of the budget.
    :param lr: The adapter's learning rate at the start.
    :param strength: The share of the adapter's update that predictions use. A smaller one protects
        early classes, and gains less on late ones. By default 0.5 with ``"always"``, and else 1.
    :param first_images: Where a stream hides its task boundaries, ``adapt="first"`` learns from so
        many images.

    >>> plugin = StrataPlugin(budget_mb=4)
    >>> adapting = StrataPlugin(adapt="always")
    """

    size_option = "budget_mb"
    caches_training_images = False  # its features are wide, and are not asked for again

    def __init__(
        self,
        budget_mb: float = 16.0,
        *,
        adapt: Literal["none", "first", "always"] = "none",
        shrinkage: float = 0.5,
        grid: int = 3,
        shares: tuple[float, float, float] = (3.0, 1.0, 3.0),
        rank: int = 8,
        lr: float = 1e-3,
        strength: float | None = None,
        first_images: int = 2000,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_one_of("adapt", adapt, ("none", "first", "always"))
        require_at_least(0, budget_mb=budget_mb, shrinkage=shrinkage, lr=lr)
        require_at_least(1, grid=grid, rank=rank, first_images=first_images)
        width_within(budget_mb, 1)
        if len(shares) != 3 or not (shares[0] > 0 and all(share >= 0 for share in shares)):
            raise ValueError(f"shares are three numbers from 0 up, the first above 0: {shares}.")
        if strength is not None and not 0 < strength <= 1:
            raise ValueError(f"strength is a share above 0 and up to 1, not {strength}.")
        self.budget_mb, self.shrinkage, self.grid, self.shares = budget_mb, shrinkage, grid, shares
        self.adapt, self.rank, self.lr, self.first_images = adapt, rank, lr, first_images
        self.strength, self.several_processes = strength, adapt == "none"

    def check_backbone(self, backbone: nn.Module) -> None:
        if self.adapt != "none":
            tuned_layers(backbone)

    def sizes(self, plan: Plan) -> Sequence[float]:
        if self.adapt != "none":
            return adapting_budgets(plan.backbone, plan.classes)
        return [discriminant_bytes(w, plan.classes) / 1e6 for w in range(NARROWEST, WIDEST + 1)]

    def planned_bytes(self, plan: Plan) -> int:
        return round(self.budget_mb * 1e6)

    def build(self, backbone: nn.Module) -> StrataClassifier:
        if self.adapt == "none":
            strata = Strata(width_within(self.budget_mb, 1), self.grid, self.shares)
            head = DiscriminantHead(self.budget_mb, self.shrinkage)
            return StrataClassifier(backbone, strata, head)
        room = divide_budget(self.budget_mb, backbone, self.rank)
        strength = self.strength or (0.5 if self.adapt == "always" else 1.0)
        model = AdaptedClassifier(
            backbone,
            Strata(room.width, self.grid, self.shares),
            DriftingHead(room.head_mb, self.shrinkage, room.reserve, room.window, strength),
            room.rank,
            caches=self.adapt == "first",
        )
        self.state.learner = AdapterLearner(
            model.lora.adapter, model.encoder.width, self.lr, strength
        )
        return model

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.model.head.learn(features, labels)

    def observe(self, strategy: Strategy) -> None:
        if not isinstance(self.model, AdaptedClassifier) or self._learner.is_done:
            super().observe(strategy)
            return
        limited = self.adapt == "first" and not self.task.has_boundaries
        learn_adapting(
            self.model,
            self._learner,
            self._mixed_batches(strategy),
            limit=self.first_images if limited else math.inf,
            task=len(self.stream.tasks.records) - 1,
        )

    @property
    def _learner(self) -> AdapterLearner:
        return cast(AdapterLearner, self.state.learner)

    def _mixed_batches(self, strategy: Strategy) -> Iterator[tuple[Tensor, Tensor]]:
        """The experience in batches of one size. It is shuffled, since it may come by class."""
        dataset = strategy.experience.dataset.eval()
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
        batches = self.batches(strategy, dataset.subset(order.tolist()))
        samples = (sample for batch in batches for sample in zip(*batch, strict=True))
        while taken := list(islice(samples, BATCH_IMAGES)):
            images, labels = map(torch.stack, zip(*taken, strict=True))
            yield images, labels

    def finish(self, strategy: Strategy) -> None:
        if self.adapt == "first":
            self._learner.stop()
