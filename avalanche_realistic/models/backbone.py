"""Building a backbone by name, and finding the family of any network."""

from dataclasses import replace

from torch import nn

from avalanche_realistic.models.backbones import clip, timm_models
from avalanche_realistic.models.backbones.base import Backbone, BlockEdit
from avalanche_realistic.models.backbones.clip import OpenClip
from avalanche_realistic.models.backbones.timm_models import TimmModel
from avalanche_realistic.models.backbones.vit import TimmViT
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.models.nets import NETS

__all__ = ["Backbone", "BlockEdit", "as_backbone", "create_backbone", "feature_width"]


def create_backbone(name: str, image_size: int | None = None, pretrained: bool = True) -> nn.Module:
    """One of our small networks, a timm model without its classifier, or an open_clip model."""
    if name in NETS:
        net = NETS[name]()
        spec = Backbone(net).input_spec
        if image_size and spec.size not in (None, (image_size, image_size)):
            raise ValueError(f"{name} takes images of {spec.size} only.")
        if image_size:
            vars(net)["input_spec"] = replace(spec, size=(image_size, image_size))
        return net
    if timm_models.is_timm_name(name):
        return timm_models.create(name, image_size, pretrained)
    if (found := clip.create(name, image_size, pretrained)) is not None:
        return found
    near = timm_models.similar_names(name)
    raise ValueError(f"Neither timm nor open_clip has a model {name!r}. Similar: {near}.")


def weights_name(backbone: nn.Module) -> str | None:
    """The full name of the weights, since a bare timm name changes its meaning over time."""
    config = getattr(backbone, "pretrained_cfg", {})
    return config.get("hf_hub_id") or config.get("architecture")


def as_backbone(module: nn.Module, execution: Execution | None = None) -> Backbone:
    """The :class:`Backbone` that knows this network's family."""
    for family in (TimmViT, TimmModel, OpenClip):
        if family.fits(module):
            return family(module, execution)
    return Backbone(module, execution)


def feature_width(backbone: nn.Module) -> int:
    """The number of features that a network gives for an image."""
    return as_backbone(backbone).width


def require_vit(module: nn.Module, method: str) -> TimmViT:
    """The network as a vision transformer, or an error that says that ``method`` needs one."""
    if isinstance(backbone := as_backbone(module), TimmViT):
        return backbone
    raise ValueError(
        f"{method} needs a timm VisionTransformer with standard blocks, but found "
        f"{backbone.description}. Any width, depth and image size works, such as "
        "timm.create_model('vit_base_patch16_224.augreg_in21k', pretrained=True, num_classes=0)."
    )


def require_clip(module: nn.Module, method: str, edits: bool = False) -> OpenClip:
    """The network as CLIP, or an error that says that ``method`` needs that.

    :param edits: Whether both towers must be transformers whose blocks can be edited.
    """
    backbone = as_backbone(module)
    if isinstance(backbone, OpenClip) and (
        not edits or (backbone.has_blocks and backbone.has_text_blocks)
    ):
        return backbone
    needed = "an open_clip model" + " whose towers are CLIP's two transformers" * edits
    raise ValueError(
        f"{method} needs {needed}, but found {backbone.description}. One that works is "
        "open_clip.create_model('ViT-B-16-quickgelu', pretrained='openai')."
    )
