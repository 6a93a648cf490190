"""Building a backbone by name, and finding the family of any network."""

import re
from dataclasses import replace
from pathlib import Path

from torch import nn

from avalanche_realistic.models.backbones import clip_names, hub, hugging_face, timm_models
from avalanche_realistic.models.backbones.base import Backbone, BlockEdit, InputSpec
from avalanche_realistic.models.backbones.clip import OpenClip
from avalanche_realistic.models.backbones.eva import TimmEva
from avalanche_realistic.models.backbones.hugging_face import TransformersModel
from avalanche_realistic.models.backbones.timm_models import TimmModel
from avalanche_realistic.models.backbones.vit import TimmViT
from avalanche_realistic.models.backbones.weights import WeightsFile
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.models.nets import NETS

__all__ = ["Backbone", "BlockEdit", "InputSpec", "as_backbone", "create_backbone", "feature_width"]


def create_backbone(
    name: str,
    image_size: int | None = None,
    pretrained: bool = True,
    weights: str | Path | None = None,
) -> nn.Module:
    """Build one of our small networks, or a model of timm, open_clip or transformers, by name.

    :param name: One of those libraries' names, a model on the Hugging Face hub, or a folder.
    :param weights: A safetensors or ``.pth`` file to load in place of the name's own weights.
    """
    if name in NETS:
        net = NETS[name]()
        if image_size and (size := Backbone(net).input_spec.size) not in (None, (image_size,) * 2):
            raise ValueError(f"{name} takes images of {size} only.")
        return adapt_backbone(net, image_size, weights)
    file = None if weights is None else WeightsFile(weights)
    if timm_models.is_timm_name(name):
        return timm_models.create(name, image_size, pretrained, file)
    if not hub.has_prefix(name) and clip_names.is_open_clip_name(name):
        return clip_names.create(name, image_size, pretrained, file)
    if (place := hub.place_of(name)) is None:
        near = timm_models.similar_names(name)
        raise ValueError(f"Neither timm nor open_clip has a model {name!r}. Similar: {near}.")
    library = {"timm": timm_models, "open_clip": clip_names, "transformers": hugging_face}
    return library[hub.library_of(place)].create(place, image_size, pretrained, file)


def adapt_backbone(net: nn.Module, image_size: int | None, weights: str | Path | None) -> nn.Module:
    """Load a file of weights into a network that is already built, and set its image size."""
    if weights is not None:
        file = WeightsFile(weights)
        file.load(net, file.tensors_for(net))
    if image_size:
        backbone, size = as_backbone(net), (image_size, image_size)
        if backbone.has_blocks and backbone.input_spec.size != size:
            raise ValueError(
                f"{backbone.description} was built for images of {backbone.input_spec.size}. "
                f"Build it for {size}, or drop --image-size."
            )
        vars(net)["input_spec"] = replace(backbone.input_spec, size=size)
    return net


def names_function(name: str) -> bool:
    """Tell whether a backbone's name is ``module:function``, which imports a user's code."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or hub.has_prefix(name):
        return False
    return not clip_names.is_open_clip_name(name)


def weights_name(backbone: nn.Module) -> str | None:
    """Return the full name of the weights, since a bare timm name changes its meaning over time."""
    config = getattr(backbone, "pretrained_cfg", {})
    found = config.get("hf_hub_id") or config.get("architecture")
    return found or getattr(backbone, "name_or_path", None) or None


def as_backbone(module: nn.Module, execution: Execution | None = None) -> Backbone:
    """Return the :class:`Backbone` that knows this network's family."""
    for family in (TransformersModel, TimmViT, TimmEva, TimmModel, OpenClip):
        if family.fits(module):
            return family(module, execution)
    return Backbone(module, execution)


def feature_width(backbone: nn.Module) -> int:
    """Return the number of features that a network gives for an image."""
    return as_backbone(backbone).width


def require_vit(module: nn.Module, method: str) -> TimmViT:
    """Return the network as a vision transformer, or raise an error that ``method`` needs one."""
    if isinstance(backbone := as_backbone(module), TimmViT):
        return backbone
    raise ValueError(
        f"{method} needs a timm VisionTransformer or Eva with standard blocks, but found "
        f"{backbone.description}. Any width, depth and image size works, such as "
        "timm.create_model('vit_base_patch16_224.augreg_in21k', pretrained=True, num_classes=0)."
    )


def require_clip(module: nn.Module, method: str, edits: bool = False) -> OpenClip:
    """Return the network as CLIP, or an error that says that ``method`` needs that.

    :param edits: Whether both towers must be transformers whose blocks can be edited.
    """
    backbone = as_backbone(module)
    if isinstance(backbone, OpenClip) and (
        not edits or (backbone.has_blocks and backbone.has_text_blocks)
    ):
        return backbone
    needed = "an open_clip model" + " whose towers are two transformers" * edits
    raise ValueError(
        f"{method} needs {needed}, but found {backbone.description}. One that works is "
        "open_clip.create_model('ViT-B-16-quickgelu', pretrained='openai')."
    )
