"""Float64 on any device."""

import torch
from torch import Tensor


def to_float64(tensor: Tensor, copy: bool = False) -> Tensor:
    """Return the tensor in float64. Apple's GPUs lack that type, so there it moves to the CPU."""
    device = "cpu" if tensor.device.type == "mps" else tensor.device
    return tensor.to(device).to(torch.float64, copy=copy)
