"""Batches drawn from an experience and from exemplars as if they were one set."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_realistic.benchmarks.batches import Batches
from avalanche_realistic.ops.devices import to_device
from avalanche_realistic.ops.photos import concatenate

if TYPE_CHECKING:
    from avalanche_realistic.plugins.replay.herding import HerdingPlugin


class MixedLoader:
    """An epoch holds each sample of the dataset, and each chosen exemplar, once.

    Avalanche's ``ReplayPlugin`` fills half of each batch from memory, which is another method.

    :param rows: The exemplars to mix in.
    :ivar new_labels: On the host, those of the dataset's samples, which lead the latest batch.
    """

    gives_class_ids = True

    def __init__(
        self, method: "HerdingPlugin", dataset: AvalancheDataset, rows: Tensor, batch_size: int
    ) -> None:
        self.method, self.dataset, self.rows, self.batch_size = method, dataset, rows, batch_size
        self.new_labels: list[int] = []

    def __len__(self) -> int:
        count = len(self.dataset) + len(self.rows)
        if self.method.task.pieces > 1 and count:  # a short batch in every piece would add steps
            return max(1, round(count / self.batch_size))
        return -(-count // self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        method, size, exemplars = self.method, len(self.dataset), self.method.state.exemplars
        if not len(order := torch.randperm(size + len(self.rows))):
            return
        in_pieces, device = method.task.pieces > 1, exemplars.labels.device
        batches = order.tensor_split(len(self)) if in_pieces else order.split(self.batch_size)
        fresh = [rows[rows < size].tolist() for rows in batches]
        options = {
            "batch_sampler": list(filter(None, fresh)),
            "num_workers": method.training.workers,
        }
        stream = iter(Batches(self.dataset, device, **options))
        for rows, new in zip(batches, fresh, strict=True):
            parts = [method.training.convert(*next(stream)[:2])] if new else []
            self.new_labels = parts[0][1].tolist() if new else []
            if len(new) < len(rows):
                parts.append(exemplars.read(self.rows[rows[rows >= size] - size]))
            images = concatenate([x for x, _ in parts])
            labels = torch.cat([to_device(y, device) for _, y in parts])
            is_scaled = method.model.prepare.scale == 255  # the model expects the stream's range
            yield [images * 255 if is_scaled else images, labels, torch.zeros_like(labels)]
