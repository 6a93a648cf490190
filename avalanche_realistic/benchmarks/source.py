"""One labelled data set, before it is cut into tasks."""

from dataclasses import dataclass, field

import numpy as np

from avalanche_realistic.benchmarks.images import Images


@dataclass(frozen=True)
class Split:
    """Holds the training, validation or test images of a :class:`Source`, with their labels.

    :param labels: Each image's index into the source's ``class_names``.
    :param domains: Each image's index into the source's ``domain_names``, if it has domains.
    """

    images: Images
    labels: np.ndarray
    domains: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Source:
    """Holds one labelled data set, before it is divided into tasks.

    Its labels count from 0, and are indices into ``class_names``. :func:`load_source` makes one
    from files.

    :param test: The test images. They cover every class or, if the source is only learned from,
        there are none.
    :param skipped: How many known-broken files were left out.
    :param valid: The validation images that came with the data, if any did.
    :param domain_names: The domains, such as photos and sketches, in their usual order.
    """

    name: str
    train: Split
    test: Split
    class_names: list[str]
    skipped: int = 0
    valid: Split | None = None
    domain_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        count = len(self.class_names)
        for part, split in self.splits.items():
            present = set(np.unique(split.labels).tolist())
            if stray := sorted(present - set(range(count))):
                raise ValueError(
                    f"The {part} split of {self.name} has the label {stray[0]}, but its {count} "
                    f"class names cover only 0 to {count - 1}."
                )
            missing = [name for i, name in enumerate(self.class_names) if i not in present]
            if missing and (part == "train" or part == "test" and present):
                raise ValueError(
                    f"The {part} split of {self.name} has no image of the class "
                    f"{', '.join(map(repr, missing[:10]))}. Every class needs both training and "
                    "test images."
                )

    @property
    def splits(self) -> dict[str, Split]:
        """The splits that this source has, as ``train``, ``test`` and maybe ``valid``."""
        return {"train": self.train, "test": self.test} | (
            {"valid": self.valid} if self.valid else {}
        )
