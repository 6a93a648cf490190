"""Choosing exemplars whose mean stays near their class's mean (Rebuffi et al., CVPR 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def herd(features: Tensor, count: int) -> Tensor:
    """Return the rows of up to ``count`` exemplars. Any prefix is the best choice of its size too.

    >>> herd(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [2.0, 0.1]]), 2).tolist()
    [2, 3]
    """
    units = F.normalize(features.cpu().double())
    mean, lengths = units.mean(0), units.square().sum(1)
    lacking, picks = mean.clone(), []
    for _ in range(min(count, len(units))):
        pick = int((lengths - 2 * units @ lacking).argmin())  # the nearest row to what is lacking
        picks.append(pick)
        lengths[pick] = torch.inf
        lacking += mean - units[pick]
    return torch.tensor(picks, dtype=torch.long)
