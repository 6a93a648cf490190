"""Any model of timm, through its own ``forward_features`` and ``forward_head``."""

from functools import cached_property
from statistics import fmean
from typing import Any

import timm
import torch
from timm.models import load_model_config_from_hf, parse_model_name
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import Backbone, InputSpec, Stage


def is_timm_name(name: str) -> bool:
    """Whether timm knows the architecture, or the name is one of its hub or folder names."""
    return name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) or timm.is_model(name)


def similar_names(name: str) -> list[str]:
    """A few of timm's models whose names start alike."""
    return timm.list_models(f"{name.split('.')[0][:8]}*")[:5]


def _architecture(name: str) -> str:
    source, rest = parse_model_name(name)
    if source:
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        return read(rest)[1]
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        architecture, _, tag = name.partition(".")
        tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
        raise ValueError(f"{architecture} has no weights {tag!r}. It has: {tags}.") from error
    return name


def create(name: str, image_size: int | None, pretrained: bool) -> nn.Module:
    """The timm model of that name, without its classifier."""
    config = timm.get_pretrained_cfg(_architecture(name))
    options = {"img_size": image_size} if getattr(config, "fixed_input_size", False) else {}
    model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    if image_size:
        channels = model.pretrained_cfg.get("input_size", (3,))[0]
        model.pretrained_cfg["input_size"] = (channels, image_size, image_size)
    return model


class TimmModel(Backbone):
    """A timm model of any architecture."""

    module: Any

    @staticmethod
    def fits(module: nn.Module) -> bool:
        """Whether the module has timm's interface."""
        return hasattr(module, "forward_head")

    @property
    def prefix_tokens(self) -> int:  # type: ignore[override]
        return getattr(self.module, "num_prefix_tokens", 0)

    @property
    def input_spec(self) -> InputSpec:
        if hasattr(self.module, "input_spec"):
            return super().input_spec
        config, channels = getattr(self.module, "pretrained_cfg", {}), self.channels
        size = getattr(getattr(self.module, "patch_embed", None), "img_size", None)
        size = size or config.get("input_size", ())[1:] or None
        # timm adapts colour weights to other numbers of channels by summing or repeating them.
        mean, std = (
            values and (tuple(values) if len(values) == channels else (fmean(values),))
            for values in (config.get("mean"), config.get("std"))
        )
        return InputSpec(size and (size[0], size[1]), channels, mean, std)

    @cached_property
    def own_heads(self) -> list[nn.Module]:
        heads = self.module.get_classifier()  # a distilled model has two
        return [
            head for head in (heads if isinstance(heads, tuple) else [heads]) if head is not None
        ]

    @property
    def width(self) -> int:
        return self.module.head_hidden_size

    @cached_property
    def stages(self) -> list[Stage]:
        """The levels that timm lists as features, which in a transformer are its blocks."""
        named, levels = dict(self.module.named_modules()), getattr(self.module, "feature_info", ())
        found = [Stage(named[s["module"]], s["num_chs"]) for s in levels if s["module"] in named]
        return found or super().stages

    def _whole(self, images: Tensor) -> Tensor:
        return self.execution.compiled(_features)(self.module, images)


def _features(model: Any, images: Tensor) -> Tensor:
    images = images.contiguous(memory_format=torch.channels_last)  # the fastest for convolutions
    return model.forward_head(model.forward_features(images), pre_logits=True)
