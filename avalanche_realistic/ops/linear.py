"""Large linear layers on processors where PyTorch's BLAS is slow.

MKL leaves the AVX-512 units of AMD processors unused. oneDNN uses them, but PyTorch calls it in
float32 only for convolutions. A linear layer is a 1 x 1 convolution, and no copy is needed.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS, _NARROWEST = 128, 128  # below these, oneDNN's set-up costs more than it saves


@cache
def blas_is_slow() -> bool:
    """Tell whether this is an AMD processor with AVX-512, on which MKL's products are slow."""
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older PyTorch cannot tell
    wide_amd = processor.get("avx512_f") and "AMD" in processor.get("cpu_name", "")
    return bool(wide_amd) and torch.backends.mkl.is_available()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, as a convolution where that pays."""
    if (
        not (input.is_cpu and input.dtype == torch.float32 and weight.ndim == 2)
        or torch.is_autocast_enabled("cpu")
        or min(weight.shape) < _NARROWEST
        or input.numel() < _FEWEST_ROWS * weight.shape[1]
    ):
        return F.linear(input, weight, bias)
    # Any split of the rows into images is right. One thread gets oneDNN only from 16 images up.
    count = input.shape[-2] if torch.get_num_threads() == 1 else 1
    images = input.reshape(count, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
    output = F.conv2d(images, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class _AsConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))


def fast_linears(sample: Tensor) -> AbstractContextManager:
    """Return a context in which the linear layers on this tensor's device take the faster way."""
    return _AsConvolutions() if sample.is_cpu and blas_is_slow() else nullcontext()
