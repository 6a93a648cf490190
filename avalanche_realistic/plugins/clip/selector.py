"""Tells an image's task by which task's autoencoder rebuilds its features best."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.state.declarations import Stateful

_HIDDEN, _STEPS, _BATCH = 100, 300, 64


def autoencoder_bytes(width: int) -> int:
    """Return the size of one task's autoencoder and threshold."""
    return 4 * (2 * width * _HIDDEN + _HIDDEN + width + 1)


def _errors(encoder: Tensor, decoder: Tensor, inputs: Tensor) -> Tensor:
    """Each row's mean squared error. The last column of a matrix is its bias."""
    hidden = F.linear(inputs, encoder[:, :-1], encoder[:, -1]).relu()
    return (F.linear(hidden, decoder[:, :-1], decoder[:, -1]).sigmoid() - inputs).square().mean(1)


class Selector(Stateful):
    """The distribution-discriminative auto-selector (DDAS), deciding for each image alone.

    :param threshold: The largest error of a familiar image. By default each task's own: one and a
        half times the 95th percentile on a fifth of its features, held out.
    """

    encoders: Tensor
    decoders: Tensor
    limits: Tensor

    def __init__(self, threshold: float | None) -> None:
        super().__init__()
        self.threshold = threshold
        empty = torch.zeros(0)
        self.declare("parameter", encoders=empty, decoders=empty.clone(), limits=empty.clone())

    def __len__(self) -> int:
        return len(self.limits)

    @torch.enable_grad()
    def learn(self, features: Tensor) -> None:
        """Train an autoencoder for one more task on its features."""
        inputs = features[torch.randperm(len(features))].sigmoid().to(self.limits)
        held = len(inputs) // 5 if self.threshold is None else 0
        layers = nn.Linear(inputs.shape[1], _HIDDEN), nn.Linear(_HIDDEN, inputs.shape[1])
        encoder, decoder = (
            nn.Parameter(torch.cat([layer.weight, layer.bias[:, None]], 1).detach().to(inputs))
            for layer in layers
        )
        optimizer = torch.optim.Adam([encoder, decoder], 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for rows in torch.randint(held, len(inputs), (_STEPS, _BATCH)):
            optimizer.zero_grad()
            _errors(encoder, decoder, inputs[rows]).mean().backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            limit = 1.5 * _errors(encoder, decoder, inputs[: held or None]).quantile(0.95)
            limit = limit if self.threshold is None else limit.new_tensor(self.threshold)
            self.encoders = torch.cat([self.encoders, encoder[None]])
            self.decoders = torch.cat([self.decoders, decoder[None]])
            self.limits = torch.cat([self.limits, limit[None]])

    def forward(self, features: Tensor) -> Tensor:
        """Return each image's task, or −1 if it is unfamiliar."""
        inputs, pairs = (
            features.sigmoid().to(self.limits),
            zip(self.encoders, self.decoders, strict=True),
        )
        least, tasks = torch.stack([_errors(*pair, inputs) for pair in pairs]).min(0)
        return tasks.where(least <= self.limits[tasks], -1)
