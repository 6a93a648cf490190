"""Keeping training and test images apart."""

import hashlib
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from avalanche_realistic.benchmarks.images import FileImages
from avalanche_realistic.benchmarks.source import Source, Split

_PUBLISHED_OVERLAP = 0.005  # published sets have a few copies, and must stay as they are


@dataclass(frozen=True)
class SplitRule:
    """How a source without test images is split. The fields are :func:`load_source`'s."""

    test_share: float = 0.2
    seed: int = 0
    allow_duplicates: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.test_share < 1:
            raise ValueError(f"test_share is a share from 0 to below 1, not {self.test_share}.")

    def test_images(
        self, classes: Sequence[str], names: Sequence[str | None], contents: Iterable[bytes]
    ) -> np.ndarray:
        """Return a mask of the images that go to the test split.

        Each class gives its share, rounded up or down. A hash of the seed, the class and the
        file's name decides which, so added files displace old ones only to keep that share.
        Images that have an exact copy are the last to be chosen.

        :param names: Each image's file name. Without one, its place in its class stands in.
        """
        held = np.zeros(len(classes), dtype=bool)
        if not self.test_share:
            return held
        hashes = list(map(xxh3_128_digest, contents))
        copies, share = Counter(hashes), Fraction(str(self.test_share))
        rows_of = defaultdict(list)
        for row, label in enumerate(classes):
            rows_of[label].append(row)
        for label, rows in rows_of.items():
            ranks = {}
            for place, row in enumerate(rows):
                name, copy = names[row] or str(place), hashes[row] * (copies[hashes[row]] > 1)
                ranks[row] = copy, not self._is_drawn(label, name, share), self._hash(label, name)
            drawn = sum(not passed for _, passed, _ in ranks.values())
            low, high = math.floor(share * len(rows)), math.ceil(share * len(rows))
            count = min(max(drawn, low, 1), high, len(rows) - 1)
            held[sorted(rows, key=ranks.__getitem__)[:count]] = True
        return held

    def _hash(self, *parts: object) -> int:
        text = "/".join(map(str, (self.seed, *parts))).encode(errors="surrogateescape")
        return int.from_bytes(hashlib.sha256(text).digest()[:8])

    def _is_drawn(self, label: str, name: str, share: Fraction) -> bool:
        """Draw a file by its name alone, with a chance of ``share``.

        Of files that are numbered in a row, one is drawn from each run of ``1 / share`` numbers.
        They have the right share as they are, so none moves when the numbering goes on.
        """
        numbered = re.fullmatch(r"(.*?)(\d{1,18})(\D*)", name)
        if not numbered:
            return self._hash(label, name) < share * 2**64
        number = int(numbered[2])
        run = math.floor(number * share)
        start, stop = math.ceil(run / share), math.ceil((run + 1) / share)
        start += stop - start > 2  # numbering from 0 and from 1 then give the same count
        return number == start + self._hash(label, numbered[1], run) % (stop - start)


def refuse_overlap(source: Source) -> None:
    """Name a training image that is also a test or validation image.

    It is an error, with two exceptions that get a warning: a split with as few copies as published
    data sets have, and one that is wholly a copy, which nobody makes by accident. Images of a
    single colour are equal by chance, and are passed over.
    """
    train = source.train
    known = {xxh3_128_digest(train.images.content(row)): row for row in range(len(train))}
    for part, split in source.splits.items():
        if part == "train":
            continue
        found = (
            (known.get(xxh3_128_digest(split.images.content(i))), i) for i in range(len(split))
        )
        pairs = [(first, second) for first, second in found if first is not None]
        shared = _file_ids(train).keys() & (ids := _file_ids(split)).keys() if pairs else set()
        copies = [pair for pair in pairs if np.ptp(split.images.read(pair[1]), axis=(0, 1)).any()]
        if shared:
            second = min(ids[file] for file in shared)
            what = f"The file {split.images.describe(second)} is in both the train and {part} split"
        elif copies:
            what = (
                f"The {part} image {split.images.describe(copies[0][1])} is a copy of the "
                f"training image {train.images.describe(copies[0][0])}"
            )
        else:
            continue
        message = f"{what}; {source.name} has {len(shared or copies)} such."
        if shared or _PUBLISHED_OVERLAP * len(split) < len(copies) and len(pairs) < len(split):
            raise ValueError(
                f"{message} Scores would be too high. Remove them from one split, or pass "
                "allow_duplicates=True (--benchmark.allow_duplicates true) to keep them."
            )
        warnings.warn(f"{message} They are kept.", stacklevel=2)


def _file_ids(split: Split) -> dict[Path, int]:
    files = split.images.paths if isinstance(split.images, FileImages) else []
    return {file.absolute(): row for row, file in enumerate(files) if isinstance(file, Path)}
