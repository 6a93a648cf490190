"""The images of one task, as a torch dataset."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from xxhash import xxh3_128

from avalanche_realistic.benchmarks.pixels import Size, centre, covering_size
from avalanche_realistic.benchmarks.selection import Sample

_LEAST_PHOTO_SIDE = 128  # from here up, cropping each photo as bytes is the faster way


class TaskImages(Dataset[tuple[Tensor, int]]):
    """One task's samples, as float images of three channels in [0, 1].

    :param permutation: A shuffle of the pixels' places, which is applied to every image.
    :ivar reads: How often each sample has been read.
    """

    def __init__(
        self, samples: Sequence[Sample], size: Size, permutation: np.ndarray | None = None
    ) -> None:
        self.samples, self.size, self.permutation = samples, size, permutation
        self.targets = [sample.label for sample in samples]
        self.reads = torch.zeros(len(self.targets), dtype=torch.int32)

    def __len__(self) -> int:
        return len(self.targets)

    def photos(self, rows: Sequence[int]) -> list[np.ndarray]:
        """Read these samples whole, each scaled to cover the task's size, and count the reads."""
        np.add.at(self.reads.numpy(), list(rows), 1)
        return [self.samples[row].images.photo(self.samples[row].row, self.size) for row in rows]

    def batch(
        self, rows: Sequence[int], photos: Sequence[np.ndarray] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return these samples' images as uint8, and their labels.

        :param photos: The result of :meth:`photos`, if the caller has read it already.
        """
        images = np.empty((len(rows), 3, *self.size), dtype=np.uint8)
        for image, photo in zip(images, photos or self.photos(rows), strict=True):
            pixels = centre(photo, self.size)
            if self.permutation is not None:
                pixels = pixels.reshape(len(pixels), -1)[:, self.permutation].reshape(pixels.shape)
            image[:] = pixels
        labels = np.array([self.targets[row] for row in rows], dtype=np.int64)
        return torch.from_numpy(images), torch.from_numpy(labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = self.targets[index]
        return self.batch([index])[0][0] / 255, label

    @cached_property
    def has_photos(self) -> bool:
        """Whether augmentation should crop from :meth:`photos`, rather than from the batch."""
        if self.permutation is not None or min(self.size) >= _LEAST_PHOTO_SIDE:
            return self.permutation is None
        sizes = {sample.images.shape(sample.row)[:2] for sample in self.samples}
        return any(covering_size(own, self.size) != self.size for own in sizes)

    @property
    def is_ready(self) -> bool:
        """Whether the images lie in memory at the task's size, so that reading costs little."""
        return all(images.is_ready(self.size) for images in {s.images for s in self.samples})

    def digest(self) -> bytes:
        """Hash the labels and the images, without counting a read."""
        digest = xxh3_128(repr((self.size, self.targets)).encode())
        for sample in self.samples:
            digest.update(sample.images.content(sample.row))
        return digest.digest()

    def stored_bytes(self, index: int) -> int:
        """Return the size of a sample as uint8 pixels, if a buffer were to keep it."""
        height, width, channels = self.samples[index].images.shape(self.samples[index].row)
        return min(height * width, self.size[0] * self.size[1]) * channels
