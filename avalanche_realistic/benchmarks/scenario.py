"""Tasks as an Avalanche scenario."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks.scenarios.deprecated.classification_scenario import (
    ClassificationScenario,
)
from avalanche.benchmarks.utils import DataAttribute, TaskAwareSupervisedClassificationDataset
from torch import Tensor
from torch.utils.data import Dataset
from xxhash import xxh3_128

from avalanche_realistic.benchmarks.images import ArrayImages, FileImages, fit


class ClassImages(NamedTuple):
    """The chosen images of one class."""

    label: int
    images: ArrayImages | FileImages
    indices: list[int]


class TaskImages(Dataset[tuple[Tensor, int]]):
    """One task's samples, as float images of three channels in [0, 1]. Counts every read."""

    def __init__(
        self,
        classes: Sequence[ClassImages],
        size: tuple[int, int],
        permutation: np.ndarray | None = None,
    ) -> None:
        self.size, self.permutation = size, permutation
        self.targets = [c.label for c in classes for _ in c.indices]
        self._indices = [index for c in classes for index in c.indices]
        self._images = {c.label: c.images for c in classes}
        self.reads = torch.zeros(len(self.targets), dtype=torch.int32)

    def __len__(self) -> int:
        return len(self.targets)

    def batch(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """These samples' images as uint8, and their labels."""
        images = np.empty((len(rows), 3, *self.size), dtype=np.uint8)
        labels, reads = [self.targets[row] for row in rows], self.reads.numpy()
        for image, row, label in zip(images, rows, labels, strict=True):
            reads[row] += 1
            pixels = fit(self._images[label].read(self._indices[row]), self.size)
            if self.permutation is not None:
                pixels = pixels.reshape(-1, pixels.shape[2])[self.permutation].reshape(pixels.shape)
            image[:] = pixels.transpose(2, 0, 1)
        return torch.from_numpy(images), torch.from_numpy(np.array(labels, dtype=np.int64))

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.batch([index])[0][0] / 255, self.targets[index]

    def digest(self) -> bytes:
        """A hash of the labels and the images, made without counting a read."""
        digest = xxh3_128(repr((self.size, self.targets)).encode())
        for label, index in zip(self.targets, self._indices, strict=True):
            digest.update(self._images[label].content(index))
        return digest.digest()

    def stored_bytes(self, index: int) -> int:
        """The size of a sample as uint8 pixels, if a buffer were to keep it."""
        height, width, channels = self._images[self.targets[index]].shape(self._indices[index])
        return min(height * width, self.size[0] * self.size[1]) * channels


class TaskDataset(TaskAwareSupervisedClassificationDataset):
    """:ivar images: Its samples. Any change, such as a transform or a subset, unsets this."""

    images: Any = None

    def _shallow_clone_dataset(self) -> Any:
        clone = super()._shallow_clone_dataset()
        clone.images = None
        return clone

    def with_transforms(self, group_name: str) -> Any:
        clone = super().with_transforms(group_name)
        clone.images = self.images  # an unchanged dataset has no transform in any group
        return clone


class Benchmark(ClassificationScenario):
    """An Avalanche scenario with ``train_stream``, ``test_stream`` and maybe ``valid_stream``.

    Class ids do not depend on the setting or the seed: they count through the sources in turn.

    :ivar task_classes: The class ids of each task.
    :ivar class_names: A distinct, readable name for each class id.
    :ivar class_sources: The name of each class id's source.
    :ivar task_aware: Whether a method may know the task of a test image.
    """

    def __init__(
        self,
        streams: dict[str, list[TaskImages]],
        task_classes: list[list[int]],
        class_names: list[str],
        class_sources: list[str],
        task_aware: bool,
        trained: Sequence[ClassImages],
        tested: Sequence[ClassImages],
    ) -> None:
        self.task_images, self._trained, self._tested = streams, trained, tested
        self.task_classes = task_classes
        self.class_names = class_names
        self.class_sources = class_sources
        self.task_aware = task_aware
        # Upstream strategies read these four from nc_benchmark's scenarios.
        self.classes_order = self.classes_order_original_ids = _union(task_classes)
        self.n_classes = len(class_names)
        self.n_classes_per_exp = [len(classes) for classes in task_classes]
        labels = [task if task_aware else 0 for task in range(len(task_classes))]
        super().__init__(
            stream_definitions={
                name: (list(map(_with_attributes, tasks, labels)), labels)
                for name, tasks in streams.items()
            }
        )

    def get_classes_timeline(
        self, current_experience: int, stream: str = "train"
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Current, previous, seen and future classes, without a scan of every label."""
        tasks, now = self.task_classes, current_experience
        return list(tasks[now]), *map(_union, (tasks[:now], tasks[: now + 1], tasks[now + 1 :]))  # type: ignore[return-value]

    def digest(self) -> str:
        """A hash of the samples and names, to tell whether two benchmarks are the same."""
        tasks = (task.digest() for stream in self.task_images.values() for task in stream)
        return xxh3_128(b"".join(tasks) + repr(self.class_names).encode()).hexdigest()

    @property
    def data_digest(self) -> str:
        """A hash of the test images that is the same for every seed and setting."""
        return TaskImages(self._tested, (0, 0)).digest().hex()

    @cached_property
    def content_digest(self) -> str:
        """A hash of the training and test images, their labels and the class names.

        It is taken before any random draw, so it is the same for every seed and setting.
        """
        splits = (TaskImages(part, (0, 0)).digest() for part in (self._trained, self._tested))
        return xxh3_128(b"".join(splits) + repr(self.class_names).encode()).hexdigest()

    @property
    def train_passes(self) -> int:
        """The most reads of any training sample so far."""
        return max(int(task.reads.max()) for task in self.task_images["train"])


def _union(tasks: Sequence[Sequence[int]]) -> list[int]:
    return list(dict.fromkeys(chain(*tasks)))


def _with_attributes(images: TaskImages, task: int) -> TaskDataset:
    dataset = TaskDataset(
        [images],
        data_attributes=[
            DataAttribute(images.targets, "targets"),
            DataAttribute([task] * len(images), "targets_task_labels", use_in_getitem=True),
        ],
    )
    dataset.images = images
    return dataset
