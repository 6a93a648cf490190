"""Small trainable additions to a frozen ViT: bottleneck adapters, and scale-and-shift."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbones import vit
from avalanche_realistic.models.execution import execution_of, recomputes

ADAPTER_SCALE = 0.1


class Adapter(nn.Module):
    """AdaptFormer's bottleneck (Chen et al., arXiv:2205.13535). It starts as the zero function."""

    def __init__(self, width: int, rank: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        self.dropout = nn.Dropout(dropout)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return ADAPTER_SCALE * self.up(self.dropout(self.down(x).relu()))


class AdapterTuning(nn.Module):
    """An adapter beside the MLP of every block."""

    def __init__(self, model: Any, rank: int) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(Adapter(model.embed_dim, rank) for _ in model.blocks)

    def forward(self, model: Any, images: Tensor) -> Tensor:
        edits = {i: vit.BlockEdit(beside_mlp=adapter) for i, adapter in enumerate(self.adapters)}
        return vit.class_token(model, images, edits)


class _ScaleShift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def hook(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return torch.addcmul(self.shift, output, self.scale)


class ScaleShiftTuning(nn.Module):
    """SSF (Lian et al., arXiv:2210.08823): a scale and a shift after every layer and norm."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if recomputes(model) or execution_of(model).compile:
            raise ValueError("SSF tuning works without checkpointing and compiling only.")
        widths = (getattr(layer, "out_features", model.embed_dim) for layer in self._layers(model))
        self.factors: Any = nn.ModuleList(map(_ScaleShift, widths))

    @staticmethod
    def _layers(model: Any) -> list[nn.Module]:
        layers = [model.patch_embed]
        for block in model.blocks:
            linear = [m for m in block.mlp.children() if isinstance(m, nn.Linear)]
            layers += [block.norm1, block.attn.qkv, block.attn.proj, block.norm2, *linear]
        return [*layers, model.norm]

    def forward(self, model: Any, images: Tensor) -> Tensor:
        with ExitStack() as hooks:
            for layer, factors in zip(self._layers(model), self.factors, strict=True):
                hooks.enter_context(layer.register_forward_hook(factors.hook))
            return vit.class_token(model, images)
