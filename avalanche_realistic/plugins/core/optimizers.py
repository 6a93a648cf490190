"""An optimizer's state as declared state, for a method that carries it across experiences."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.state.declarations import Stateful


class KeptOptimizerState(Stateful):
    """Holds the state between experiences. That of a parameter whose shape changes is dropped."""

    numbers: Tensor
    layout: list[Any]

    def __init__(self) -> None:
        super().__init__()
        self.declare("parameter", numbers=torch.zeros(0))
        self.note(layout=[])

    def keep(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        entries = [
            (name, key, list(parameter.shape), value)
            for name, parameter in model.named_parameters()
            for key, value in optimizer.state.get(parameter, {}).items()
            if isinstance(value, Tensor)
        ]
        self.layout = [[name, key, shape, list(value.shape)] for name, key, shape, value in entries]
        flat = [value.flatten().to(self.numbers) for *_, value in entries]
        self.numbers = torch.cat([self.numbers[:0], *flat])

    def restore(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        parameters = dict(model.named_parameters())
        parts = self.numbers.split([math.prod(shape) for *_, shape in self.layout])
        for (name, key, owner, shape), part in zip(self.layout, parts, strict=True):
            if list(parameters[name].shape) == owner:
                value = part.view(shape).clone()
                optimizer.state[parameters[name]][key] = value.cpu() if key == "step" else value
        self.layout, self.numbers = [], self.numbers.new_zeros(0)
