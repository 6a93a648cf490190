"""A generative classifier: one small variational autoencoder for each class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import Head, by_class_id, log_posteriors
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import GrowingModules, Stateful
from avalanche_realistic.strategy import Strategy


class ClassVAE(Stateful):
    """Models how a class's features deviate from their mean, with a decoder of unit variance."""

    total: Tensor
    count: Tensor

    def __init__(self, width: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, width))
        for parameter in (*self.encoder[-1].parameters(), *self.decoder[-1].parameters()):
            nn.init.zeros_(parameter)  # it starts as a unit Gaussian around the mean
        self.declare("feature", total=torch.zeros(width), count=torch.zeros(()))

    def log_weights(self, features: Tensor, noise: Tensor) -> Tensor:
        """log p(x | z) + log p(z) − log q(z | x), up to a constant: draws x images.

        :param noise: Standard normal draws, draws x (images or 1) x latent, which give each z.
        """
        centred = features - self.total / self.count.clamp(min=1)
        mean, log_deviation = self.encoder(centred).chunk(2, dim=1)
        codes = mean + log_deviation.exp() * noise
        error = (self.decoder(codes) - centred).square().sum(2)
        return log_deviation.sum(1) - (error + (codes.square() - noise.square()).sum(2)) / 2


class VAEHead(Head):
    """Log-posteriors under equal class priors, from likelihoods that importance sampling gives."""

    def __init__(self, width: int, hidden: int, latent: int, draws: int) -> None:
        super().__init__()
        self.latent, self.draws = latent, draws
        self.models = GrowingModules(lambda: ClassVAE(width, hidden, latent))
        self.declare("parameter", models=self.models)

    def start_task(self, classes: Sequence[int]) -> None:
        for _ in range(self.add_classes(classes)):
            self.models.grow()
        for label, model in zip(self.classes, self.models, strict=True):
            model.requires_grad_(label in classes)

    def forward(self, features: Tensor) -> Tensor:
        if self.training or not self.classes:  # the loss needs no logits
            return by_class_id(features.new_zeros(len(features), len(self.classes)), self.classes)
        # All images get the same draws, so that a prediction depends on its own image only.
        noise = features.new_tensor(np.random.RandomState(0).randn(self.draws, 1, self.latent))
        densities = [
            model.log_weights(features, noise).logsumexp(0) - math.log(self.draws)
            for model in self.models
        ]
        return by_class_id(log_posteriors(torch.stack(densities, 1)), self.classes)


class VAEPlugin(MethodPlugin[Classifier[VAEHead]]):
    """A generative classifier of variational autoencoders (van de Ven et al., CVPR Workshops 2021).

    Each class has a variational autoencoder of the frozen backbone's features x. It is trained on
    that class alone, to maximise::

        E_q[log p(x | z) + log p(z) − log q(z | x)]

    Bayes' rule then picks the class whose model finds the features most likely. We centre each
    model on its class's running mean, so that it is of use after few steps. This is the third
    reference learner in *Class Incremental Learning from First Principles: A Review*.

    It stores the autoencoders and the means.

    Paper: https://arxiv.org/abs/2104.10093

    :param hidden: The width of the hidden layer in each encoder and decoder.
    :param latent: The size of the code z.
    :param draws: The number of importance samples that estimate each likelihood. The paper takes
        10,000.

    >>> plugin = VAEPlugin(hidden=32)
    """

    size_option = "hidden"
    suits_replay = suits_alignment = False

    def __init__(self, *, hidden: int = 85, latent: int = 5, draws: int = 10, **shared: Any):
        super().__init__(**shared)
        require_at_least(1, hidden=hidden, latent=latent, draws=draws)
        self.hidden, self.latent, self.draws = hidden, latent, draws

    def sizes(self, plan: Plan) -> range:
        return range(1, 4097)

    def build(self, backbone: nn.Module) -> Classifier[VAEHead]:
        head = VAEHead(feature_width(backbone), self.hidden, self.latent, self.draws)
        return Classifier(backbone, head)

    def loss(self, strategy: Strategy) -> Tensor:
        head, features, labels = self.model.head, self.output.features, strategy.mb_y
        bounds = []
        for label in labels.unique().tolist():
            model, own = head.models[head.classes.index(label)], features[labels == label]
            if self.is_first_pass(strategy):
                model.total += own.sum(0)
                model.count += len(own)
            noise = torch.randn(1, len(own), self.latent).to(own)
            bounds.append(model.log_weights(own, noise).sum())
        return -torch.stack(bounds).sum() / len(labels)
