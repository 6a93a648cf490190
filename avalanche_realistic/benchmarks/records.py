"""From labelled image files to a source. Every reader of files or rows ends here."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avalanche_realistic.benchmarks.images import FileImages
from avalanche_realistic.benchmarks.names import (
    in_natural_order,
    match_names,
    readable_names,
    squash,
)
from avalanche_realistic.benchmarks.pixels import ImageFile
from avalanche_realistic.benchmarks.source import Source, Split
from avalanche_realistic.benchmarks.splitting import SplitRule, refuse_overlap

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
}
# The headings that a table's columns are known by, the most telling first.
COLUMNS = {
    "image": (
        *("image", "img", "path", "filepath", "imagepath", "imgpath", "file", "filename"),
        *("imagefile", "imagename", "filepaths", "images", "jpg", "png", "webp", "imageid"),
    ),
    "label": (
        *("label", "finelabel", "labels", "class", "classname", "labelname", "category"),
        *("target", "classid", "cls", "wnid", "y"),
    ),
    "split": ("split", "set", "subset", "partition", "dataset"),
    "domain": ("domain", "domainname"),
}
_MISSING = re.compile(r"|-1|nan|NaN|NA|n/a|N/A|NULL|#(N/A|[A-Z/0]+[!?])")  # Excel's errors too


class Record(NamedTuple):
    """One image with its class, its split (``train``, ``test`` or ``valid``) and its domain."""

    image: ImageFile
    label: str
    split: str = "train"
    domain: str = ""


def find_columns(headings: Sequence[str]) -> dict[str, int]:
    """Return the place of each of a table's ``image``, ``label``, ``split`` and ``domain``."""
    found = list(map(squash, headings))
    places = {
        role: [found.index(n) for n in names if n in found] for role, names in COLUMNS.items()
    }
    return {role: own[0] for role, own in places.items() if own}


def split_named(word: object, where: object) -> str:
    """Return ``train``, ``test`` or ``valid`` for any usual spelling of it."""
    if (split := SPLIT_WORDS.get(str(word).strip().casefold())) is None:
        raise ValueError(f"{where} has the split {word!r}. Use train, test or val.")
    return split


def cell_text(value: object, role: str, where: object) -> str:
    """Return a label or a domain as text, and refuse one that is missing."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", " ".join(str(value).split()))
    if value is None or _MISSING.fullmatch(text):
        raise ValueError(f"{where} has no {role}: it holds {value!r}. Fill it in, or remove it.")
    return text


def to_source(
    name: str,
    records: Sequence[Record],
    rule: SplitRule,
    classes: Sequence[str] | None = None,
    skipped: int = 0,
    domains: Sequence[str] | None = None,
) -> Source:
    """Make a source. Validation images stand in for missing test images; else ``rule`` splits.

    :param classes: The labels in the order of their ids. By default they are sorted.
    :param domains: The domains in their order of arrival. By default they are sorted too.
    """
    if not records:
        raise ValueError(f"{name} holds no images.")
    order = list(domains or in_natural_order(r.domain for r in records if r.domain))
    labels, ids = _class_ids(records, classes or in_natural_order(r.label for r in records))
    parts = np.array([r.split for r in records])
    if not (parts == "train").any():
        raise ValueError(
            f"{name} has only {' and '.join(sorted(set(parts)))} images, none to train on."
        )
    is_split = (parts != "train").any()
    if not is_split:
        cells = [f"{r.domain}/{r.label}".lstrip("/") for r in records]
        names = [r.image.name if isinstance(r.image, Path) else None for r in records]
        names = [name and unicodedata.normalize("NFC", name) for name in names]
        parts[rule.test_images(cells, names, (r.image.read_bytes() for r in records))] = "test"
        tested = {ids[r.label] for r, part in zip(records, parts, strict=True) if part == "test"}
        if rule.test_share and (lone := [r for r in records if ids[r.label] not in tested]):
            raise ValueError(
                f"The class {lone[0].label!r} of {name} has only the image {lone[0].image}, so "
                "none can be held out for testing. Add images, or remove the class."
            )
    elif not (parts == "test").any():
        parts[parts == "valid"] = "test"

    def split(part: str) -> Split:
        own = [records[row] for row in np.flatnonzero(parts == part).tolist()]
        return Split(
            FileImages([r.image for r in own]),
            np.array([ids[r.label] for r in own], dtype=np.int64),
            np.array([order.index(r.domain) for r in own], dtype=np.int64) if order else None,
        )

    train, test, valid = split("train"), split("test"), split("valid") or None
    source = Source(name, train, test, readable_names(name, labels), skipped, valid, order)
    if is_split and not rule.allow_duplicates:
        refuse_overlap(source)
    return source


def _class_ids(
    records: Sequence[Record], classes: Sequence[str]
) -> tuple[list[str], dict[str, int]]:
    """Number the classes. Where domains spell a class differently, the spellings share an id."""
    by_domain: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        by_domain[record.domain][record.label] = None
    merged, found = match_names([list(labels) for labels in by_domain.values()])
    usual = {label: merged[index] for own in found for label, index in own.items()}
    labels = list(dict.fromkeys(usual.get(label, label) for label in classes))
    ids = {label: index for index, label in enumerate(labels)}
    return labels, {label: ids[usual[label]] for label in usual}
