"""Tasks as an Avalanche scenario."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Self

from avalanche.benchmarks.scenarios.deprecated.classification_scenario import (
    ClassificationScenario,
)
from avalanche.benchmarks.utils import DataAttribute, TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from xxhash import xxh3_128

from avalanche_realistic.benchmarks.selection import Sample, Selection, samples_of
from avalanche_realistic.benchmarks.task_images import TaskImages


class TaskDataset(TaskAwareSupervisedClassificationDataset):
    """The dataset of one experience.

    :ivar images: Its samples. Any change, such as a transform or a subset, unsets this.
    """

    images: TaskImages | None = None

    def _shallow_clone_dataset(self) -> Self:
        clone = super()._shallow_clone_dataset()
        clone.images = None
        return clone

    def with_transforms(self, group_name: str) -> Self:
        """Switch between Avalanche's groups of transforms, such as ``train`` and ``eval``."""
        clone = super().with_transforms(group_name)
        clone.images = self.images  # an unchanged dataset has no transform in any group
        return clone


class Benchmark(ClassificationScenario):
    """The Avalanche scenario that :func:`make_benchmark` returns.

    It has a ``train_stream``, a ``test_stream`` and, if there are validation images, a
    ``valid_stream``. Class ids do not depend on the seed: the first source's classes come first,
    then the second's, and so on. Where one test set serves all tasks, ``test_stream`` has the
    length 1.

    :ivar task_classes: The ids of the classes that have training images in each task.
    :ivar class_names: A distinct, readable name for each class id.
    :ivar class_sources: The name of each class id's source, or of the first that has the class.
    :ivar task_aware: Whether a method may know the task of a test image.
    :ivar has_boundaries: Whether tasks mean anything to a method. In a blurry stream they do not.
    :ivar class_groups: On a long-tailed stream, the ids of the ``head``, ``middle`` and ``tail``
        classes. Otherwise ``None``.
    :ivar task_domains: On a domain-incremental stream, each task's domain. Otherwise ``None``.
    :ivar image_size: The height and width of every image.
    """

    def __init__(
        self,
        streams: dict[str, list[TaskImages]],
        class_names: list[str],
        class_sources: list[str],
        *,
        content: Selection,
        task_aware: bool = False,
        has_boundaries: bool = True,
        class_groups: dict[str, list[int]] | None = None,
        task_domains: list[str] | None = None,
    ) -> None:
        self.task_images, self._content = streams, content
        self._classes = {
            name: [list(dict.fromkeys(task.targets)) for task in tasks]
            for name, tasks in streams.items()
        }
        self.task_classes = self._classes["train"]
        self.class_names, self.class_sources = class_names, class_sources
        self.task_aware, self.has_boundaries = task_aware, has_boundaries
        self.class_groups, self.task_domains = class_groups, task_domains
        self.image_size = streams["train"][0].size
        # Upstream strategies read these four from nc_benchmark's scenarios.
        self.classes_order = self.classes_order_original_ids = _union(self.task_classes)
        self.n_classes = len(class_names)
        self.n_classes_per_exp = [len(classes) for classes in self.task_classes]
        definitions = {}
        for name, tasks in streams.items():
            labels = [task if task_aware else 0 for task in range(len(tasks))]
            definitions[name] = list(map(_with_attributes, tasks, labels)), labels
        super().__init__(stream_definitions=definitions)

    def get_classes_timeline(
        self, current_experience: int, stream: str = "train"
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Return the current, previous, seen and future classes, without a scan of every label."""
        tasks, now = self._classes[stream], current_experience
        before, after = _union(tasks[:now]), _union(tasks[now + 1 :])
        return list(tasks[now]), before, _union([before, tasks[now]]), after

    def digest(self) -> str:
        """Hash the samples and names, to tell whether two benchmarks are the same.

        Validation images that came with the data are left to :attr:`content_digest`.
        """
        drawn = [] if self._content.splits["valid"] else self.task_images.get("valid", [])
        tasks = [*self.task_images["train"], *self.task_images["test"], *drawn]
        hashes = b"".join(task.digest() for task in tasks)
        return xxh3_128(hashes + repr(self.class_names).encode()).hexdigest()

    def _chosen(self, split: str) -> list[Sample]:
        return sorted(samples_of(self._content.splits[split]), key=lambda s: (s.label, s.row))

    @cached_property
    def data_digest(self) -> str:
        """A hash of the test images that is the same for every seed and setting."""
        return TaskImages(self._chosen("test"), (0, 0)).digest().hex()

    @cached_property
    def content_digest(self) -> str:
        """A hash of all images with their labels, splits and domains, and of the class names.

        It is taken before any random draw, so it is the same for every seed and setting.
        """
        splits = (TaskImages(self._chosen(part), (0, 0)).digest() for part in ("train", "valid"))
        described = self.data_digest, self._content.names, self._content.domain_digest
        return xxh3_128(b"".join(splits) + repr(described).encode()).hexdigest()

    @property
    def train_passes(self) -> int:
        """The most times that any training image has been read so far."""
        return max(int(task.reads.max()) for task in self.task_images["train"])


def _union(tasks: Sequence[Sequence[int]]) -> list[int]:
    return list(dict.fromkeys(chain(*tasks)))


def _with_attributes(images: TaskImages, task: int) -> TaskDataset:
    dataset = TaskDataset(
        [images],
        data_attributes=[
            DataAttribute(images.targets, "targets"),
            DataAttribute(
                ConstantSequence(task, len(images)), "targets_task_labels", use_in_getitem=True
            ),
        ],
    )
    dataset.images = images
    return dataset
