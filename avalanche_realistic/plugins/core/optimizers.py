"""Keeping the user's optimizer in step with a model that grows."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from avalanche_realistic.models.patching import overriding
from avalanche_realistic.strategy import Strategy

Parameters = Mapping[str, nn.Parameter]
OptimizerState = dict[str, dict[str, Tensor]]  # by the name of each parameter


def sync_optimizer(strategy: Strategy, parameters: Parameters) -> None:
    """Drop replaced parameters, and put new ones in the group with the highest learning rate.

    Avalanche would guess a group from the parameter's name, and fail.
    """
    gone = set((strategy.optimized_param_id or {}).values()) - set(parameters.values())
    groups = strategy.optimizer.param_groups
    for group in groups:
        group["params"][:] = [p for p in group["params"] if p not in gone]
        group.pop("param_names", None)  # they would no longer line up
    for parameter in gone:
        strategy.optimizer.state.pop(parameter, None)
    present = {p for group in groups for p in group["params"]}
    fastest = max(groups, key=lambda group: group["lr"])
    fastest["params"] += [p for p in parameters.values() if p not in present]
    strategy.optimized_param_id = dict(parameters)


def step_slowly(
    optimizer: torch.optim.Optimizer, parameters: Iterable[nn.Parameter], share: float
) -> None:
    """Update these parameters now, at no more than that share of the highest learning rate.

    Their gradients are then dropped, so the optimizer's own step passes them over. Its groups
    stay as the user made them, which schedulers rely on.
    """
    slow, groups = set(parameters), optimizer.param_groups
    most = share * max(group["lr"] for group in groups)
    own = [
        group | {"params": [p for p in group["params"] if p in slow], "lr": min(group["lr"], most)}
        for group in groups
    ]
    with overriding(vars(optimizer), param_groups=own):
        optimizer.step()
    for parameter in slow:
        parameter.grad = None


def optimizer_state(optimizer: torch.optim.Optimizer, parameters: Parameters) -> OptimizerState:
    """Return the optimizer's own tensors, such as momentum, by the names of their parameters."""
    return {n: dict(optimizer.state[p]) for n, p in parameters.items() if optimizer.state.get(p)}


def restore_optimizer(
    optimizer: torch.optim.Optimizer, parameters: Parameters, state: OptimizerState
) -> None:
    """Restore :func:`optimizer_state`. That of a parameter whose shape has changed is dropped."""
    for name, values in state.items():
        shapes = {v.shape for v in values.values() if isinstance(v, Tensor) and v.ndim}
        if name in parameters and shapes <= {parameters[name].shape}:
            own = {key: v.cpu() if key == "step" else v for key, v in values.items()}
            optimizer.state[parameters[name]] = own
