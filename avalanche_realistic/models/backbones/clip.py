"""Runs the user's own open_clip model, with a method's additions and no needless arithmetic.

open_clip takes seconds to import, so it is loaded only once one of its models is in use.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.models.execution import Tap, backbone_pass, run_block
from avalanche_realistic.models.input_spec import InputSpec
from avalanche_realistic.ops.devices import indices

# For each block: reads the residual stream after attention, and its result is added.
Additions = Sequence[Callable[[Tensor], Tensor]]
_VOCABULARY = 49408


def is_clip(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("encode_image", "encode_text", "visual"))


def create(name: str, image_size: int | None, pretrained: bool) -> nn.Module | None:
    """The open_clip model ``ARCHITECTURE.TAG``, or ``None`` if it has no such architecture."""
    import open_clip

    architecture, tag = (*re.split("[./:]", name, maxsplit=1), "openai")[:2]
    if architecture not in open_clip.list_models():
        return None
    if pretrained and tag not in (tags := open_clip.list_pretrained_tags_by_model(architecture)):
        raise ValueError(f"{architecture} has no weights {tag!r}. It has: {tags}.")
    model = open_clip.create_model(
        architecture,
        tag if pretrained else None,
        force_quick_gelu=tag == "openai",  # which plain ViT-B-16 would only warn about
        force_image_size=image_size,
    )
    model.pretrained_cfg = {"architecture": f"{architecture}.{tag}"}
    return model


def input_spec(model: Any) -> InputSpec:
    from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

    size = model.visual.image_size
    mean = getattr(model.visual, "image_mean", None) or OPENAI_DATASET_MEAN
    std = getattr(model.visual, "image_std", None) or OPENAI_DATASET_STD
    return InputSpec((size, size) if isinstance(size, int) else size, 3, tuple(mean), tuple(std))


def _standard_blocks(tower: Any) -> bool:
    blocks = getattr(getattr(tower, "transformer", None), "resblocks", [None])
    return all(type(block).__name__ == "ResidualAttentionBlock" for block in blocks)


def standard_image_tower(model: Any) -> bool:
    visual = model.visual
    return _standard_blocks(visual) and visual.pool_type == "tok" and visual.attn_pool is None


def _standard_text_tower(model: Any) -> bool:
    return (
        _standard_blocks(model) and model.text_pool_type == "argmax" and model.attn_mask is not None
    )


def require_clip(model: Any, method: str, transformers: bool = False) -> None:
    if not is_clip(model):
        found = type(model).__name__
    elif transformers and not (standard_image_tower(model) and _standard_text_tower(model)):
        found = f"one whose towers are not CLIP's two transformers ({type(model.visual).__name__})"
    else:
        return
    raise ValueError(
        f"{method} needs an open_clip model, but found {found}. One that works is "
        "open_clip.create_model('ViT-B-16-quickgelu', pretrained='openai')."
    )


def tower_widths(model: Any) -> tuple[list[int], list[int]]:
    """The width of each block of the image tower, and of the text tower."""
    image, text = model.visual.transformer, model.transformer
    return [image.width] * len(image.resblocks), [text.width] * len(text.resblocks)


def tokenize(model: Any, texts: list[str]) -> Tensor:
    import open_clip

    if getattr(model, "vocab_size", None) != _VOCABULARY:
        raise ValueError("This model does not use CLIP's vocabulary. Pass its tokenizer=.")
    return open_clip.tokenize(texts, model.context_length)


def _run_block(block: Any, x: Tensor, addition: Any, mask: Tensor | None, first: bool) -> Tensor:
    normed = block.ln_1(x)
    if first:  # only the class token is read out, so only it needs a query and an MLP
        x = x[:, :1] + block.ls_1(block.attention(normed[:, :1], normed, normed))
    else:
        x = x + block.ls_1(block.attention(normed, attn_mask=mask))
    out = x + block.ls_2(block.mlp(block.ln_2(x)))
    return out + addition(x) if addition else out


@backbone_pass
def encode_images(
    model: Any, images: Tensor, additions: Additions = (), tap: Tap | None = None
) -> Tensor:
    if not standard_image_tower(model):
        return model.encode_image(images)
    visual = model.visual
    x, blocks = visual._embeds(images), visual.transformer.resblocks
    for index, block in enumerate(blocks):
        addition = additions[index] if additions else None
        x = run_block(model, _run_block, block, x, addition, None, index == len(blocks) - 1)
        if tap:
            tap(index, x)
    pooled = visual.ln_post(x[:, 0])
    return pooled if visual.proj is None else pooled @ visual.proj


@backbone_pass
def encode_tokens(model: Any, tokens: Tensor, additions: Additions = ()) -> Tensor:
    """Under the causal mask the padding after the longest prompt has no effect, so it is cut.

    :param tokens: On the CPU, where their length is known without waiting for a GPU.
    """
    sent = indices(tokens, model.logit_scale)
    if not _standard_text_tower(model):
        return model.encode_text(sent)
    ends = tokens.argmax(1)
    length = int(ends.max()) + 1
    x = model.token_embedding(sent[:, :length]) + model.positional_embedding[:length]
    mask = model.attn_mask[:length, :length]
    for index, block in enumerate(model.transformer.resblocks):
        addition = additions[index] if additions else None
        x = run_block(model, _run_block, block, x, addition, mask, False)
    pooled = model.ln_final(x[torch.arange(len(x), device=x.device), indices(ends, x)])
    projection = model.text_projection
    if projection is None or isinstance(projection, nn.Module):
        return projection(pooled) if projection else pooled
    return pooled @ projection
