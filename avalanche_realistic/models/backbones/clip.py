"""Runs the user's own open_clip model, with a method's additions and no needless arithmetic.

open_clip takes seconds to import, so it is loaded only once one of its models is in use.
"""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import Backbone, Edits, InputSpec, Stage, Watcher
from avalanche_realistic.models.backbones.timm_models import TimmModel
from avalanche_realistic.models.patching import call_as, has_users_hooks
from avalanche_realistic.ops.devices import indices

_VOCABULARY = 49408


def create(name: str, image_size: int | None, pretrained: bool) -> nn.Module | None:
    """The open_clip model ``ARCHITECTURE.TAG``, or ``None`` if it has no such architecture."""
    import open_clip

    architecture, tag = (*re.split("[./:]", name, maxsplit=1), "openai")[:2]
    if architecture not in open_clip.list_models():
        return None
    if pretrained and tag not in (tags := open_clip.list_pretrained_tags_by_model(architecture)):
        raise ValueError(f"{architecture} has no weights {tag!r}. It has: {tags}.")
    # open_clip only warns when an architecture has another activation than its weights.
    quick_gelu = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
    model = open_clip.create_model(
        architecture,
        tag if pretrained else None,
        force_quick_gelu=quick_gelu,
        force_image_size=image_size,
    )
    model.pretrained_cfg = {"architecture": f"{architecture}.{tag}"}
    return model


def _has_standard_blocks(tower: nn.Module) -> bool:
    blocks = getattr(getattr(tower, "transformer", None), "resblocks", [None])
    return all(
        type(block).__name__ == "ResidualAttentionBlock" and "forward" not in vars(block)
        for block in blocks
    )


class OpenClip(Backbone):
    """An open_clip model. Its features are those of the image tower, and it encodes text too."""

    module: Any

    @staticmethod
    def fits(module: nn.Module) -> bool:
        """Whether the module has open_clip's interface."""
        return all(hasattr(module, name) for name in ("encode_image", "encode_text", "visual"))

    @property
    def description(self) -> str:
        return f"an open_clip model whose image tower is a {type(self.module.visual).__name__}"

    @cached_property
    def has_blocks(self) -> bool:  # type: ignore[override]
        visual = self.module.visual
        is_stock = type(self.module).encode_image.__module__.startswith("open_clip.")
        return (
            is_stock
            and _has_standard_blocks(visual)
            and visual.pool_type == "tok"
            and visual.attn_pool is None
        )

    @cached_property
    def has_text_blocks(self) -> bool:
        """Whether the text tower is CLIP's causal transformer, which takes edits."""
        model = self.module
        return (
            _has_standard_blocks(model)
            and model.text_pool_type == "argmax"
            and model.attn_mask is not None
        )

    @property
    def image_encoder(self) -> nn.Module:
        return self.module.visual if self.has_blocks else self.module

    @cached_property
    def _tower(self) -> Backbone:
        tower = getattr(self.module.visual, "trunk", self.module.visual)
        return (TimmModel if TimmModel.fits(tower) else Backbone)(tower)

    @property
    def prefix_tokens(self) -> int:  # type: ignore[override]
        return self._tower.prefix_tokens or int(hasattr(self.module.visual, "class_embedding"))

    @property
    def input_spec(self) -> InputSpec:
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

        size = self.module.visual.image_size
        mean = getattr(self.module.visual, "image_mean", None) or OPENAI_DATASET_MEAN
        std = getattr(self.module.visual, "image_std", None) or OPENAI_DATASET_STD
        return InputSpec(
            (size, size) if isinstance(size, int) else size, 3, tuple(mean), tuple(std)
        )

    @cached_property
    def own_heads(self) -> list[nn.Module]:
        return []

    @property
    def width(self) -> int:
        return self.module.embed_dim

    @cached_property
    def stages(self) -> list[Stage]:
        if hasattr(self.module.visual, "transformer"):
            return [Stage(block) for block in self.module.visual.transformer.resblocks]
        return self._tower.stages

    @property
    def tower_widths(self) -> tuple[list[int], list[int]]:
        """The width of each block of the image tower, and of each block of the text tower."""
        image, text = self.module.visual.transformer, self.module.transformer
        return [image.width] * len(image.resblocks), [text.width] * len(text.resblocks)

    @property
    def logit_scale(self) -> Tensor:
        """What the cosine of an image and a text is multiplied by."""
        return self.module.logit_scale.exp()

    def tokenize(self, texts: list[str]) -> Tensor:
        """One row of tokens for each text."""
        import open_clip

        if getattr(self.module, "vocab_size", None) != _VOCABULARY:
            raise ValueError("This model does not use CLIP's vocabulary. Pass its tokenizer=.")
        return open_clip.tokenize(texts, self.module.context_length)

    def text_features(self, tokens: Tensor, edits: Edits | None = None) -> Tensor:
        """One row of features for each row of tokens.

        :param tokens: On the CPU, where their length is known without waiting for a GPU.
        """
        sent = indices(tokens, self.module.logit_scale)
        if not self.has_text_blocks:
            return self.execution.in_precision(self.module.encode_text, sent)
        return self.execution.in_precision(self._text_blocks, sent, tokens.argmax(1), edits or {})

    def _whole(self, images: Tensor) -> Tensor:
        return self.module.encode_image(images)

    def _through_blocks(self, images: Tensor, edits: Edits, watch: Watcher | None) -> Tensor:
        visual = self.module.visual

        def forward(images: Tensor) -> Tensor:
            last = visual.transformer, *visual.transformer.resblocks[-1].modules()
            only_first = not has_users_hooks(last)  # a hook may look at any token
            x = self._run(
                visual.transformer, visual._embeds(images), edits, None, only_first, watch
            )
            pooled = visual.ln_post(x[:, 0])
            return pooled if visual.proj is None else pooled @ visual.proj

        return call_as(visual, forward, images)

    def _text_blocks(self, tokens: Tensor, ends: Tensor, edits: Edits) -> Tensor:
        """Under the causal mask, padding after the longest prompt has no effect, so it is cut."""
        model, length = self.module, int(ends.max()) + 1
        x = model.token_embedding(tokens[:, :length]) + model.positional_embedding[:length]
        x = self._run(model.transformer, x, edits, model.attn_mask[:length, :length], False, None)
        pooled = model.ln_final(x[torch.arange(len(x), device=x.device), indices(ends, x)])
        projection = model.text_projection
        if projection is None or isinstance(projection, nn.Module):
            return projection(pooled) if projection else pooled
        return pooled @ projection

    def _run(
        self,
        transformer: Any,
        x: Tensor,
        edits: Edits,
        mask: Tensor | None,
        only_first: bool,
        watch: Watcher | None,
    ) -> Tensor:
        if any(edit.qkv or edit.prefix is not None for edit in edits.values()):
            raise ValueError("CLIP's blocks take only edits beside their MLP.")

        def forward(x: Tensor) -> Tensor:
            for index, block in enumerate(transformer.resblocks):
                addition = edits[index].beside_mlp if index in edits else None
                first = only_first and index == len(transformer.resblocks) - 1
                x = self.execution.run_block(_run_block, block, x, addition, mask, first)
                if watch:
                    watch(index, x)
            return x

        return call_as(transformer, forward, x)


def _run_block(
    block: Any, x: Tensor, addition: nn.Module | None, mask: Tensor | None, first: bool
) -> Tensor:
    def forward(x: Tensor) -> Tensor:
        normed = block.ln_1(x)
        if first:  # only the class token is read out, so only it needs a query and an MLP
            x = x[:, :1] + block.ls_1(block.attention(normed[:, :1], normed, normed))
        else:
            x = x + block.ls_1(block.attention(normed, attn_mask=mask))
        out = x + block.ls_2(block.mlp(block.ln_2(x)))
        return out + addition(x) if addition else out

    return call_as(block, forward, x)
