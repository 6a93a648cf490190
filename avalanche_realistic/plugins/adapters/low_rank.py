"""A frozen ViT whose attention projections carry low-rank updates."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from avalanche_realistic.files import replacing
from avalanche_realistic.models.backbones import vit
from avalanche_realistic.models.classifier import Classifier, Memo

Projection = Callable[[Tensor], Sequence[Tensor]]


class LowRankClassifier(Classifier):
    """The pretrained weights are never written to: evaluation folds the updates into a copy."""

    @property
    def qkv_layers(self) -> list[nn.Linear]:
        return [block.attn.qkv for block in self.backbone.blocks]

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """For each block, A and B such that ``B @ A`` is the whole update to its ``qkv``."""
        raise NotImplementedError

    def training_projections(self, memo: Memo) -> list[Projection]:
        """Each block's queries, keys and values, with the learning factors kept apart."""
        raise NotImplementedError

    @torch.no_grad()
    def folded_weights(self) -> list[Tensor]:
        pairs = zip(self.qkv_layers, self.factors(), strict=True)
        return [torch.addmm(layer.weight, up, down) for layer, (down, up) in pairs]

    def folded_projections(self) -> list[Projection]:
        pairs = zip(self.folded_weights(), self.qkv_layers, strict=True)
        return [partial(_project, weight, layer.bias) for weight, layer in pairs]

    def run(self, prepared: Tensor, projections: Sequence[Projection], memo: Memo) -> Tensor:
        edits = {block: vit.BlockEdit(qkv=qkv) for block, qkv in enumerate(projections)}
        return self.by_rows(
            lambda r: vit.class_token(self.backbone, prepared[r], edits), prepared, memo
        )

    def features(self, images: Tensor, memo: Memo) -> Tensor:
        if self.training:
            return self.run(self.prepare(images), self.training_projections(memo), memo)
        return self.run(self.prepare(images), memo.once("folded", self.folded_projections), memo)

    @torch.no_grad()
    def save_adapter(self, folder: str | PathLike[str]) -> None:
        """Write the update as a standard LoRA adapter, for ``peft.PeftModel.from_pretrained``."""
        from peft import LoraConfig

        names = {layer: name for name, layer in self.backbone.named_modules()}
        targets = [names[layer] for layer in self.qkv_layers]
        factors = self.factors()
        if not (rank := len(factors[0][0])):
            raise ValueError("There is no adapter to save before the first experience.")
        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": factor.cpu().contiguous().clone()
            for name, pair in zip(targets, factors, strict=True)
            for letter, factor in zip("AB", pair, strict=True)
        }
        with replacing(Path(folder, "adapter_model.safetensors")) as scratch:
            save_file(tensors, scratch, {"format": "pt"})
        LoraConfig(r=rank, lora_alpha=rank, target_modules=targets).save_pretrained(str(folder))


def _project(weight: Tensor, bias: Tensor | None, x: Tensor) -> Sequence[Tensor]:
    return F.linear(x, weight, bias).chunk(3, dim=2)


def require_low_rank_target(backbone: Any, method: str) -> None:
    vit.require_plain(backbone, method)
    for block in backbone.blocks:
        qkv, width = block.attn.qkv, backbone.embed_dim
        if type(qkv) is not nn.Linear or qkv.weight.shape != (3 * width, width):
            raise ValueError(
                f"{method} needs each attn.qkv to be a Linear({width}, {3 * width}), but found "
                f"{qkv}. Merge any earlier adapter into the weights first."
            )


def peft_layer(weight: Tensor, bias: Tensor | None, rank: int) -> Any:
    """One of peft's LoRA layers around a fixed weight. A is frozen, and B starts at zero."""
    from peft import LoraConfig
    from peft.tuners.lora import Linear

    base = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    base.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        base.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    layer = Linear(base, "task", config=LoraConfig(r=rank), r=rank, lora_alpha=rank)
    layer.lora_A.requires_grad_(False)
    return layer
