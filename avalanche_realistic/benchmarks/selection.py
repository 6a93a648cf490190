"""Which images of the sources a benchmark uses, and under which class ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from avalanche_realistic.benchmarks.images import Images
from avalanche_realistic.benchmarks.names import distinct_names, match_names
from avalanche_realistic.benchmarks.source import Source, Split
from avalanche_realistic.messages import require_one_of


class Sample(NamedTuple):
    """One image, by its row in its split, with its class id in the benchmark."""

    label: int
    images: Images
    row: int


class ClassImages(NamedTuple):
    """The chosen images of one class, or of one class in one domain."""

    label: int
    images: Images
    indices: list[int]
    domain: str = ""


def samples_of(classes: Sequence[ClassImages]) -> list[Sample]:
    """List the images class by class."""
    return [Sample(c.label, c.images, row) for c in classes for row in c.indices]


@dataclass(frozen=True)
class Selection:
    """The classes of all sources.

    :param splits: The images of ``train``, ``test`` and ``valid``, in the order of the class ids.
    :param names: Each class id's name in its own source.
    :param origins: The index of each class id's source.
    :param domains: The domains that have training images, in their order of arrival.
    :param domain_digest: A hash of the domain of every image in the sources.
    """

    splits: dict[str, list[ClassImages]]
    names: list[str]
    origins: list[int]
    source_names: list[str]
    domains: list[str]
    domain_digest: str

    @property
    def class_sources(self) -> list[str]:
        """The name of each class id's source."""
        return [self.source_names[origin] for origin in self.origins]


def select(
    sources: Sequence[Source],
    by_domain: bool,
    domains: Sequence[str] | None,
    per_class: tuple[int, int] | None,
    n_classes: int | None,
) -> Selection:
    """Number the classes through the sources in turn, and apply :func:`make_benchmark`'s limits.

    :param by_domain: Keep each domain's images apart. A source without domains is one domain.
    """
    source_names = distinct_names([s.name for s in sources], range(1, len(sources) + 1))
    own_domains = [
        [f"{name}/{d}" if len(sources) > 1 else d for d in source.domain_names] or [name]
        for source, name in zip(sources, source_names, strict=True)
    ]
    trained = [
        own[index]
        for source, own in zip(sources, own_domains, strict=True)
        for index in np.unique(_domain_ids(source.train))
    ]
    for domain in domains or ():
        require_one_of("domain", domain, trained)
    if domains is not None and not 0 < len(domains) == len(set(domains)):
        raise ValueError(f"domains must name each chosen domain once, but is {list(domains)}.")
    left_out = set(trained) - set(domains or trained)

    splits: dict[str, list[ClassImages]] = {"train": [], "test": [], "valid": []}
    names: list[str] = []
    origins: list[int] = []
    for origin, (source, own) in enumerate(zip(sources, own_domains, strict=True)):
        kept = source.class_names[:n_classes]
        for part, split in source.splits.items():
            most = per_class and per_class[part != "train"]
            domain_of = np.array(own)[_domain_ids(split)]
            rows = np.flatnonzero((split.labels < len(kept)) & ~np.isin(domain_of, list(left_out)))
            groups: dict[tuple[int, str], list[int]] = {}
            for row, label in zip(rows.tolist(), split.labels[rows].tolist(), strict=True):
                groups.setdefault((label, str(domain_of[row]) if by_domain else ""), []).append(row)
            splits[part] += [
                ClassImages(len(names) + label, split.images, indices[:most], domain)
                for (label, domain), indices in sorted(groups.items())
            ]
        origins += [origin] * len(kept)
        can_match = by_domain and len(set(kept)) == len(kept)
        names += kept if can_match else distinct_names(kept, range(len(kept)))
    given = (split.domains for source in sources for split in source.splits.values())
    digest = xxh3_128_hexdigest(b"".join(ids.tobytes() for ids in given if ids is not None))
    return Selection(splits, names, origins, source_names, list(domains or trained), digest)


def _domain_ids(split: Split) -> np.ndarray:
    return np.zeros(len(split), dtype=np.int64) if split.domains is None else split.domains


def merge_classes(selection: Selection) -> Selection:
    """Give the classes that several sources share by name one id, that of the first source."""
    groups: list[list[str]] = [[] for _ in selection.source_names]
    for name, origin in zip(selection.names, selection.origins, strict=True):
        groups[origin].append(name)
    names, found = match_names(groups)
    for origin, own in enumerate(found if len(found) > 1 else ()):
        others = {label for other in found if other is not own for label in other.values()}
        if others.isdisjoint(own.values()):
            raise ValueError(
                f"In domain_incremental, classes are matched by name, but those of "
                f"{selection.source_names[origin]} ({', '.join(groups[origin][:5])}) are in no "
                "other source. Rename them, or use cross_domain for sources of other classes."
            )
    ids = [found[o][name] for name, o in zip(selection.names, selection.origins, strict=True)]
    splits = {
        part: sorted((c._replace(label=ids[c.label]) for c in classes), key=lambda c: c.label)
        for part, classes in selection.splits.items()
    }
    origins = [selection.origins[ids.index(label)] for label in range(len(names))]
    return replace(selection, splits=splits, names=names, origins=origins)


def draw_class(
    images: ClassImages, name: str, validation: float, shots: int | None, seed: int
) -> tuple[ClassImages, ClassImages]:
    """Draw one class's training and validation images, which are the same in every setting.

    Within a domain a class may be rare, and then gives what it has.
    """
    count = len(images.indices)
    held = max(1, round(validation * count)) if validation else 0
    if images.domain:
        held = min(held, count - 1)
    elif count < held + (shots or 1):
        raise ValueError(
            f"The class {name!r} has {count} training images, too few for "
            f"{shots or 1} to train on and {held} for validation."
        )
    shuffled = np.random.RandomState([seed, images.label]).permutation(images.indices).tolist()
    kept, valid = sorted(shuffled[held:][:shots]), sorted(shuffled[:held])
    return images._replace(indices=kept), images._replace(indices=valid)
