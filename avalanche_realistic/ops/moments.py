"""Running class means and scatter matrices (Chan, Golub and LeVeque, 1983)."""

from typing import NamedTuple

import torch
from torch import Tensor


class Merged(NamedTuple):
    """The moments of classes after more samples have arrived.

    :ivar means: The new mean of each class.
    :ivar deviations: Rows whose outer products the scatter matrices gain.
    :ivar owners: For each of those rows, the place of its class in ``means``.
    """

    means: Tensor
    deviations: Tensor
    owners: Tensor


def merge_moments(means: Tensor, counts: Tensor, features: Tensor, places: Tensor) -> Merged:
    """Add samples to classes of the given means and counts, without subtracting large sums.

    :param places: For each sample, the row of its class. Every class needs a sample.

    >>> old, features = torch.tensor([[1.0]]), torch.tensor([[4.0]])
    >>> merged = merge_moments(old, torch.tensor([2]), features, torch.tensor([0]))
    >>> merged.means.item(), round(merged.deviations.square().sum().item(), 4)
    (2.0, 6.0)
    """
    old, new = counts[:, None].to(features), places.bincount()[:, None].to(features)
    arrived = torch.zeros_like(means).index_add_(0, places, features) / new
    shift, share = arrived - means, new / (old + new)
    deviations = torch.cat([features - arrived[places], shift * (old * share).sqrt()])
    owners = torch.cat([places, torch.arange(len(means), device=places.device)])
    return Merged(means + shift * share, deviations, owners)
