"""Strata: one pass, no stored images, any budget, any order."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.frozen.discriminant import (
    NARROWEST,
    WIDEST,
    DiscriminantHead,
    discriminant_bytes,
    width_within,
)
from avalanche_realistic.plugins.frozen.strata_features import Strata, StrataClassifier


class StrataPlugin(MethodPlugin):
    """Streaming linear discriminant analysis on a hashed sketch of many layers of a frozen model.

    Reads each sample once and takes no gradient step. Stores class means, one triangle of their
    shared scatter, and the classifier. These do not depend on the order or grouping of samples.
    It builds on LayUP (Ahrens et al., arXiv:2312.08888), RanPAC and streaming LDA. Images are
    normalised as in the backbone's pretraining.

    :param budget_mb: The most that it holds, however many classes arrive.
    :param shrinkage: The scatter's ridge, in units of one sample's squared distance from its mean.
    :param grid: The middle layers are pooled to so many cells a side.
    :param shares: How the sketch is divided among the backbone's output, its late layers' class
        and mean tokens, and its middle layers' grids. What one cannot fill goes to the others.

    >>> plugin = StrataPlugin(budget_mb=4)
    """

    size_option = "budget_mb"
    several_processes = True

    def __init__(
        self,
        budget_mb: float = 16.0,
        *,
        shrinkage: float = 0.5,
        grid: int = 3,
        shares: tuple[float, float, float] = (3.0, 1.0, 3.0),
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_at_least(0, budget_mb=budget_mb, shrinkage=shrinkage)
        require_at_least(1, grid=grid)
        width_within(budget_mb, 1)
        if len(shares) != 3 or not (shares[0] > 0 and all(share >= 0 for share in shares)):
            raise ValueError(f"shares are three numbers from 0 up, the first above 0: {shares}.")
        self.budget_mb, self.shrinkage, self.grid, self.shares = budget_mb, shrinkage, grid, shares

    def sizes(self, plan: Plan) -> Sequence[float]:
        return [discriminant_bytes(w, plan.classes) / 1e6 for w in range(NARROWEST, WIDEST + 1)]

    def planned_bytes(self, plan: Plan) -> int:
        return round(self.budget_mb * 1e6)

    def build(self, backbone: nn.Module) -> Classifier:
        strata = Strata(width_within(self.budget_mb, 1), self.grid, self.shares)
        return StrataClassifier(backbone, strata, DiscriminantHead(self.budget_mb, self.shrinkage))

    def begin(self, strategy: Any) -> None:
        width_within(self.budget_mb, len({*self.old_classes, *self.classes}))

    def takes_steps(self) -> bool:
        return False

    def finish(self, strategy: Any) -> None:
        for features, labels in self.frozen_features(strategy, again=False):
            self.model.head.learn(features, labels)
        if len(strategy.experience.dataset) > strategy.train_mb_size:
            self.model.head.solve()  # a stream of single batches is solved once, at its end

    def after_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().after_training(strategy)
        self.model.head.solve()
