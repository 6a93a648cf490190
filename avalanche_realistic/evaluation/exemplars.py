"""The stored size of the samples that a dataset view points to."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.flat_data import FlatData
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset


def _origin(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that really holds a sample, and the sample's index there."""
    while True:
        if isinstance(dataset, AvalancheDataset):
            dataset = dataset._flat_data
        elif isinstance(dataset, FlatData):
            part, index = dataset._get_idx(index)
            dataset = dataset._datasets[part]
        elif isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif isinstance(dataset, ConcatDataset):
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            return dataset, index


def image_bytes(image: Any) -> int:
    if isinstance(image, Image):
        return image.width * image.height * len(image.getbands())
    return image.nbytes if isinstance(image, Tensor) else np.asarray(image).nbytes


def _stored_bytes(dataset: Any, index: int) -> int:
    if hasattr(dataset, "stored_bytes"):
        return dataset.stored_bytes(index)
    if isinstance(dataset, TensorDataset):
        return image_bytes(dataset.tensors[0][index])
    if isinstance(data := getattr(dataset, "data", None), Tensor | np.ndarray):
        return image_bytes(data[index])  # torchvision's array datasets
    if hasattr(dataset, "samples") and hasattr(dataset, "loader"):
        return image_bytes(dataset.loader(dataset.samples[index][0]))  # torchvision's folders
    return image_bytes(dataset[index][0])


def stored_samples(dataset: Any, counted: set[Any]) -> Iterator[int]:
    """The bytes of each input that is not yet in ``counted``, before any transform."""
    for position in range(len(dataset)):
        origin, index = _origin(dataset, position)
        if (key := (id(origin), index)) not in counted:
            counted.add(key)
            yield _stored_bytes(origin, index)
