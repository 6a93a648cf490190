"""One labelled data set, before it is cut into tasks."""

from dataclasses import dataclass

import numpy as np

from avalanche_realistic.benchmarks.images import ArrayImages, FileImages


@dataclass(frozen=True)
class Split:
    images: ArrayImages | FileImages
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Source:
    """A data set whose labels count from 0 and index ``class_names``.

    :param skipped: How many known-broken files were left out.
    """

    name: str
    train: Split
    test: Split
    class_names: list[str]
    skipped: int = 0

    def __post_init__(self) -> None:
        count = len(self.class_names)
        for part, split in (("train", self.train), ("test", self.test)):
            present = set(np.unique(split.labels).tolist())
            if stray := sorted(present - set(range(count))):
                raise ValueError(
                    f"The {part} split of {self.name} has the label {stray[0]}, but its {count} "
                    f"class names cover only 0 to {count - 1}."
                )
            if missing := [name for i, name in enumerate(self.class_names) if i not in present]:
                raise ValueError(
                    f"The {part} split of {self.name} has no image of the class "
                    f"{', '.join(map(repr, missing))}. Every class needs images in both splits."
                )
