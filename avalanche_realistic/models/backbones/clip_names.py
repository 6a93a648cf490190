"""open_clip's models and tokenizers by name. open_clip is slow to import, so that waits."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from avalanche_realistic.models.backbones import hub
from avalanche_realistic.models.backbones.hugging_face import require_transformers
from avalanche_realistic.models.backbones.weights import WeightsFile

PLAIN_GELU = "+gelu"  # at the end of a name, this keeps GELU for weights that want QuickGELU
_CLIP_VOCABULARY = 49408


def _parts(name: str) -> tuple[str, str]:
    """The architecture and the tag, which may be empty, of ``ARCHITECTURE.TAG``."""
    architecture, tag, *_ = *re.split("[./:]", name.removesuffix(PLAIN_GELU), maxsplit=1), ""
    return architecture, tag


def is_open_clip_name(name: str) -> bool:
    """Tell whether the name starts with one of open_clip's architectures."""
    import open_clip

    return _parts(name)[0] in open_clip.list_models()


def tag_adds_quick_gelu(name: str) -> bool:
    """Tell whether weights other than OpenAI's need QuickGELU, which their architecture lacks."""
    import open_clip

    architecture, tag = _parts(name)
    wanted = tag != "openai" and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu")
    return bool(wanted) and not open_clip.get_model_config(architecture).get("quick_gelu")


def create(
    name: str, image_size: int | None, pretrained: bool, weights: WeightsFile | None = None
) -> nn.Module:
    """Return the open_clip model ``ARCHITECTURE.TAG``, or the one on the hub or in a folder."""
    import open_clip

    loads = pretrained and not weights
    if hub.has_prefix(name):
        model = open_clip.create_model(
            name, load_weights=loads, require_pretrained=loads, force_image_size=image_size
        )
        model.pretrained_cfg = {"architecture": name, "tokenizer": name}
    else:
        model = _create_built_in(name, image_size, loads, bool(weights))
    if weights:
        tensors = weights.tensors_for(model)
        with weights.converting():
            open_clip.model.resize_pos_embed(tensors, model)
        weights.load(model, tensors)
    return model


def _create_built_in(name: str, image_size: int | None, loads: bool, has_file: bool) -> nn.Module:
    import open_clip

    architecture, given = _parts(name)
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    needs_tag = loads or has_file
    tag = given or (tags[0] if needs_tag and tags and "openai" not in tags else "openai")
    if tag not in tags and (loads or (has_file and given)):
        raise ValueError(f"{architecture} has no weights {tag!r}. It has: {tags}.")
    config = open_clip.get_pretrained_cfg(architecture, tag)
    # open_clip only warns when an architecture has another activation than its weights.
    quick_gelu = tag == "openai" or config.get("quick_gelu", False)
    if name.endswith(PLAIN_GELU) or (has_file and not given):
        quick_gelu = False
    model = open_clip.create_model(
        architecture,
        tag if loads else None,
        force_quick_gelu=quick_gelu,
        force_image_size=image_size,
        force_preprocess_cfg=config if has_file else None,
        pretrained_text=not has_file,
    )
    model.pretrained_cfg = {"architecture": f"{architecture}.{tag}", "tokenizer": architecture}
    return model


def tokenizer_of(model: Any) -> Callable[[list[str]], Tensor]:
    """Return the tokenizer that an open_clip model was trained with."""
    import open_clip

    name = getattr(model, "pretrained_cfg", {}).get("tokenizer")
    if name is None and getattr(model, "vocab_size", None) == _CLIP_VOCABULARY:
        return partial(open_clip.tokenize, context_length=model.context_length)
    name = name or _architecture_like(model)
    if open_clip.get_model_config(name).get("text_cfg", {}).get("hf_tokenizer_name"):
        require_transformers(f"The tokenizer of {name}")
    return open_clip.get_tokenizer(name, model.context_length)


def _architecture_like(model: Any) -> str:
    """An open_clip model does not keep its name, so find the architecture with its text tower."""
    import open_clip

    text = getattr(model, "text", model)
    trunk = getattr(getattr(model.visual, "trunk", None), "pretrained_cfg", {}).get("architecture")
    matches: dict[tuple[bool, bool], dict[str, str]] = {}
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        known = config.get("text_cfg", {})
        if "hf_model_name" in known:
            fits = known["hf_model_name"] == getattr(
                getattr(text, "config", None), "name_or_path", 0
            )
        else:
            fits = (
                known.get("vocab_size") == getattr(model, "vocab_size", 0)
                and known.get("context_length") == model.context_length
                and ("init_logit_bias" in config)
                == (getattr(model, "logit_bias", None) is not None)
            )
        if fits:
            same_width = known.get("width") == getattr(text, "width", None)
            same_trunk = config.get("vision_cfg", {}).get("timm_model_name") == trunk
            tokenizer = repr([known.get("hf_tokenizer_name"), known.get("tokenizer_kwargs")])
            matches.setdefault((same_width, same_trunk), {})[tokenizer] = name
    nearest = list(matches[max(matches)].values()) if matches else []
    if len(nearest) != 1:
        raise ValueError(
            "This model does not use CLIP's vocabulary, and open_clip has no single tokenizer "
            "for its text tower. Pass tokenizer=open_clip.get_tokenizer(its name)."
        )
    return nearest[0]
