"""Streaming linear discriminant analysis within a fixed number of bytes."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.models.heads import Head, by_class_id, log_posteriors
from avalanche_realistic.ops import packed
from avalanche_realistic.ops.ridge import solve_stably

NARROWEST, WIDEST = 8, 32_768


def discriminant_bytes(width: int, classes: int) -> int:
    """The scatter matrix, and each class's mean, weights, bias and count."""
    return 4 * packed.packed_length(width) + classes * (8 * width + 12)


def width_within(budget_mb: float, classes: int) -> int:
    def megabytes(width: int) -> float:
        return discriminant_bytes(width, classes) / 1e6

    if budget_mb < megabytes(NARROWEST):
        raise ValueError(
            f"{budget_mb:g} MB cannot hold {classes} classes, which need at least "
            f"{megabytes(NARROWEST):g} MB."
        )
    return bisect_right(range(WIDEST + 1), budget_mb, key=megabytes) - 1


class DiscriminantHead(Head):
    """Ranks classes by cosine, in the space that their shared covariance whitens.

    Angles are taken from the mean of the class means, so large classes have no advantage. Features
    should have about unit variance.

    To make room for new classes it drops its last features. What remains is exactly what a head
    that began so narrow would hold.

    :ivar stale: Whether the weights lag behind the statistics. Predicting brings them up to date.
    """

    scatter: Tensor
    means: Tensor
    counts: Tensor
    weights: Tensor
    stale: bool

    def __init__(self, budget_mb: float, shrinkage: float) -> None:
        super().__init__()
        self.budget_mb, self.shrinkage = budget_mb, shrinkage
        counts = torch.zeros(0, dtype=torch.int64)
        self.declare("feature", scatter=torch.zeros(0), means=torch.zeros(0, 0), counts=counts)
        self.declare("parameter", weights=torch.zeros(0, 1))
        self.note(stale=False)

    def _make_room(self, classes: Sequence[int], offered: int) -> None:
        count, held = len({*self.classes, *classes}), self.means.shape[1]
        width = min(held or offered, width_within(self.budget_mb, count))
        if not (new := self.add_classes(classes)):
            return
        if not held:
            self.scatter = self.scatter.new_zeros(packed.packed_length(width))
        elif width < held:
            self.scatter = packed.pack(packed.unpack(self.scatter)[:width, :width])
        self.means = F.pad(self.means, (0, width - held, 0, new))
        self.counts = F.pad(self.counts, (0, new))
        self.weights = self.weights.new_zeros(count, width + 1)

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """Merge the rows' means and scatter with those so far, without subtracting large sums."""
        classes, places, counts = labels.unique(return_inverse=True, return_counts=True)
        self._make_room(classes.tolist(), features.shape[1])
        features, rows = features[:, : self.means.shape[1]].to(self.means), self.rows_of(classes)
        new, old = counts[:, None].to(features), self.counts[rows, None].to(features)
        means = torch.zeros_like(self.means[rows]).index_add_(0, places, features) / new
        shift, share = means - self.means[rows], new / (old + new)
        between = shift * (old * share).sqrt()
        packed.add_gram(self.scatter, torch.cat([features - means[places], between]))
        self.means[rows] += shift * share
        self.counts[rows] += counts
        self.stale = True

    @torch.no_grad()
    def solve(self) -> None:
        if not self.stale:
            return
        samples, centre = int(self.counts.sum()), self.means.mean(0)
        # One imagined sample of unit variance keeps this above 0 while classes have one image.
        spread = (packed.trace(self.scatter) + len(centre)) / samples
        offsets = self.means - centre
        slopes = samples * solve_stably(self.scatter, offsets.T, self.shrinkage * spread).T
        slopes /= (slopes * offsets).sum(1, keepdim=True).clamp(min=1e-30).sqrt()
        biases = -(slopes * centre).sum(1, keepdim=True)
        self.weights.copy_(torch.cat([slopes, biases], 1))
        self.stale = False

    def forward(self, features: Tensor) -> Tensor:
        self.solve()
        slopes, biases = self.weights[:, :-1], self.weights[:, -1]
        scores = F.linear(features[:, : slopes.shape[1]], slopes, biases)
        return by_class_id(log_posteriors(scores), self.classes)
