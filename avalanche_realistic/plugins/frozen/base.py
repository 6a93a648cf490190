"""What the methods on frozen features share: one pass over each experience, and no steps."""

from collections.abc import Iterator
from itertools import islice

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from avalanche_realistic.models.classifier import PassContext
from avalanche_realistic.models.pixels import PixelRange
from avalanche_realistic.plugins.core.health import diverged
from avalanche_realistic.plugins.core.method import MethodPlugin, ModelT
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.strategy import Strategy

_CHUNK = 1024


class FrozenPlugin(MethodPlugin[ModelT]):
    """Gathers statistics of a frozen backbone's features, in :meth:`learn`.

    :cvar caches_training_images: Whether their features go into a cache that is only in memory.
    """

    streams = Streams(no_boundaries=True)
    suits_replay = suits_alignment = False
    several_processes = caches_training_images = True

    def learn(self, features: Tensor, labels: Tensor) -> None:
        """Add a chunk of features, about a thousand at a time, to the statistics."""
        raise NotImplementedError

    def takes_steps(self) -> bool:
        return False

    def observe(self, strategy: Strategy) -> None:
        for features, labels in self.features(strategy, strategy.experience.dataset.eval()):
            self.learn(features, labels)

    def features(
        self, strategy: Strategy, dataset: AvalancheDataset | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Return the frozen features and the labels of :meth:`batches`, in larger chunks."""
        cached = self.caches_training_images or self.cache.path
        context = self.training.context if cached else PassContext(shared=True)

        def encode(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.model.frozen_features(images, context), labels, images.sum()

        rows = (encode(*batch) for batch in self.batches(strategy, dataset))
        while chunk := list(islice(rows, max(1, _CHUNK // strategy.train_mb_size))):
            features, labels, sums = zip(*chunk, strict=True)
            if not (joined := torch.cat(features)).isfinite().all():
                PixelRange.of(torch.stack(sums)).require_finite()
                raise diverged("the features", len(self.stream.tasks.records) - 1, stepped=False)
            yield joined, torch.cat(labels)
