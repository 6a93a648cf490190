"""Streaming linear discriminant analysis on features whose network is still being tuned."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.ops.drift import fit_drift
from avalanche_realistic.plugins.frozen.discriminant import DiscriminantHead, Statistics

DRIFT_RIDGE = 3.0
# Carried means are a little wrong in every direction, also in those where images hardly vary. So
# the covariance's ridge must not fade with more samples, below this share of its mean variance.
LEAST_RIDGE = 0.5
DIRECTIONS = 128  # the length of a vector that says in which direction the network has changed
# A carried mean's squared error is about this share of itself after whitening, in units of the
# mean variance. A class's scores are raised by at most 1 / LEAST_AGREEMENT to make up for it.
WHITENED_ERROR, LEAST_AGREEMENT = 0.35, 0.7


class DriftingHead(DiscriminantHead):
    """Holds recent samples' features under two networks, the present one and the next.

    The head predicts for the present network, and the held samples count already. :meth:`advance`
    then carries all statistics over to the next network.

    A carried mean points slightly away from its class's images, which lowers their cosine and would
    favour new classes. So the head keeps track of each mean's error, and divides the class's scores
    by the cosine that this error leaves.

    :param window: How many samples it can hold. Their room is not part of ``budget_mb``.
    :param strength: The share of the learned change that the networks have. The errors shrink with
        it, and so does the least ridge.
    :ivar pairs: 2 x window x width, in float16: the features under the two networks.
    :ivar errors: For each class, a vector as long as its mean's expected error, times its count.
        Errors of successive steps add up like these vectors: fully if the network changes in the
        same direction, and not at all if it turns back.
    :ivar held: How many rows of ``pairs`` and ``labels`` are in use.
    """

    pairs: Tensor
    labels: Tensor
    errors: Tensor
    held: int
    window: int

    def __init__(
        self, budget_mb: float, shrinkage: float, reserve: int, window: int, strength: float = 1.0
    ) -> None:
        super().__init__(budget_mb, shrinkage, reserve)
        pairs, labels = torch.zeros(2, 0, 0, dtype=torch.float16), torch.zeros(0, dtype=torch.int64)
        self.declare("feature", pairs=pairs, labels=labels, errors=torch.zeros(0, DIRECTIONS))
        self.declare("bookkeeping", held=0, window=window, least_ridge=LEAST_RIDGE * strength)

    def _make_room(self, classes: Sequence[int], offered: int) -> None:
        super()._make_room(classes, offered)
        if new := len(self.classes) - len(self.errors):
            self.errors = F.pad(self.errors, (0, 0, 0, new))

    def hold(self, present: Tensor, following: Tensor, labels: Tensor) -> None:
        """Take samples, which must fit into what is left of the window."""
        self._make_room(labels.tolist(), present.shape[1])
        if not len(self.labels):
            self.pairs = self.pairs.new_zeros(2, self.window, self.means.shape[1])
            self.labels = self.labels.new_zeros(self.window)
        rows = slice(self.held, self.held + len(labels))
        self.pairs[:, rows] = torch.stack([present, following])[..., : self.pairs.shape[2]]
        self.labels[rows] = labels
        self.held, self.stale, self.solved = rows.stop, True, None

    def _held_pairs(self) -> Tensor:
        return self.pairs[:, : self.held, : self.means.shape[1]].to(self.means)

    def advance(self, direction: Tensor) -> None:
        """Move the statistics as the held samples moved, and then add those samples to them.

        :param direction: The change of the network's weights, projected to ``DIRECTIONS`` numbers.
        """
        present, following = self._held_pairs()
        drift = fit_drift(present, following, DRIFT_RIDGE)
        self.errors.addr_(self.counts * drift.error(self.means), F.normalize(direction, dim=0))
        self.means, self.scatter = drift.move(self.means), drift.move_scatter(self.scatter)
        self.learn(following, self.labels[: self.held])
        self.held = 0

    def free_window(self) -> None:
        """Give up the window's memory, once it is empty and the network will not change again."""
        self.pairs, self.labels = self.pairs.new_zeros(2, 0, 0), self.labels.new_zeros(0)

    def _agreement(self, lengths: Tensor, counts: Tensor, variance: float) -> Tensor:
        tangents = self.errors.norm(dim=1) / counts * (WHITENED_ERROR / variance) ** 0.5 / lengths
        return (1 + tangents.square()).rsqrt().clamp(min=LEAST_AGREEMENT)

    def statistics(self) -> Statistics:
        if not self.held:
            return super().statistics()
        copy = Statistics(*(tensor.clone() for tensor in super().statistics()))
        self._merge(copy, self._held_pairs()[0], self.labels[: self.held])
        return copy
