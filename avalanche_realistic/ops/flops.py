"""PyTorch's FLOP counter, with the operations that it leaves out. A multiply-add counts 2."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils.flop_counter import (
    flop_registry,
    sdpa_backward_flop_count,
    sdpa_flop_count,
)

aten = torch.ops.aten


def _cubic(factor: float) -> Callable[..., int]:
    """The textbook cost of factorising an m x n matrix: ``factor`` · m · n · min(m, n)."""
    return lambda a, *_, **__: int(factor * math.prod(a.shape) * min(a.shape[-2:]))


_FORMULAS = {
    **flop_registry,
    aten.addmm_: flop_registry[aten.addmm],
    aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: sdpa_flop_count(q.shape, k.shape, v.shape)
    ),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda g, q, k, v, *_, **__: sdpa_backward_flop_count(g.shape, q.shape, k.shape, v.shape)
    ),
    aten.linalg_solve_triangular: lambda a, b, *_, **__: a.shape[-1] * b.numel(),
    aten.linalg_cholesky_ex: _cubic(1 / 3),
    aten.linalg_qr: _cubic(4),
    aten._linalg_eigh: _cubic(9),
    aten._linalg_svd: _cubic(21),
}


class FlopCounter(TorchDispatchMode):
    """Adds up the formulas of ``torch.utils.flop_counter``, without its hooks on every module."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(func._overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@contextmanager
def counted_once(known: dict[Hashable, int], key: Hashable) -> Iterator[None]:
    """Mark work whose FLOPs depend on ``key`` alone, such as a pass over a batch of some shape.

    Watching every operation is slow, and rules out compiled code. So a :class:`FlopCounter` watches
    such work only the first time, and after that adds the number that it found.

    :param known: Where those numbers are kept, for as long as the work stays the same.
    """
    counter = None if torch.compiler.is_compiling() else _get_current_dispatch_mode()
    if not isinstance(counter, FlopCounter):
        yield
    elif key in known:
        with _pop_mode_temporarily():
            yield
        counter.total += known[key]
    else:
        before = counter.total
        yield
        known[key] = counter.total - before
