"""Class names that a person, or a text encoder, can tell apart."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from avalanche_realistic.models.labels import imagenet_name

_SYMBOL_TEMPLATES = {
    "mnist": "handwritten digit {}",
    "svhn": "street house number {}",
    "notmnist": "letter {}",
    "digits": "low-resolution handwritten digit {}",
}
_DIGIT_NAME = re.compile(r"(?:(?:low-resolution )?handwritten digit|street house number) (\d)")


def squash(name: str) -> str:
    """Remove case and punctuation from a name: ``CIFAR-10`` becomes ``cifar10``."""
    return re.sub(r"[\W_]", "", name.casefold())


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names alphabetically, but the numbers in them by value, without repeats.

    >>> in_natural_order(["c10", "c2", "b", "c2"])
    ['b', 'c2', 'c10']
    """
    return sorted(
        set(names), key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(30), name), name)
    )


def match_names(groups: Sequence[Sequence[str]]) -> tuple[list[str], list[dict[str, int]]]:
    """Give one id to the names of several domains that differ only in case or spacing.

    Returns the name of each id and, for each group, the id of each of its names. Names that one
    group tells apart, such as the letters ``a`` and ``A``, must match exactly. The digits of
    MNIST, SVHN and ``digits`` match each other.

    >>> match_names([["sea lion", "dog"], ["Dog", "cat", "Sea_Lion"]])
    (['sea lion', 'dog', 'cat'], [{'sea lion': 0, 'dog': 1}, {'Dog': 1, 'cat': 2, 'Sea_Lion': 0}])
    """

    def loose(name: str) -> str:
        digit = _DIGIT_NAME.fullmatch(name)
        return digit[1] if digit else re.sub(r"[\s_]|(?<=\w)-(?=\w)", "", name.casefold())

    counts = (Counter(map(loose, set(group))) for group in groups)
    exact = {key for count in counts for key in count if count[key] > 1}
    ids: dict[str, int] = {}
    names: list[str] = []
    found: list[dict[str, int]] = [{} for _ in groups]
    for group, own in zip(groups, found, strict=True):
        for name in group:
            own[name] = ids.setdefault(name if loose(name) in exact else loose(name), len(ids))
            if own[name] == len(names):
                names.append(name)
            elif name != names[own[name]] and _DIGIT_NAME.fullmatch(names[own[name]]):
                names[own[name]] = f"digit {loose(name)}"
    return names, found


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
    """Read and check a user's names, given as a list or as the path of a text file."""
    if isinstance(names, str):
        try:
            names = Path(names).read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise ValueError(f"{names} is not UTF-8 text: {error}") from error
        names = [name for name in map(str.strip, names) if name]
    if names is not None and len(names) != count:
        raise ValueError(f"class_names has {len(names)} names for {count} classes.")
    return names and [unicodedata.normalize("NFC", name) for name in names]
