"""Stored images: the one buffer behind every method that keeps any."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from avalanche_realistic.ops.devices import indices
from avalanche_realistic.state.declarations import Stateful


class Exemplars(Stateful):
    """Images and their labels. Raw images take one byte for each value.

    Prepared ones, whose range is unknown, are kept as they came.

    :ivar offered: How many samples :meth:`offer` has chosen from.
    """

    images: Tensor
    labels: Tensor
    offered: int
    raw: bool

    def __init__(self) -> None:
        super().__init__()
        self.declare(
            "image",
            images=torch.zeros(0, dtype=torch.uint8),
            labels=torch.zeros(0, dtype=torch.int32),
        )
        self.declare("bookkeeping", offered=0, raw=True)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return those rows' images, in the range in which they were added, and their labels."""
        rows = rows if isinstance(rows, slice) else indices(rows, self.labels)
        images = self.images[rows]
        as_bytes = self.raw and images.dtype == torch.uint8
        return images / 255 if as_bytes else images, self.labels[rows].long()

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return up to ``count`` samples, uniformly and without replacement."""
        return self.read(torch.randperm(len(self))[:count])

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Return all samples, in the order in which they are stored."""
        return (self.read(slice(start, start + size)) for start in range(0, len(self), size))

    def trim(self, per_class: int) -> None:
        """Keep the first so many of each class."""
        ordered, order = self.labels.cpu().sort(stable=True)
        places = torch.arange(len(self)) - torch.searchsorted(ordered, ordered)
        self.keep(order[places < per_class])

    def merge(self, images: Tensor, labels: Tensor, raw: bool | None, visits: Counter[int]) -> None:
        """Append a task's samples, so that :meth:`trim` keeps equally many from every task.

        :param visits: For each class, the number of earlier tasks that its stored samples are from.
        """
        stored = len(self)
        self.add(images, labels, raw)
        taken: Counter[tuple[int, bool]] = Counter()
        turns = []
        for row, label in enumerate(self.labels.tolist()):
            taken[label, row < stored] += 1
            tasks = max(visits[label], 1) if row < stored else 1
            turns.append((label, (taken[label, row < stored] - 0.5) / tasks))
        self.keep(torch.tensor(sorted(range(len(self)), key=turns.__getitem__), dtype=torch.long))

    def keep(self, rows: Tensor) -> None:
        """Keep only those rows, in that order."""
        self.images, self.labels = self.images[rows], self.labels[rows]

    def clear(self) -> None:
        """Drop every sample."""
        self.keep(torch.arange(0))
        self.offered = 0

    def add(self, images: Tensor, labels: Tensor, raw: bool | None) -> None:
        """Append samples. ``raw`` says whether the images lie in [0, 1]."""
        images, self.raw = _stored(images, raw), bool(raw)
        self.images = torch.cat([self.images, images]) if len(self) else images.clone()
        self.labels = torch.cat([self.labels, labels.int()])

    def offer(
        self, images: Tensor, labels: Tensor, raw: bool | None, capacity: int
    ) -> dict[int, int]:
        """Reservoir sampling (Vitter, 1985): all samples offered so far are equally likely held.

        Returns the slots that were written, each with the row of the batch that it now holds.
        """
        room = min(max(capacity - len(self), 0), len(labels))
        added = {len(self) + row: row for row in range(room)}
        if room:
            self.add(images[:room], labels[:room], raw)
        counts = self.offered + torch.arange(room, len(labels)) + 1
        slots = (torch.rand(len(counts), dtype=torch.float64) * counts).long().tolist()
        # A later sample of the batch displaces an earlier one in the same slot.
        chosen = {slot: room + i for i, slot in enumerate(slots) if slot < capacity}
        if chosen:
            places, rows = indices([list(chosen), list(chosen.values())], labels)
            self.images[places] = _stored(images[rows], raw)
            self.labels[places] = labels[rows].int()
        self.offered += len(labels)
        return added | chosen


def _stored(images: Tensor, raw: bool | None) -> Tensor:
    if raw and images.is_floating_point():
        return (images.detach() * 255).round().clamp(0, 255).to(torch.uint8)
    return images.detach()
