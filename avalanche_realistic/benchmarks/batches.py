"""Whole batches of our benchmarks, which reach the device as bytes.

They are the batches that Avalanche's loader gives, without its work for each sample.
"""

import math
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data_loader import (
    MultiDatasetDataLoader,
    SingleDatasetDataLoader,
    TaskBalancedDataLoader,
)
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from avalanche_realistic.benchmarks.scenario import Benchmark, TaskDataset
from avalanche_realistic.benchmarks.task_images import TaskImages
from avalanche_realistic.ops.photos import with_photos

Loader = TypeVar("Loader")
_STOCK = SingleDatasetDataLoader, TaskBalancedDataLoader
_KNOWN = {"shuffle", "drop_last", "num_workers", "pin_memory", "persistent_workers"}
_MOST_WORKERS = 8


class _Bytes(Dataset[list[Tensor]]):
    """Gives pixels, labels and task labels, and then any whole photos."""

    def __init__(self, images: TaskImages, task: int) -> None:
        self.images, self.task, self.has_photos = images, task, images.has_photos

    def __len__(self) -> int:
        return len(self.images)

    def __getitems__(self, rows: list[int]) -> list[Tensor]:
        photos = self.images.photos(rows)
        pixels, labels = self.images.batch(rows, photos)
        batch = [pixels, labels, torch.full_like(labels, self.task)]
        if not self.has_photos:
            return batch
        if get_worker_info():  # one tensor leaves a worker far faster than many
            joined = torch.from_numpy(np.concatenate([photo.ravel() for photo in photos]))
            return [*batch, joined, torch.tensor([photo.shape for photo in photos])]
        return batch + [torch.from_numpy(np.require(photo, requirements="W")) for photo in photos]


class Batches:
    """Images, labels and task labels of any Avalanche dataset. The images are on ``device``.

    :param options: They are passed to the ``DataLoader``.
    """

    def __init__(self, dataset: AvalancheDataset, device: torch.device, **options: Any) -> None:
        images = _untouched_images(dataset)
        self.device, self.as_bytes = device, images is not None
        options.setdefault("pin_memory", device.type == "cuda")
        if images is None:
            self.loader = DataLoader(dataset, collate_fn=dataset.collate_fn, **options)
            return
        if options.get("num_workers") and len(images):
            images.reads.share_memory_()  # so that the workers' reads are counted
        task = dataset.targets_task_labels[0] if len(images) else 0
        self.loader = DataLoader(_Bytes(images, task), collate_fn=list, **options)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for images, *rest in self.loader:
            # Elsewhere than on CUDA, the copy could outlive the batch that it reads from.
            images = images.to(self.device, non_blocking=self.device.type == "cuda")
            if self.as_bytes:
                images = images.to(torch.get_default_dtype()).div_(255)
                rest, photos = rest[:2], rest[2:]
                if photos and self.loader.num_workers:
                    shapes = photos[1].tolist()
                    parts = photos[0].split(list(map(math.prod, shapes)))
                    photos = list(map(Tensor.view, parts, shapes))
                images = with_photos(images, photos) if photos else images
            yield [images, *rest]


def _untouched_images(dataset: object) -> TaskImages | None:
    return dataset.images if isinstance(dataset, TaskDataset) else None


def loader_workers(benchmark: Benchmark, device: torch.device) -> int:
    """Choose how many processes load images, so that an accelerator does not wait for them.

    Images that lie ready in memory need none, and on a CPU the model has better use for the cores.
    Otherwise it is up to 8, leaving one core for training. Where processes are not forked, as on
    macOS, each would take seconds to start for every epoch, so there are none.
    """
    is_ready = all(task.is_ready for tasks in benchmark.task_images.values() for task in tasks)
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if device.type == "cpu" or is_ready or method != "fork":
        return 0
    cores = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun sets that
    return max(0, min(_MOST_WORKERS, cores - 1))


def faster_loader(
    stock: Loader, dataset: AvalancheDataset, device: torch.device, mixed: bool = False
) -> Loader | Batches:
    """Return a stand-in for the loader that Avalanche made, where one is sure to agree with it.

    :param mixed: Mix the classes, in the same order every time. A task is stored class by class.
    """
    if not _untouched_images(dataset) or not isinstance(stock, _STOCK) or type(stock) not in _STOCK:
        return stock
    options, size = dict(stock.loader_kwargs), stock.batch_sizes[0]
    if options.pop("collate_fn") is not dataset.collate_fn or not options.keys() <= _KNOWN:
        return stock
    if mixed:
        options |= {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
    return Batches(dataset, device, batch_size=size, **options)


def unsplit(loader: Loader) -> Loader | MultiDatasetDataLoader:
    """Return the loader with whole batches, where Avalanche would divide them among processes."""
    if not isinstance(loader, MultiDatasetDataLoader) or not loader.distributed_sampling:
        return loader
    return MultiDatasetDataLoader(
        loader.datasets,
        loader.batch_sizes,
        termination_dataset=loader.termination_dataset,
        oversample_small_datasets=loader.oversample_small_datasets,
        distributed_sampling=False,
        **loader.loader_kwargs,
    )
