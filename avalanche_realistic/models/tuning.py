"""Small trainable additions to a frozen ViT: bottleneck adapters, and scale-and-shift."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import Backbone, BlockEdit, Edits
from avalanche_realistic.models.backbones.vit import TimmViT
from avalanche_realistic.models.preprocess import Transforms

ADAPTER_SCALE = 0.1
ADAPTER_TRANSFORMS = Transforms(scale=(0.05, 1.0), flip=True)  # APER's, which later papers kept
TEMPORARY_SCALE = 20.0  # of a temporary cosine head: from the papers' 1, adapters learn slowly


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
    """Adds a small trainable adapter beside the MLP of every block of a vision transformer.

    Call it as ``adapters(model.encoder, view)`` to get the adapted features of prepared images.

    :param rank: The width of each adapter's bottleneck.
    """

    def __init__(self, backbone: Backbone, rank: int) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(Adapter(backbone.width, rank) for _ in range(backbone.depth))

    def edits(self) -> Edits:
        """Return what the adapters add to a pass of the backbone."""
        return {i: BlockEdit(beside_mlp=adapter) for i, adapter in enumerate(self.adapters)}

    def forward(self, backbone: Backbone, images: Tensor) -> Tensor:
        return backbone.features(images, self.edits())


def adapter_bytes(backbone: Backbone, rank: int) -> int:
    """Return the size of one :class:`AdapterTuning`."""
    return 4 * backbone.depth * (2 * backbone.width * rank + backbone.width + rank)


class _ScaleShift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(width))
        self.shift = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return torch.addcmul(self.shift, output, self.scale)


class ScaleShiftTuning(nn.Module):
    """SSF (Lian et al., arXiv:2210.08823): a scale and a shift after every layer and norm.

    It is called as :class:`AdapterTuning` is.
    """

    def __init__(self, backbone: TimmViT) -> None:
        super().__init__()
        self.factors = nn.ModuleList(_ScaleShift(width) for _, width in backbone.scalable_layers)

    def forward(self, backbone: TimmViT, images: Tensor) -> Tensor:
        with ExitStack() as hooks:
            for (layer, _), factors in zip(backbone.scalable_layers, self.factors, strict=True):
                hooks.enter_context(layer.register_forward_hook(factors.forward))
            return backbone.features(images)
