"""ER-AML: replay, where incoming samples are learned by a contrastive loss."""

from typing import Any

import torch
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.heads import cosines
from avalanche_realistic.models.patching import norms_for
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.plugins.replay.reservoir import ReservoirPlugin
from avalanche_realistic.strategy import Strategy

_BASE_TEMPERATURE = 0.07  # the supervised contrastive loss is weighed by temperature / this


def pick(allowed: Tensor) -> Tensor:
    """Choose, in each row of a boolean matrix, one of its true columns at random."""
    return torch.rand(allowed.shape, device=allowed.device).where(allowed, -1).argmax(1)


def contrastive_loss(similarity: Tensor, same_class: Tensor) -> Tensor:
    """Return the supervised contrastive loss, where each row is an anchor.

    It is the mean over the anchors of minus the mean log-probability of the columns of their class.
    """
    return -((similarity.log_softmax(1) * same_class).sum(1) / same_class.sum(1)).mean()


class ERAMLPlugin(ReservoirPlugin):
    """ER-AML: experience replay with asymmetric metric learning (Caccia et al., ICLR 2022).

    From the second task on, incoming images x are learned by a supervised contrastive loss, which
    spares the old classes. Each is contrasted with one image of its class and one of another
    current class, from its batch or from the buffer. Only the stored batch (x′, y′) trains the
    head::

        loss = temperature / 0.07 · SupCon(x, y) + CE(x′, y′)

    It stores the network and a uniform sample of the images.

    Paper: https://arxiv.org/abs/2104.05025

    :param temperature: The temperature of the contrastive loss.

    >>> plugin = ERAMLPlugin(memory_size=500)
    """

    def __init__(self, *, temperature: float = 0.2, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(1e-6, temperature=temperature)
        self.temperature = temperature

    def loss(self, strategy: Strategy) -> Tensor:
        if not self.old_classes:
            return strategy.loss
        labels, exemplars = strategy.mb_y, self.state.exemplars
        pool = torch.cat([labels, exemplars.labels])
        same = labels[:, None] == pool
        negatives = ~same
        if len(self.classes) > 1:
            negatives &= (pool[:, None] == constant(self.classes, pool)).any(1)
        positives = same.clone().fill_diagonal_(False)
        usable = positives.any(1) & negatives.any(1)
        loss = self.replay_loss()
        if not usable.any():
            return loss
        chosen = torch.cat([pick(positives[usable]), pick(negatives[usable])])
        streamed, stored = chosen[chosen < len(labels)], chosen[chosen >= len(labels)]
        features = self.output.features
        others = [features[streamed]]
        if len(stored):
            images, _ = exemplars.read(stored - len(labels))
            with norms_for(self.model, images):
                others.append(self.model.encode(self.model.prepare(images)))
        similarity = cosines(features[usable], torch.cat(others)) / self.temperature
        contrast = contrastive_loss(similarity, same[usable][:, torch.cat([streamed, stored])])
        return loss + self.temperature / _BASE_TEMPERATURE * contrast
