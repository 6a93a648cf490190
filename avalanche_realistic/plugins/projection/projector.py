"""Keeps the updates of one Linear or Conv2d layer out of the input space of old tasks."""

from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import own_head
from avalanche_realistic.models.execution import full_precision
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.state.subspace import Subspace


def choose_layers(backbone: nn.Module, patterns: list[str] | None) -> dict[str, nn.Module]:
    """The plain Linear and Conv2d layers whose names match, or all of them."""
    plain = nn.Linear.forward, nn.Conv2d.forward
    head = own_head(backbone)
    unused = set() if head is None else set(head.modules())
    usable = {
        name: layer
        for name, layer in backbone.named_modules()
        if type(layer).forward in plain and layer not in unused and layer.weight.requires_grad
    }
    for pattern in patterns or ["*"]:
        if not any(fnmatchcase(name, pattern) for name in usable):
            raise ValueError(
                f"Gradient projection found no trainable Linear or Conv2d layer named {pattern!r} "
                f"in {type(backbone).__name__}. It has: {list(usable)[:8]}."
            )
    return {n: m for n, m in usable.items() if any(fnmatchcase(n, p) for p in patterns or ["*"])}


def input_columns(layer: Any, inputs: Tensor, most: int) -> Tensor:
    """The vectors that the weight's rows multiply, from as many images as give about ``most``."""

    def per_image(x: Tensor) -> Tensor:
        if layer.weight.ndim == 2:
            return x.reshape(len(x), -1, x.shape[-1])
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x = F.pad(x, layer._reversed_padding_repeated_twice, mode)
        for axis, (kernel, step) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
            x = x.unfold(2 + axis, step * (kernel - 1) + 1, layer.stride[axis])[..., ::step]
        return x.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)

    images = -(-most // per_image(inputs[:1]).shape[1])
    return per_image(inputs[:images]).flatten(0, 1).T


class _FreeGradient(torch.autograd.Function):
    """Gives a linear layer's weights the gradient δᵀ(XΠ).

    That equals (δᵀX)Π, but projects a few input rows in place of the whole gradient.
    """

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, free_inputs: Tensor, *weights: Tensor) -> Tensor:
        ctx.mark_dirty(outputs)
        ctx.save_for_backward(free_inputs)
        ctx.widths = [weight.shape[1] for weight in weights]
        return outputs

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors[0].split(ctx.widths, dim=1)
        return delta, None, *(delta.T.to(part) @ part for part in parts)


class Guard(Stateful):
    """One layer's protected space: one basis for each of its groups. This plain form is GPM's."""

    spaces: Any

    def __init__(self, layer: Any, compact: bool = False) -> None:
        super().__init__()
        size, groups = layer.weight.shape[1:].numel(), getattr(layer, "groups", 1)
        self.declare(
            "feature", spaces=nn.ModuleList(Subspace(size, compact) for _ in range(groups))
        )
        self.unprojected = False  # whether a gradient is waiting for `project_gradient`

    def guarded(self, layer: Any) -> list[Tensor]:
        """The parameters that, side by side, multiply :meth:`widened` inputs."""
        return [layer.weight]

    def widened(self, inputs: Tensor) -> Tensor:
        return inputs

    def weight(self, layer: Any, task: int) -> Tensor:
        """The weight that a task computes with."""
        return layer.weight

    def addition(self, layer: Any, inputs: Tensor) -> Tensor | None:
        """What the newest task adds to a linear layer's output, with :meth:`guarded` held fixed."""
        return None

    def remember(self, columns: list[Tensor], threshold: float, most: int | None = None) -> None:
        """Protect the finished task's inputs, given for each group."""
        for space, own in zip(self.spaces, columns, strict=True):
            space.cover(own, threshold, most)

    def train_step(self, layer: Any, inputs: Tensor) -> Tensor:
        """The layer's output, by the route on which projecting its gradient costs least."""
        few_rows = layer.weight.ndim == inputs.ndim == 2 and len(inputs) < len(layer.weight)
        if not (few_rows and self.spaces[0].rank):
            self.unprojected = True
            return apply_weight(layer, self.weight(layer, -1), inputs)
        outputs = F.linear(inputs, layer.weight.detach(), layer.bias)
        if (addition := self.addition(layer, inputs)) is not None:
            outputs = outputs + addition
        with torch.no_grad(), full_precision(inputs):
            free = self.spaces[0].free_part(self.widened(inputs.to(layer.weight.dtype)))
        return _FreeGradient.apply(outputs, free, *self.guarded(layer))

    def as_matrix(self, tensors: list[Tensor]) -> Tensor:
        """Tensors shaped like :meth:`guarded`, side by side."""
        flat = [tensor.flatten(1) for tensor in tensors]
        return torch.cat(flat, dim=1) if len(flat) > 1 else flat[0]

    @torch.no_grad()
    def keep_free_part(self, tensors: list[Tensor]) -> None:
        """Project tensors shaped like :meth:`guarded`, in place."""
        if any(space.rank for space in self.spaces):
            groups = zip(self.spaces, self.as_matrix(tensors).chunk(len(self.spaces)), strict=True)
            free = torch.cat([space.free_part(rows) for space, rows in groups])
            parts = free.split([tensor.shape[1:].numel() for tensor in tensors], dim=1)
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.reshape(tensor.shape))

    def project_gradient(self, layer: Any) -> None:
        if self.unprojected and layer.weight.grad is not None:
            self.keep_free_part([weight.grad for weight in self.guarded(layer)])  # type: ignore[misc]
        self.unprojected = False


def apply_weight(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if weight.ndim == 2:
        return F.linear(inputs, weight, layer.bias)
    return layer._conv_forward(inputs, weight, layer.bias)
