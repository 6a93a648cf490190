"""Sending small values from the host without waiting for a GPU to finish its queue."""

from collections.abc import Sequence

import torch
from torch import Tensor

# On Apple's GPUs, a copy that does not block may read a tensor that has been freed.
ASYNCHRONOUS = ("cuda",)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on that device. Only a copy to CUDA does not block."""
    return tensor.to(device, non_blocking=device.type in ASYNCHRONOUS)


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Return the values in the type, and on the device, of ``like``."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


def indices(values: Sequence[int] | Sequence[list[int]] | Tensor, into: Tensor) -> Tensor:
    """Return the values as an index on the device of ``into``."""
    return to_device(torch.as_tensor(values, dtype=torch.long), into.device)
