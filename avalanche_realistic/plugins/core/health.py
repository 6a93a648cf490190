"""Noticing bad pixels, divergence and parameters that never learn, without waiting for a GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import Diverged
from avalanche_realistic.models.pixels import PixelRange, bounds
from avalanche_realistic.models.preprocess import Preprocessor


class PixelWatch:
    """Gathers the range of many batches on their device, to be checked once."""

    def __init__(self) -> None:
        self._bounds: Tensor | None = None
        self._count, self._are_images = 0, True

    def add(self, images: Tensor) -> None:
        """Take a batch, as the benchmark gave it."""
        if images.dtype == torch.uint8:  # their range is certain
            return
        low, high = bounds(images)
        if self._bounds is not None:
            low, high = low.minimum(self._bounds[0]), high.maximum(self._bounds[1])
        self._bounds, self._are_images = torch.stack([low, high]), images.ndim > 2
        self._count += len(images)

    def check(self, prepare: Preprocessor) -> None:
        """Refuse the batches since the last check if they are unlike the first of the training."""
        found, count, self._bounds, self._count = self._bounds, self._count, None, 0
        if found is not None:
            low, high = found.tolist()
            prepare.check(PixelRange(low, high, self._are_images), count)


def first_not_finite(named: Iterable[tuple[str, Tensor]]) -> str | None:
    """Return the name of the first tensor that holds NaN or infinity.

    This waits for the device once.
    """
    floats = [(name, t.detach()) for name, t in named if t.is_floating_point() and t.numel()]
    if not floats:
        return None
    device = floats[0][1].device
    ends = torch.stack([torch.stack(t.aminmax()).isfinite().all().to(device) for _, t in floats])
    return next(
        (name for (name, _), fine in zip(floats, ends.tolist(), strict=True) if not fine), None
    )


def diverged(what: str, task: int, stepped: bool) -> Diverged:
    """Return the error for something that is not finite in the task of that number."""
    cause = (
        "The learning rate is probably too high; a large loss weight can do this too."
        if stepped
        else "The backbone probably has broken weights, or overflows in its number format."
    )
    return Diverged(f"The run diverged in task {task + 1}: {what} became NaN or infinite. {cause}")


class GradientWatch:
    """Finds trainable parameters that get no gradient in a whole task."""

    storage_kinds = {"_waiting": "bookkeeping"}

    def __init__(self) -> None:
        self._waiting: dict[str, nn.Parameter] = {}
        self._stepped = False

    def start(self, named: Iterable[tuple[str, nn.Parameter]]) -> None:
        """Watch these parameters."""
        self._waiting, self._stepped = (
            {n: p for n, p in named if p.requires_grad and p.numel()},
            False,
        )

    def step(self) -> None:
        """Look at the gradients of a step."""
        self._waiting, self._stepped = (
            {n: p for n, p in self._waiting.items() if p.grad is None},
            True,
        )

    def check(self, method: str, present: Iterable[nn.Parameter]) -> None:
        """End the task. A watched parameter that is still ``present`` must have had a gradient."""
        waiting, self._waiting = self._waiting, {}
        held = {id(parameter) for parameter in present if parameter.requires_grad}
        if self._stepped and (names := [n for n, p in waiting.items() if id(p) in held]):
            raise ValueError(
                f"{method} has trainable parameters that got no gradient in a whole task, so they "
                f"never learned: {', '.join(names[:4])}. Use them in the model's pass or in the "
                "loss, or freeze them with requires_grad_(False)."
            )
