"""What a method on frozen features would predict partway through an experience."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.method import MethodPlugin


class Preview:
    """Replays an experience's features to a copy of the method, a few at a time.

    Such a method learns a whole experience at once. It still does, so that its results stay the
    same to the last bit, and the features are noted as it reads them. A method that reads none
    until its task ends is shown as it was before the experience.

    :param twin: A copy of the method from before the experience.
    """

    storage_kinds = dict.fromkeys(("_twin", "_chunks", "_read"), "bookkeeping")

    def __init__(self, method: "MethodPlugin", twin: "MethodPlugin") -> None:
        self._method, self._twin = method, twin
        self._chunks: list[tuple[Tensor, Tensor]] = []
        self._read = getattr(type(method), "features", None)
        if callable(self._read):
            vars(method)["features"] = self._noted

    def _noted(
        self, strategy: Strategy, dataset: AvalancheDataset | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        self.close()
        for chunk in self._read(self._method, strategy, dataset) if self._read else ():
            self._chunks.append(chunk)
            yield chunk

    def close(self) -> None:
        """Stop noting features."""
        if vars(self._method).get("features") == self._noted:
            del vars(self._method)["features"]

    def model_after(self, strategy: Strategy, rows: Tensor) -> nn.Module:
        """Let the copy learn these samples of the experience, and return its model."""
        twin, size = self._twin, len(strategy.experience.dataset)
        twin.model.prepare = self._method.model.prepare  # which now knows the pixels' range
        if len(self._chunks) > 1:
            features, labels = map(torch.cat, zip(*self._chunks, strict=True))
            self._chunks = [(features, labels)]
        if self._chunks and len(self._chunks[0][1]) == size:
            chunk = tuple(part[rows.to(part.device)] for part in self._chunks[0])
            vars(twin)["features"] = lambda *_: iter([chunk])
            twin.model.eval()
            twin.observe(strategy)
        return twin.model
