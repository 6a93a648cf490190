"""Reading any backbone: the input that it wants, and the features that it gives."""

from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from avalanche_realistic.models.backbones import clip, vit
from avalanche_realistic.models.execution import backbone_pass, compiled
from avalanche_realistic.models.input_spec import InputSpec
from avalanche_realistic.models.nets import NETS


def create_backbone(name: str, image_size: int | None = None, pretrained: bool = True) -> nn.Module:
    """One of our small networks, a timm model without its classifier, or an open_clip one."""
    if name in NETS:
        net: Any = NETS[name]()
        if image_size and net.input_spec.size not in (None, (image_size, image_size)):
            raise ValueError(f"{name} takes images of {net.input_spec.size} only.")
        if image_size:
            net.input_spec = replace(net.input_spec, size=(image_size, image_size))
        return net
    if not name.startswith(("hf-hub:", "local-dir:")) and not timm.is_model(name):
        if (found := clip.create(name, image_size, pretrained)) is not None:
            return found
        near = timm.list_models(f"{name.split('.')[0][:8]}*")[:5]
        raise ValueError(f"Neither timm nor open_clip has a model {name!r}. Similar: {near}.")
    fixed = image_size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
    options = {"img_size": image_size} if fixed else {}
    model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    if image_size:
        model.pretrained_cfg["input_size"] = (3, image_size, image_size)
    return model


def weights_name(backbone: nn.Module) -> str | None:
    """The full name of the weights, since a bare timm name changes its meaning over time."""
    config = getattr(backbone, "pretrained_cfg", {})
    return config.get("hf_hub_id") or config.get("architecture")


def input_spec(backbone: Any, as_pretrained: bool = False) -> InputSpec:
    """:param as_pretrained: Normalise as in pretraining, even where the papers do not."""
    if hasattr(backbone, "input_spec"):
        return backbone.input_spec
    if clip.is_clip(backbone):
        return clip.input_spec(backbone)
    config = getattr(backbone, "pretrained_cfg", {})
    size = getattr(getattr(backbone, "patch_embed", None), "img_size", None)
    size = size or config.get("input_size", ())[1:] or None
    channels = next((m.in_channels for m in backbone.modules() if isinstance(m, nn.Conv2d)), None)
    mean, std = config.get("mean"), config.get("std")
    # The papers that we follow feed Google's ViTs pixels in [0, 1], whatever timm says.
    like_the_papers = isinstance(backbone, VisionTransformer) and mean == std
    if (like_the_papers and not as_pretrained) or channels != 3:
        mean = std = None
    return InputSpec(size and (size[0], size[1]), channels, mean, std)


def own_head(backbone: Any) -> nn.Module | None:
    """The classifier that a model came with, which methods leave unused."""
    if hasattr(backbone, "forward_head"):
        return backbone.get_classifier()
    if clip.is_clip(backbone):
        return None
    *_, last = backbone.modules()
    return last if isinstance(last, nn.Linear) else None


def freeze_own_head(backbone: Any) -> None:
    if (unused := own_head(backbone)) is not None:
        unused.requires_grad_(False)


def feature_width(backbone: Any) -> int:
    if hasattr(backbone, "forward_head"):
        return backbone.head_hidden_size
    if clip.is_clip(backbone):
        return backbone.embed_dim
    if isinstance(head := own_head(backbone), nn.Linear):
        return head.in_features
    if hasattr(backbone, "num_features"):
        return backbone.num_features
    layers = [m for m in backbone.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        raise ValueError(
            f"Cannot tell how many features {type(backbone).__name__} gives. "
            "Set its attribute num_features, or use a timm model."
        )
    return len(layers[-1].weight)


def extract(backbone: Any, images: Tensor) -> Tensor:
    """One row of features for each image: what the model's own classifier would read."""
    if vit.is_plain(backbone):
        return vit.class_token(backbone, images)
    if clip.is_clip(backbone):
        return clip.encode_images(backbone, images)
    return _extract_whole(backbone, images)


def _timm_features(backbone: Any, images: Tensor) -> Tensor:
    images = images.contiguous(memory_format=torch.channels_last)  # the fastest for convolutions
    return backbone.forward_head(backbone.forward_features(images), pre_logits=True)


def _outputs(backbone: Any, images: Tensor) -> Tensor:
    return backbone(images).flatten(1)


@backbone_pass
def _extract_whole(backbone: Any, images: Tensor) -> Tensor:
    if hasattr(backbone, "forward_head"):
        return compiled(backbone, _timm_features)(backbone, images)
    if (head := own_head(backbone)) is None:
        return compiled(backbone, _outputs)(backbone, images)
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        backbone(images)
    return inputs[-1]
