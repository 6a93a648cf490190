"""Linear and convolutional layers as products of a weight matrix with input vectors."""

from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import as_backbone

Layer = nn.Linear | nn.Conv2d


def choose_layers(backbone: nn.Module, patterns: list[str] | None) -> dict[str, Layer]:
    """Return the plain Linear and Conv2d layers whose names match, or all of them."""
    plain = nn.Linear.forward, nn.Conv2d.forward
    unused = {layer for head in as_backbone(backbone).own_heads for layer in head.modules()}
    usable = {
        name: layer
        for name, layer in backbone.named_modules()
        if isinstance(layer, Layer)
        and type(layer).forward in plain
        and layer not in unused
        and layer.weight.requires_grad
    }
    for pattern in patterns or ["*"]:
        if not any(fnmatchcase(name, pattern) for name in usable):
            raise ValueError(
                f"Gradient projection found no trainable Linear or Conv2d layer named {pattern!r} "
                f"in {type(backbone).__name__}. It has: {list(usable)[:8]}."
            )
    return {n: m for n, m in usable.items() if any(fnmatchcase(n, p) for p in patterns or ["*"])}


def input_columns(layer: Layer, inputs: Tensor, most: int) -> Tensor:
    """Return about ``most`` of the input vectors that the layer's weight multiplies."""

    def per_image(x: Tensor) -> Tensor:
        if not isinstance(layer, nn.Conv2d):
            return x.reshape(len(x), -1, x.shape[-1])
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x = F.pad(x, layer._reversed_padding_repeated_twice, mode)
        for axis, (kernel, step) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
            x = x.unfold(2 + axis, step * (kernel - 1) + 1, layer.stride[axis])[..., ::step]
        return x.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)

    images = -(-most // per_image(inputs[:1]).shape[1])
    return per_image(inputs[:images]).flatten(0, 1).T


class ProjectedGradient(torch.autograd.Function):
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


def apply_weight(layer: Layer, weight: Tensor, inputs: Tensor) -> Tensor:
    """Return what the layer would compute with another weight."""
    if not isinstance(layer, nn.Conv2d):
        return F.linear(inputs, weight, layer.bias)
    return layer._conv_forward(inputs, weight, layer.bias)
