"""The input directions that old tasks rely on, as InfLoRA, GPM, TRGP and API keep them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.ops import subspace as ops
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.state.declarations import Stateful


def rising_threshold(first: float, task: int, horizon: int | None) -> float:
    """Return the share of energy to protect, which rises towards 1 over ``horizon`` tasks."""
    return first + (1 - first) * min(task, horizon - 1) / horizon if horizon else first


def check_threshold(first: float, horizon: int | None) -> None:
    """Refuse a threshold outside (0, 1], or a horizon of less than one task."""
    require_at_least(1, horizon=horizon)
    if not 0 < first <= 1:
        raise ValueError(f"threshold is a share above 0 and up to 1, not {first}.")


class Subspace(Stateful):
    """A protected subspace, held as an orthonormal basis.

    :param compact: Hold the basis of the free space instead whenever that is smaller (DualGPM;
        Liang and Li, CVPR 2023). This changes the storage only.
    """

    basis: Tensor
    holds_free: bool

    def __init__(self, size: int, compact: bool = False) -> None:
        super().__init__()
        self.compact = compact
        self.declare("feature", basis=torch.zeros(size, 0))
        self.declare("bookkeeping", holds_free=False)

    @property
    def rank(self) -> int:
        """The dimension of the protected space."""
        size, held = self.basis.shape
        return size - held if self.holds_free else held

    def free_part(self, rows: Tensor) -> Tensor:
        """Return the rows without their protected components."""
        basis = self.basis.to(rows)
        coordinates = rows @ basis
        if self.holds_free:
            return coordinates @ basis.T
        return torch.addmm(rows, coordinates, basis.T, alpha=-1)

    def free_spectrum(self, columns: Tensor) -> tuple[Tensor, Tensor, float]:
        """The energies and directions of the columns' free part, and the columns' whole energy.

        Directions that rounding alone could explain are left out.
        """
        columns = ops.square_factor(columns)
        total = float(columns.square().sum())
        floor = total * max(100 * torch.finfo(self.basis.dtype).eps ** 2, 1e-14)
        if self.holds_free:
            free = to_float64(self.basis)
            energies, vectors = ops.spectrum(free.T @ columns, floor)
            return energies, free @ vectors, total
        return *ops.spectrum(self.free_part(columns.T).T, floor), total

    def cover(
        self, columns: Tensor, threshold: float, most: int | None = None, one_short: bool = False
    ) -> None:
        """Protect the fewest further directions that hold ``threshold`` of the columns' energy.

        :param most: A limit on their number.
        :param one_short: Stop one direction early, but not at none, as InfLoRA does at first.
        """
        energies, vectors, total = self.free_spectrum(columns)
        # The slack keeps a repeated update from adding a direction through rounding.
        needed = float(energies.sum()) - (1 - threshold) * total * (1 + 1e-9)
        count = ops.fewest_reaching(energies, needed)
        self.protect(vectors[:, : max(1, count - 1) if one_short else count][:, :most])

    def protect(self, vectors: Tensor) -> None:
        """Add directions from the free space."""
        basis = to_float64(self.basis)
        if self.holds_free:
            self._hold(basis @ ops.complement(basis.T @ vectors))
        else:
            self._hold(torch.cat([basis, ops.orthonormal_beside(basis, vectors)], dim=1))

    def release(self, rank: int) -> None:
        """Free all but the first ``rank`` directions, if the basis still tells which those are."""
        if not (self.holds_free and rank):
            self.basis, self.holds_free = self.basis[:, :rank].clone(), False

    def widen(self, count: int) -> None:
        """Append free coordinates."""
        basis = to_float64(self.basis)
        if self.holds_free:
            self._hold(torch.block_diag(basis, torch.eye(count).to(basis)))
        else:
            self._hold(F.pad(basis, (0, 0, 0, count)))

    def _hold(self, basis: Tensor) -> None:
        if self.compact and 2 * basis.shape[1] > basis.shape[0]:
            basis, self.holds_free = ops.complement(basis), not self.holds_free
        self.basis = basis.to(self.basis, copy=True, memory_format=torch.contiguous_format)
