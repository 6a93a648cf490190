"""One Gaussian of features for each class, learned in one pass."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.ops import packed
from avalanche_realistic.ops.linear import linear
from avalanche_realistic.ops.moments import merge_moments
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.state.declarations import Stateful

_MOST_WAITING = 1024
_BAND = 256  # the rows of a triangular factor that are multiplied at a time
# A whole matrix, its diagonal, or the diagonal and so many principal directions.
Covariance = Literal["full", "diagonal"] | int


def _rank(covariance: Covariance) -> int | None:
    if type(covariance) is int:
        require_at_least(0, covariance=covariance)
        return covariance
    require_one_of("covariance", covariance, ("full", "diagonal"))
    return None if covariance == "full" else 0


def check_covariance(covariance: Covariance) -> None:
    """Refuse anything but ``"full"``, ``"diagonal"`` or a number of directions."""
    _rank(covariance)


def covariance_sizes(width: int) -> list[Covariance]:
    """Return the forms of a covariance, in rising order of memory."""
    return ["diagonal", *range(1, width // 2), "full"]


def _factor_length(width: int, covariance: Covariance) -> int:
    rank = _rank(covariance)
    return packed.packed_length(width) if rank is None else width * (1 + min(rank, width))


def gaussian_bytes(width: int, covariance: Covariance = "full") -> int:
    """Return the size of one class's mean and covariance factor."""
    return 4 * (width + _factor_length(width, covariance))


class ClassGaussians(Stateful):
    """Holds each class's mean, and a factor of its covariance.

    Call :meth:`add` with samples, then :meth:`settle`. A class that returns is merged with its
    earlier samples.

    :param jitter: This is added to the diagonal of the unbiased covariance.
    :param covariance: ``"full"`` keeps the Cholesky factor, as one triangle. A number keeps so
        many principal directions, and each feature's standard deviation outside them.
        ``"diagonal"`` keeps only the standard deviations.
    """

    means: Tensor
    triangles: Tensor
    classes: list[int]
    counts: list[int]
    waiting: list[list[Tensor]]
    unsettled: dict[int, tuple[int, Tensor, Tensor]]  # a count, a mean and a scatter matrix

    def __init__(self, width: int, jitter: float = 1e-4, covariance: Covariance = "full") -> None:
        super().__init__()
        self.width, self.jitter, self.rank = width, jitter, _rank(covariance)
        self.diagonal = self.rank == 0
        triangles = torch.zeros(0, _factor_length(width, covariance))
        self.declare("feature", means=torch.zeros(0, width), triangles=triangles)
        self.declare("bookkeeping", classes=[], counts=[])
        self.declare("feature", lifetime="task", waiting=[], unsettled={})

    def forget(self, classes: Container[int]) -> None:
        """Let the next samples of these classes replace their settled ones, and not join them."""
        held = zip(self.classes, self.counts, strict=True)
        self.counts = [0 if label in classes else count for label, count in held]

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
        if label not in self.classes or not self.counts[self.classes.index(label)]:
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
            row, factor = self.classes.index(label), self._factorise(scatter / max(count - 1, 1))
            self.means[row], self.triangles[row] = mean.to(self.means), factor.to(self.means)
            self.counts[row] = count
        self.unsettled = {}

    def _factorise(self, spread: Tensor) -> Tensor:
        if self.diagonal:
            return (spread + self.jitter).sqrt()
        if self.rank is None:
            return packed.pack(torch.linalg.cholesky(spread + self.jitter * self._identity(spread)))
        variances, axes = torch.linalg.eigh(spread)
        directions = (axes * variances.clamp(min=0).sqrt()).T[-self.rank :]
        rest = (spread.diagonal() - directions.square().sum(0)).clamp(min=0)
        return torch.cat([(rest + self.jitter).sqrt(), directions.flatten()])

    def factor(self, row: int) -> Tensor:
        """Return an L of one class, whose covariance is L Lᵀ.

        In the full form it is lower-triangular.
        """
        if self.rank is None:
            return packed.unpack(self.triangles[row]).tril_()
        parts = self.triangles[row].view(-1, self.width)
        return torch.cat([parts[0].diag(), parts[1:].T], 1)

    def deviations(self, count: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Draw, for each class in turn, random rows with its covariance and a mean of zero."""
        width, like = self.width, self.means
        normal = partial(torch.randn, generator=generator, device=like.device, dtype=like.dtype)
        if self.rank is not None:
            for parts in self.triangles.unflatten(1, (-1, width)):
                yield normal(count, width) * parts[0] + normal(count, len(parts) - 1) @ parts[1:]
            return
        # One square serves all classes, and the products leave out most of its zeros.
        places = packed.pack(torch.arange(width**2, device=like.device).view(width, width))
        square = like.new_zeros(width, width)
        for triangle in self.triangles:
            square.view(-1).index_copy_(0, places, triangle)
            noise, ends = normal(count, width), range(_BAND, width + _BAND, _BAND)
            yield torch.cat([linear(noise[:, :n], square[n - _BAND : n, :n]) for n in ends], 1)

    def covariance(self, row: int) -> Tensor:
        """Return the covariance matrix of one class, in float64."""
        factor = to_float64(self.factor(row))
        return factor @ factor.T


def draw_features(means: Sequence[Tensor], factors: Sequence[Tensor], count: int) -> Tensor:
    """Classes x count x width samples μ + Lξ, with ξ drawn from the standard normal."""
    like = means[0]
    noise = torch.randn(len(means), count, len(like), device=like.device, dtype=like.dtype)
    parts = zip(means, noise, factors, strict=True)
    return torch.stack([torch.addmm(mean, drawn, factor.T) for mean, drawn, factor in parts])
