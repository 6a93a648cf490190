"""One run across several processes.

Every process sees the same batches and draws the same random numbers. Each sends its own share
of a batch through the backbone, and the shares' outputs are gathered. Losses, feature statistics
and metrics then equal those of one process, and so do gradients once they are averaged.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import count, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from avalanche_realistic.models.patching import batch_norms

_calls = count()
_sharding: list[bool] = []  # not empty while this process works on its own share


def processes() -> int:
    """Return the number of processes that share this run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_main() -> bool:
    """Tell whether this is the first, or the only, process of the run."""
    return processes() == 1 or dist.get_rank() == 0


def require_whole_batches(loader: object) -> None:
    """Refuse a loader that gives each process a different part of the batch."""
    if getattr(loader, "distributed_sampling", False):
        raise ValueError(
            "Every process must see the same batches, but another plugin's loader splits them. "
            "Give that loader distributed_sampling=False, or use one process."
        )


def summed(tensor: Tensor) -> Tensor:
    """Inside :func:`sharded`, the sum over the processes, in place. Elsewhere, the tensor."""
    if _sharding:
        dist.all_reduce(tensor)
    return tensor


def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """Replace each gradient by its mean over the processes."""
    gradients = [p.grad for p in parameters if p.grad is not None] if processes() > 1 else []
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / processes()
        dist.all_reduce(flat)
        for gradient, part in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view(gradient.shape))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, rows: slice, total: int) -> Tensor:
        ctx.rows, whole = rows, share.new_zeros(total, *share.shape[1:])
        whole[rows] = share
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[ctx.rows], None, None


def sharded(compute: Callable[[slice], Tensor], total: int, backbone: nn.Module) -> Tensor:
    """``compute`` of all ``total`` rows, of which this process works out its share."""
    if total < processes() or _sharding:
        return compute(slice(0, total))
    edges = [total * rank // processes() for rank in range(processes() + 1)]
    rows = slice(*list(pairwise(edges))[dist.get_rank()])

    def whole_batch(norm: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        return _Gather.apply(inputs[0], rows, total) if norm.training else None

    def own_share(norm: nn.Module, inputs: object, output: Tensor) -> Tensor | None:
        return output[rows].clone() if norm.training else None

    with ExitStack() as stack:
        for norm in batch_norms(backbone):  # their statistics are those of the whole batch
            stack.enter_context(norm.register_forward_pre_hook(whole_batch))
            stack.enter_context(norm.register_forward_hook(own_share))
        # Dropout draws numbers of this process's own, and leaves the shared ones in step.
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices))
        torch.manual_seed(hash((torch.initial_seed(), dist.get_rank(), next(_calls))))
        _sharding.append(True)
        stack.callback(_sharding.pop)
        share = compute(rows)
    return _Gather.apply(share, rows, total)
