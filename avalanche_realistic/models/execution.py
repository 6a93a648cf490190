"""How a backbone's passes are carried out: number format, compilation and checkpointing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from avalanche_realistic.messages import require_one_of
from avalanche_realistic.ops.linear import fast_linears

Pass = Callable[..., Tensor]
_compiled = cache(torch.compile)
# A block is compiled again for each kind of addition, for passes with and without gradients, and
# for a second batch size. Past its own limit of 8, torch.compile would give up.
_MOST_VARIANTS = 64


@dataclass(frozen=True)
class Execution:
    """Chooses how a backbone's passes are computed, to save time or memory on a GPU.

    :param precision: With ``"bfloat16"``, the backbone's passes run under autocast. Weights, heads,
        losses, statistics and solves keep their full precision.
    :param compile: Pass each transformer block, or the whole of another backbone, to
        ``torch.compile``.
    :param checkpointing: Recompute each transformer block in the backward pass.
    """

    precision: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False
    checkpointing: bool = False

    def __post_init__(self) -> None:
        require_one_of("precision", self.precision, ("float32", "bfloat16"))

    def in_precision(self, function: Pass, inputs: Tensor, *arguments: object) -> Tensor:
        """Call ``function(inputs, ...)`` in the chosen number format, and widen its result."""
        if self.precision == "float32":
            return function(inputs, *arguments)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return function(inputs, *arguments).float()

    def compiled(self, function: Pass) -> Pass:
        """Return the function, compiled if that was chosen and no FLOP counter is watching."""
        if not self.compile or is_in_torch_dispatch_mode():
            return function

        def run(*arguments: object) -> Tensor:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
                return _compiled(function)(*arguments)

        return run

    def run_block(self, function: Pass, block: nn.Module, x: Tensor, *arguments: object) -> Tensor:
        """Compute one transformer block as ``function(block, x, ...)``."""

        def plain(*arguments: object) -> Tensor:
            with fast_kernels(x):
                return function(*arguments)

        run = self.compiled(function) if self.compile else plain
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(run, block, x, *arguments, use_reentrant=False)
        return run(block, x, *arguments)


def full_precision(tensor: Tensor) -> AbstractContextManager:
    """A context for statistics that are taken in the middle of a pass."""
    if torch.compiler.is_exporting():  # it is in float32, and could not load an empty context
        return nullcontext()
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def fast_kernels(sample: Tensor) -> AbstractContextManager:
    """A context for transformer blocks on this tensor's device.

    cuDNN's attention is left out: it builds a plan for every new batch size and length.
    """
    if torch.compiler.is_exporting():  # a file must not depend on this machine's processor
        return nullcontext()
    if not sample.is_cuda:
        return fast_linears(sample)
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def in_chunks(compute: Callable[[slice], Tensor], batch: Tensor, side: int) -> Tensor:
    """``compute`` over independent rows: on a CPU, as few at a time as stay in its cache.

    :param side: The side of the images, as the backbone gets them.
    """
    if torch.compiler.is_exporting():  # the batch size is not known yet
        return compute(slice(None))
    size, rows = len(batch), 32 if side <= 64 else 16 if side <= 128 else 8
    if not batch.is_cpu or (count := round(size / rows)) < 2:
        return compute(slice(0, size))
    return torch.cat(
        [compute(slice(size * i // count, size * (i + 1) // count)) for i in range(count)]
    )
