"""A hashed projection that needs no storage, and whose first columns are a projection too."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from avalanche_realistic.ops.devices import indices

_SLOTS, _MOST_TERMS = 2048, 16  # part of the checkpoint format, as are the hashes below


def _hashed(rows: Tensor, count: int) -> Tensor:
    """``count`` signed sums of a few columns each, scaled to keep their variance."""
    width = rows.shape[1]
    terms = min(math.ceil(width / _SLOTS), _MOST_TERMS)
    step = int(width * 0.618)  # golden steps spread every run of picks evenly over the columns
    while math.gcd(step, width) != 1:
        step += 1
    picks = torch.arange(count * terms, device=rows.device)
    signs = picks * picks % 65521 * 40503 % 65521 % 2 * 2 - 1
    return (rows[:, picks * step % width] * signs).unflatten(1, (count, terms)).sum(2) / terms**0.5


def sketch(groups: Sequence[Tensor], shares: Sequence[float], width: int) -> Tensor:
    """At most ``width`` columns, drawn from the groups in turn, in proportion to their shares.

    A group gives no more columns than it has. A narrower sketch is the start of a wider one.
    """
    parts = [_hashed(rows, min(width, rows.shape[1])) for rows in groups]
    turns = [  # in NumPy, so that an exported model holds the order and need not sort
        np.arange(1, part.shape[1] + 1) / share for part, share in zip(parts, shares, strict=True)
    ]
    order = torch.from_numpy(np.concatenate(turns).argsort(kind="stable")[:width])
    return torch.cat(parts, 1)[:, indices(order, groups[0])]
