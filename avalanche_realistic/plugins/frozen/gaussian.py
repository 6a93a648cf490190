"""A generative classifier: one Gaussian of frozen features for each class."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import Head, by_class_id, log_posteriors
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.frozen.base import FrozenPlugin
from avalanche_realistic.state.gaussians import ClassGaussians, gaussian_bytes
from avalanche_realistic.strategy import Strategy


class GaussianHead(Head):
    """Log-posteriors under equal class priors."""

    whiteners: list[Tensor] | None

    def __init__(self, width: int, shrinkage: float) -> None:
        super().__init__()
        self.shrinkage, self.gaussians = shrinkage, ClassGaussians(width)
        self.declare("cache", whiteners=None)

    def _whitener(self, row: int) -> Tensor:
        covariance = self.gaussians.covariance(row)
        identity = torch.eye(len(covariance)).to(covariance)
        factor = torch.linalg.cholesky(
            covariance.lerp(covariance.diagonal().mean() * identity, self.shrinkage)
        )
        return torch.linalg.solve_triangular(factor, identity, upper=False).to(self.gaussians.means)

    def forward(self, features: Tensor) -> Tensor:
        means = self.gaussians.means
        if not len(means):
            return by_class_id(features[:, :0], [])
        if self.whiteners is None:
            self.whiteners = [self._whitener(row) for row in range(len(means))]
        densities = [
            whitener.diagonal().log().sum() - ((features - mean) @ whitener.T).square().sum(1) / 2
            for mean, whitener in zip(means, self.whiteners, strict=True)
        ]
        return by_class_id(log_posteriors(torch.stack(densities, 1)), self.gaussians.classes)


class GaussianPlugin(FrozenPlugin[Classifier[GaussianHead]]):
    """A generative classifier with one Gaussian of frozen features for each class.

    Each class is learned apart from the others and in one pass, so neither the order nor the
    grouping of classes matters. Bayes' rule, with equal priors, gives an image with the feature f
    the class::

        argmax_c N(f; μ_c, Σ_c)

    It stores each class's mean and triangular covariance factor.

    Paper: it is a simple form of the third reference learner in *Class Incremental Learning from
    First Principles: A Review* (Ashtekar et al., TMLR 2025).

    :param shrinkage: How far each covariance is drawn towards a sphere of the same variance.

    >>> plugin = GaussianPlugin(shrinkage=0.1)
    """

    def __init__(self, *, shrinkage: float = 0.5, **shared: Any) -> None:
        super().__init__(**shared)
        if not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage is a share from 0 to 1, not {shrinkage}.")
        self.shrinkage = shrinkage

    def planned_bytes(self, plan: Plan) -> int:
        return plan.classes * gaussian_bytes(plan.width)

    def build(self, backbone: nn.Module) -> Classifier[GaussianHead]:
        return Classifier(backbone, GaussianHead(feature_width(backbone), self.shrinkage))

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.model.head.gaussians.add(features, labels)

    def observe(self, strategy: Strategy) -> None:
        super().observe(strategy)
        self.model.head.gaussians.settle()
        self.model.head.clear_caches()
