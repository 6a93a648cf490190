"""Watching the stages of any backbone during the one pass that gives its features."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_realistic.models.backbone import extract
from avalanche_realistic.models.backbones import clip, vit

_MOST_CONVOLUTIONS = 12

# Takes a stage's index, its class token if it has one, and its map: batch x height x width x C.
Reader = Callable[[int, Tensor | None, Tensor], None]


def _tower(backbone: Any) -> Any:
    tower = backbone.visual if clip.is_clip(backbone) else backbone
    return getattr(tower, "trunk", tower)


def stages(backbone: Any) -> list[tuple[nn.Module, int | None]]:
    """A transformer's blocks, timm's feature levels, or else evenly spaced convolutions.

    Each comes with its number of channels, where timm states it.
    """
    tower = _tower(backbone)
    if hasattr(tower, "transformer"):
        return [(block, None) for block in tower.transformer.resblocks]
    named = dict(tower.named_modules())
    levels = [level for level in getattr(tower, "feature_info", ()) if level["module"] in named]
    if levels:
        return [(named[level["module"]], level["num_chs"]) for level in levels]
    if isinstance(blocks := getattr(tower, "blocks", None), nn.Sequential | nn.ModuleList):
        return [(block, None) for block in blocks]
    layers = [(m, m.out_channels) for m in named.values() if isinstance(m, nn.Conv2d)]
    return list(layers[:: math.ceil(len(layers) / _MOST_CONVOLUTIONS) or 1])


def _split_tokens(tokens: Tensor, tower: Any, aspect: float) -> tuple[Tensor | None, Tensor]:
    """The class token, if any, and the patches in the grid that is most like the image's shape."""
    first = getattr(tower, "num_prefix_tokens", int(hasattr(tower, "class_embedding")))
    count = tokens.shape[1] - first
    heights = (height for height in range(1, count + 1) if count % height == 0)
    height = min(heights, key=lambda height: abs(math.log(height**2 / count / aspect)))
    return tokens[:, 0] if first else None, tokens[:, first:].unflatten(1, (height, -1))


def extract_watching(backbone: Any, images: Tensor, read: Reader) -> Tensor:
    """The backbone's features. On the way, ``read`` sees every stage but the last."""
    watched = stages(backbone)[:-1]

    def tap(index: int, output: Any) -> None:
        if index >= len(watched):
            return
        output = output if isinstance(output, Tensor) else output[0]
        if output.ndim == 3:
            read(index, *_split_tokens(output, _tower(backbone), images.shape[2] / images.shape[3]))
            return
        _, channels = watched[index]
        channels_last = output.shape[3] == channels and output.shape[1] != channels
        read(index, None, output if channels_last else output.permute(0, 2, 3, 1))

    def hook(index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        tap(index, output)

    if vit.is_plain(backbone):
        return vit.class_token(backbone, images, tap=tap)
    if clip.is_clip(backbone) and clip.standard_image_tower(backbone):
        return clip.encode_images(backbone, images, (), tap)
    with ExitStack() as hooks:
        for index, (stage, _) in enumerate(watched):
            hooks.enter_context(stage.register_forward_hook(partial(hook, index)))
        return extract(backbone, images)
