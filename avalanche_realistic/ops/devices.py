"""Small values from the host, sent without waiting for a GPU to finish its queue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """The values in the type, and on the device, of ``like``."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def indices(values: Sequence[Any] | Tensor, into: Tensor) -> Tensor:
    """The values as an index on the device of ``into``."""
    return torch.as_tensor(values, dtype=torch.long).to(into.device, non_blocking=not into.is_cpu)
