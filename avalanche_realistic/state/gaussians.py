"""One Gaussian of features for each class, learned in one pass."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.ops import packed
from avalanche_realistic.ops.moments import merge_moments
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.state.declarations import Stateful

_MOST_WAITING = 1024


def gaussian_bytes(width: int, diagonal: bool = False) -> int:
    """The size of one class's mean and covariance factor."""
    return 4 * (width + (width if diagonal else packed.packed_length(width)))


class ClassGaussians(Stateful):
    """Holds each class's mean, and the Cholesky factor of its covariance as one triangle.

    Call :meth:`add` with samples, then :meth:`settle`. A class that returns is merged with its
    earlier samples.

    :param jitter: This is added to the diagonal of the unbiased covariance.
    :param diagonal: Keep only each feature's standard deviation, which takes far less memory.
    """

    means: Tensor
    triangles: Tensor
    classes: list[int]
    counts: list[int]
    waiting: list[list[Tensor]]
    unsettled: dict[int, tuple[int, Tensor, Tensor]]  # a count, a mean and a scatter matrix

    def __init__(self, width: int, jitter: float = 1e-4, diagonal: bool = False) -> None:
        super().__init__()
        self.width, self.jitter, self.diagonal = width, jitter, diagonal
        triangles = torch.zeros(0, width if diagonal else packed.packed_length(width))
        self.declare("feature", means=torch.zeros(0, width), triangles=triangles)
        self.declare("bookkeeping", classes=[], counts=[])
        self.declare("feature", lifetime="task", waiting=[], unsettled={})

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Take samples. Sorting them by class makes a GPU wait, so they are sorted in bulk."""
        self.waiting.append([features.detach(), labels])
        if len(self.waiting) * len(labels) >= _MOST_WAITING:
            self._merge_waiting()

    def _identity(self, like: Tensor) -> Tensor:
        return like.new_ones(self.width) if self.diagonal else torch.eye(self.width).to(like)

    def _moments(self, label: int, like: Tensor) -> tuple[int, Tensor, Tensor]:
        if label in self.unsettled:
            return self.unsettled[label]
        if label not in self.classes:
            return 0, like.new_zeros(self.width), 0 * self._identity(like)
        row = self.classes.index(label)
        count, mean = self.counts[row], to_float64(self.means[row])
        spread = to_float64(self.triangles[row]) ** 2 if self.diagonal else self.covariance(row)
        return count, mean, (count - 1) * (spread - self.jitter * self._identity(like))

    def _merge_waiting(self) -> None:
        features, labels = map(torch.cat, zip(*self.waiting, strict=True))
        self.waiting, features = [], to_float64(features)
        classes, places = labels.to(features.device).unique(return_inverse=True)
        held = [self._moments(label, features) for label in classes.tolist()]
        counts, means, scatters = zip(*held, strict=True)
        merged = merge_moments(torch.stack(means), torch.tensor(counts), features, places)
        for place, label in enumerate(classes.tolist()):
            rows = merged.deviations[merged.owners == place]
            scatter = scatters[place] + (rows.square().sum(0) if self.diagonal else rows.T @ rows)
            self.unsettled[label] = counts[place] + len(rows) - 1, merged.means[place], scatter

    def settle(self) -> None:
        """Bring the means and factors up to date with all samples that were added."""
        if self.waiting:
            self._merge_waiting()
        if new := sorted(set(self.unsettled) - set(self.classes)):
            self.classes, self.counts = self.classes + new, self.counts + [0] * len(new)
            self.means = F.pad(self.means, (0, 0, 0, len(new)))
            self.triangles = F.pad(self.triangles, (0, 0, 0, len(new)))
        for label, (count, mean, scatter) in self.unsettled.items():
            spread = scatter / max(count - 1, 1) + self.jitter * self._identity(scatter)
            factor = spread.sqrt() if self.diagonal else packed.pack(torch.linalg.cholesky(spread))
            row = self.classes.index(label)
            self.means[row], self.triangles[row] = mean.to(self.means), factor.to(self.means)
            self.counts[row] = count
        self.unsettled = {}

    def factor(self, row: int) -> Tensor:
        """The lower-triangular L of one class, whose covariance is L Lᵀ."""
        triangle = self.triangles[row]
        return triangle.diag() if self.diagonal else packed.unpack(triangle).tril_()

    def colour(self, row: int, noise: Tensor) -> Tensor:
        """Give rows of standard normal noise the covariance of one class."""
        return noise * self.triangles[row] if self.diagonal else noise @ self.factor(row).T

    def covariance(self, row: int) -> Tensor:
        """The covariance matrix of one class, in float64."""
        factor = to_float64(self.factor(row))
        return factor @ factor.T


def draw_features(means: Sequence[Tensor], factors: Sequence[Tensor], count: int) -> Tensor:
    """Classes x count x width samples μ + Lξ, with ξ drawn from the standard normal."""
    like = means[0]
    noise = torch.randn(len(means), count, len(like), device=like.device, dtype=like.dtype)
    parts = zip(means, noise, factors, strict=True)
    return torch.stack([torch.addmm(mean, drawn, factor.T) for mean, drawn, factor in parts])
