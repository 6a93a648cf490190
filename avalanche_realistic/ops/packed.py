"""Symmetric matrices stored as one triangle, in n(n + 1)/2 numbers.

The triangle is cut into bands of ``BAND`` rows. Each band stores the rectangle left of the
diagonal, then the lower triangle of its diagonal block, both by rows. The rectangles are plain
matrices, so updates and factorisations run at full speed without the square ever being formed.
"""

from collections.abc import Iterator
from math import isqrt

import torch
from torch import Tensor

from avalanche_realistic.ops.precision import to_float64

BAND = 512  # part of the checkpoint format


def packed_length(side: int) -> int:
    """Return the number of entries in one triangle of a square matrix, with its diagonal."""
    return side * (side + 1) // 2


def _bands(packed: Tensor) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Each band's first row, end row, and views of its rectangle and its triangle."""
    side = isqrt(2 * len(packed))
    for start in range(0, side, BAND):
        stop = min(start + BAND, side)
        band = packed[packed_length(start) : packed_length(stop)]
        area = (stop - start) * start
        yield start, stop, band[:area].view(stop - start, start), band[area:]


def _lower(side: int, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.tril_indices(side, side, device=device))


def _square(triangle: Tensor, side: int) -> Tensor:
    rows, columns = _lower(side, triangle.device)
    block = triangle.new_empty(side, side)
    block[rows, columns] = block[columns, rows] = triangle
    return block


def add_gram(packed: Tensor, rows: Tensor) -> None:
    """Add ``rows.T @ rows`` in place, with half the arithmetic of the full product."""
    for start, stop, rectangle, triangle in _bands(packed):
        band = rows[:, start:stop]
        rectangle.addmm_(band.T, rows[:, :start])
        triangle += (band.T @ band)[_lower(stop - start, rows.device)]


def unpack(packed: Tensor) -> Tensor:
    """Return the full symmetric matrix."""
    side = isqrt(2 * len(packed))
    matrix = packed.new_empty(side, side)
    for start, stop, rectangle, triangle in _bands(packed):
        matrix[start:stop, :start], matrix[:start, start:stop] = rectangle, rectangle.T
        matrix[start:stop, start:stop] = _square(triangle, stop - start)
    return matrix


def pack(matrix: Tensor) -> Tensor:
    """Return the lower triangle of a square matrix."""
    packed = matrix.new_empty(packed_length(len(matrix)))
    for start, stop, rectangle, triangle in _bands(packed):
        rectangle.copy_(matrix[start:stop, :start])
        triangle.copy_(matrix[start:stop, start:stop][_lower(stop - start, matrix.device)])
    return packed


def trace(packed: Tensor) -> float:
    """Return the sum of the diagonal of a packed symmetric matrix."""
    blocks = (_square(triangle, stop - start) for start, stop, _, triangle in _bands(packed))
    return sum(float(to_float64(block.diagonal()).sum()) for block in blocks)


def solve(packed: Tensor, right: Tensor, ridge: float) -> Tensor | None:
    """``(matrix + ridge I)⁻¹ right`` by a blocked Cholesky factorisation in float64.

    Returns ``None`` if the sum is not positive definite.
    """
    factor: list[tuple[int, int, Tensor, Tensor]] = []
    for start, stop, rectangle, triangle in _bands(packed):
        left = to_float64(rectangle, copy=True)
        for begin, end, earlier, corner in factor:
            part = torch.addmm(left[:, begin:end], left[:, :begin], earlier.T, alpha=-1)
            left[:, begin:end] = torch.linalg.solve_triangular(corner, part.T, upper=False).T
        block = _square(to_float64(triangle), stop - start).addmm_(left, left.T, alpha=-1)
        block.diagonal().add_(ridge)
        corner, failed = torch.linalg.cholesky_ex(block)
        if failed:
            return None
        factor.append((start, stop, left, corner))

    x = to_float64(right, copy=True)
    for start, stop, left, corner in factor:
        part = x[start:stop] - left @ x[:start]
        x[start:stop] = torch.linalg.solve_triangular(corner, part, upper=False)
    for start, stop, left, corner in reversed(factor):
        x[start:stop] = torch.linalg.solve_triangular(corner.T, x[start:stop], upper=True)
        x[:start] -= left.T @ x[start:stop]
    return x
