"""One Gaussian of features for each class, learned in one pass."""

import torch
from torch import Tensor

from avalanche_realistic.ops import packed
from avalanche_realistic.ops.precision import wide
from avalanche_realistic.state.declarations import Stateful


def gaussian_bytes(width: int) -> int:
    return 4 * (width + packed.packed_length(width))


class ClassGaussians(Stateful):
    """Holds each class's mean, and the Cholesky factor of its covariance as one triangle.

    :param jitter: Added to the diagonal of the unbiased covariance.
    """

    means: Tensor
    triangles: Tensor
    classes: list[int]
    counts: list[int]
    in_progress = ("_sums", "_waiting")

    def __init__(self, width: int, jitter: float = 1e-4) -> None:
        super().__init__()
        self.width, self.jitter = width, jitter
        triangles = torch.zeros(0, packed.packed_length(width))
        self.declare("feature", means=torch.zeros(0, width), triangles=triangles)
        self.note(classes=[], counts=[])
        self._sums: dict[int, Tensor] = {}  # Σ [f 1]ᵀ[f 1] of the samples not yet settled
        self._waiting: list[list[Tensor]] = []

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Sorting samples by class makes a GPU wait, so it is done for about 1,000 at a time."""
        self._waiting.append([features, labels])
        if len(self._waiting) * len(labels) >= 1024:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        features, labels = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting = []
        rows = wide(torch.cat([features, features.new_ones(len(features), 1)], dim=1))
        for label in labels.unique().tolist():
            own = rows[(labels == label).to(rows.device)]
            if label not in self._sums:
                self._sums[label] = rows.new_zeros(self.width + 1, self.width + 1)
            self._sums[label].addmm_(own.T, own)

    def settle(self) -> None:
        """Turn the sums into Gaussians. A class that has returned is merged with its old one."""
        if self._waiting:
            self._sum_waiting()
        new = sorted(set(self._sums) - set(self.classes))
        self.classes, self.counts = self.classes + new, self.counts + [0] * len(new)
        self.means, self.triangles = (
            torch.cat([table, table.new_zeros(len(new), table.shape[1])])
            for table in (self.means, self.triangles)
        )
        for label, sums in self._sums.items():
            row, jitter = self.classes.index(label), self.jitter * torch.eye(self.width).to(sums)
            if before := self.counts[row]:
                mean = torch.cat([wide(self.means[row]), sums.new_ones(1)])
                sums += before * torch.outer(mean, mean)
                sums[:-1, :-1] += (before - 1) * (self.covariance(row) - jitter)
            count, mean = int(sums[-1, -1]), sums[-1, :-1] / sums[-1, -1]
            scatter = sums[:-1, :-1] - count * torch.outer(mean, mean)
            factor = torch.linalg.cholesky(scatter / max(count - 1, 1) + jitter)
            self.means[row], self.triangles[row] = (
                mean.to(self.means),
                packed.pack(factor).to(self.means),
            )
            self.counts[row] = count
        self._sums = {}

    def factor(self, row: int) -> Tensor:
        return packed.unpack(self.triangles[row]).tril_()

    def covariance(self, row: int) -> Tensor:
        factor = wide(self.factor(row))
        return factor @ factor.T
