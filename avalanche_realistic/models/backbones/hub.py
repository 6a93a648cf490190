"""Models on the Hugging Face hub and in folders: which library saved them."""

import json
import re
from pathlib import Path
from typing import Literal

HUB, FOLDER = "hf-hub:", "local-dir:"
_HUB_PREFIXES = (HUB, "hf_hub:", "hf:")


def has_prefix(name: str) -> bool:
    """Tell whether the name says outright that it is on the hub or in a folder."""
    return name.startswith((*_HUB_PREFIXES, FOLDER))


def place_of(name: str) -> str | None:
    """Return the name as ``hf-hub:owner/model`` or ``local-dir:folder``, if it can mean either."""
    if name.startswith(_HUB_PREFIXES):
        return HUB + name.partition(":")[2]
    path = Path(name.removeprefix(FOLDER)).expanduser()
    if name.startswith(FOLDER) or path.is_dir():
        return f"{FOLDER}{path}"
    if path.is_file():
        raise ValueError(
            f"{name} is a file. Pass it as --weights, and name its architecture with --backbone."
        )
    return HUB + name if re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", name) else None


def split(place: str) -> tuple[str, str | None]:
    """Return a place's folder or hub id, and the hub's revision if one follows an ``@``."""
    if place.startswith(FOLDER):
        return place.removeprefix(FOLDER), None
    repository, _, revision = place.removeprefix(HUB).partition("@")
    return repository, revision or None


def _configuration(place: str, name: str) -> dict[str, object]:
    """The content of one of the model's JSON files, which is empty if it has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    where, revision = split(place)
    try:
        is_local = place.startswith(FOLDER)
        path = Path(where, name) if is_local else hf_hub_download(where, name, revision=revision)
        return dict(json.loads(Path(path).read_bytes()))
    except (FileNotFoundError, EntryNotFoundError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read the {name} of {place}: {error}") from error


def library_of(place: str) -> Literal["timm", "open_clip", "transformers"]:
    """Return the library that reads this model. Where several can, the first of these three."""
    configuration = _configuration(place, "config.json")
    if "architecture" in configuration:
        return "timm"
    if _configuration(place, "open_clip_config.json"):
        return "open_clip"
    if "model_type" in configuration:
        return "transformers"
    raise ValueError(
        f"Found no config.json of timm or transformers, and no open_clip_config.json, at {place}. "
        "Check the name and, for a model on the hub, your connection and access."
    )
