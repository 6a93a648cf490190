"""Runs the user's own timm ViT, with a method's additions and without needless arithmetic.

The model is never changed: additions are passed in for each call. The last block computes only
the tokens that are read out, which is exact and saves about 7% of a pass.
"""

from dataclasses import replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import BlockEdit, Edits, Stage, Watcher
from avalanche_realistic.models.backbones.timm_models import TimmModel
from avalanche_realistic.models.patching import call_as, has_users_hooks


class TimmViT(TimmModel):
    """A timm ``VisionTransformer`` with standard blocks, which takes prompts, LoRA and adapters."""

    has_blocks = True

    @staticmethod
    def fits(module: nn.Module) -> bool:
        """Whether the module computes exactly what timm's standard ViT does."""

        def is_stock(part: nn.Module, kind: type, step: str = "forward") -> bool:
            return getattr(getattr(part, step), "__func__", None) is getattr(kind, step)

        return (
            isinstance(module, VisionTransformer)
            and is_stock(module, VisionTransformer, "forward_features")
            and is_stock(module, VisionTransformer, "forward_head")
            and all(is_stock(b, Block) and is_stock(b.attn, Attention) for b in module.blocks)
        )

    @cached_property
    def stages(self) -> list[Stage]:
        return [Stage(block) for block in self.module.blocks]

    @property
    def qkv_layers(self) -> list[nn.Linear]:
        """Each block's joint projection to queries, keys and values."""
        return [block.attn.qkv for block in self.module.blocks]

    @property
    def scalable_layers(self) -> list[tuple[nn.Module, int]]:
        """The patch embedding, and every linear layer and norm after it, with their widths."""
        layers = [self.module.patch_embed]
        for block in self.module.blocks:
            linear = [m for m in block.mlp.children() if isinstance(m, nn.Linear)]
            layers += [block.norm1, block.attn.qkv, block.attn.proj, block.norm2, *linear]
        return [(m, getattr(m, "out_features", self.width)) for m in (*layers, self.module.norm)]

    def prompt_features(self, images: Tensor, prompts: Tensor, edits: Edits) -> Tensor:
        """The mean output of prompt tokens that go before the class token, as L2P reads it.

        :param prompts: Batch x tokens x width. They get no position embedding.
        """
        count = prompts.shape[1]
        tokens = self.execution.in_precision(self._tokens, images, edits, count, None, prompts)
        return self.module.fc_norm(tokens[:, :count].mean(1))

    def _through_blocks(self, images: Tensor, edits: Edits, watch: Watcher | None) -> Tensor:
        read = 1 if self.module.global_pool == "token" else None
        return self.module.forward_head(self._tokens(images, edits, read, watch), pre_logits=True)

    def _tokens(
        self,
        images: Tensor,
        edits: Edits,
        read: int | None,
        watch: Watcher | None,
        prompts: Tensor | None = None,
    ) -> Tensor:
        """The output tokens, after the final norm. Those past the first ``read`` may be missing."""
        model, execution = self.module, replace(self.execution, checkpointing=self.recomputes)
        if has_users_hooks([model.blocks, *model.blocks[-1].modules(), model.norm]):
            read = None  # a hook may look at any token

        def through_blocks(x: Tensor) -> Tensor:
            for index, block in enumerate(model.blocks):
                kept = read if index == len(model.blocks) - 1 else None
                x = execution.run_block(_run_block, block, x, edits.get(index, BlockEdit()), kept)
                if watch:
                    watch(index, x)
            return x

        x = model.patch_drop(model._pos_embed(model.patch_embed(images)))
        x = model.norm_pre(x if prompts is None else torch.cat([prompts.to(x.dtype), x], dim=1))
        return model.norm(call_as(model.blocks, through_blocks, x))


def _attend(attn: Attention, edit: BlockEdit, rows: int | None, x: Tensor) -> Tensor:
    def heads(tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (attn.num_heads, -1)).transpose(1, 2)

    q, k, v = map(heads, edit.qkv(x) if edit.qkv else attn.qkv(x).chunk(3, dim=2))
    q, k = attn.q_norm(q[:, :, :rows]), attn.k_norm(k)
    if edit.prefix is not None and edit.prefix.shape[1]:
        keys, values = map(heads, edit.prefix.to(k.dtype).chunk(2, dim=1))
        k, v = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
    dropout = attn.attn_drop.p if attn.training else 0.0
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=attn.scale)
    mixed = attn.norm(mixed.transpose(1, 2).flatten(2))
    if attn.gate is not None:
        mixed = mixed * attn.gate(x[:, :rows]).sigmoid()
    return attn.proj_drop(attn.proj(mixed))


def _run_block(block: Block, x: Tensor, edit: BlockEdit, rows: int | None) -> Tensor:
    def forward(x: Tensor) -> Tensor:
        attended = call_as(block.attn, partial(_attend, block.attn, edit, rows), block.norm1(x))
        x = x[:, :rows] + block.drop_path1(block.ls1(attended))
        out = x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
        return out + edit.beside_mlp(x) if edit.beside_mlp else out

    return call_as(block, forward, x)
