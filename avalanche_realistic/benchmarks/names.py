"""Class names that a person, or a text encoder, can tell apart."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from avalanche_realistic.models.labels import imagenet_name

_SYMBOL_TEMPLATES = {
    "mnist": "handwritten digit {}",
    "svhn": "street house number {}",
    "notmnist": "letter {}",
    "digits": "low-resolution handwritten digit {}",
}


def squash(name: str) -> str:
    """A source's name without case or punctuation: ``CIFAR-10`` is ``cifar10``."""
    return re.sub(r"[\W_]", "", name.casefold())


def readable_names(source: str, labels: Sequence[object]) -> list[str]:
    """Spell out underscores, WordNet ids, and the bare symbols of well-known sources."""
    template = _SYMBOL_TEMPLATES.get(squash(source), "{}")
    names = [imagenet_name(str(label)).replace("_", " ").strip() for label in labels]
    return [template.format(name) if len(name) == 1 else name for name in names]


def distinct_names(names: Sequence[str], qualifiers: Sequence[object]) -> list[str]:
    """Add its qualifier to each name that occurs twice, ignoring case."""
    counts = Counter(name.casefold() for name in names)
    return [
        name if counts[name.casefold()] == 1 else f"{name} ({qualifier})"
        for name, qualifier in zip(names, qualifiers, strict=True)
    ]


def given_names(names: list[str] | str | None, count: int) -> list[str] | None:
    """A user's names, as a list or as the path of a text file."""
    if isinstance(names, str):
        try:
            names = Path(names).read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise ValueError(f"{names} is not UTF-8 text: {error}") from error
        names = [name for name in map(str.strip, names) if name]
    if names is not None and len(names) != count:
        raise ValueError(f"class_names has {len(names)} names for {count} classes.")
    return names and [unicodedata.normalize("NFC", name) for name in names]
