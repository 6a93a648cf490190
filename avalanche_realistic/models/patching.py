"""Changing what a user's module computes for one call, and leaving the module as it was."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hook_registry
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def overriding(attributes: MutableMapping[str, Any], **values: object) -> Iterator[None]:
    """Set entries of a dictionary for the length of a block."""
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def has_users_hooks(modules: Iterable[nn.Module]) -> bool:
    """Tell whether any of the modules has a hook that this package did not put there."""
    tables = [hook_registry._global_forward_pre_hooks, hook_registry._global_forward_hooks]
    for m in modules:
        tables += [m._forward_pre_hooks, m._forward_hooks, m._backward_pre_hooks, m._backward_hooks]
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return any(not home.startswith("avalanche_realistic.") for home in homes)


def call_as(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compute ``forward(x)`` in the module's place, so that its hooks still see and change it."""
    if not has_users_hooks([module]):
        return forward(x)
    with overriding(vars(module), forward=forward):
        return module(x)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    """Return the batch normalisation layers in a module."""
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def norms_for(module: nn.Module, images: Tensor) -> ExitStack:
    """Return a context in which batch norms use stored statistics for a single image."""
    stack = ExitStack()
    for norm in batch_norms(module) if module.training and len(images) == 1 else ():
        stack.enter_context(overriding(vars(norm), training=False))
    return stack
