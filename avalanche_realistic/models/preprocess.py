"""From a benchmark's batch to a backbone's input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.models.input_spec import InputSpec
from avalanche_realistic.ops import images as ops
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.state.declarations import Stateful

Preprocess = Literal["auto", "raw", "prepared"] | Callable[[Tensor], Tensor]
Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Transforms:
    """How raw images are resized, augmented and normalised.

    :param interpolation: For test images.
    :param crop: Test images are resized to ``size / crop``, then centre-cropped.
    :param scale: The range of area of a random resized crop in training, or ``None``.
    :param crop_interpolation: For that random crop.
    :param pad: Shift training images by up to so many pixels, filling with black.
    :param flip: Mirror half of the training images.
    :param mean: For each channel. By default the backbone's; see ``docs/methods.md``.
    :param std: For each channel, as ``mean``.
    """

    interpolation: Interpolation = "bicubic"
    crop: float = 1.0
    scale: tuple[float, float] | None = None
    crop_interpolation: Interpolation = "bilinear"
    pad: int = 0
    flip: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for mode in (self.interpolation, self.crop_interpolation):
            require_one_of("interpolation", mode, ("bilinear", "bicubic"))
        require_at_least(0, pad=self.pad)
        low, high = self.scale or (1, 1)
        if not (0 < self.crop <= 1 and 0 < low <= high <= 1):
            raise ValueError(f"crop and scale are shares above 0 and up to 1, but got {self}.")

    def for_testing(self) -> "Transforms":
        """These transforms without their augmentation."""
        return Transforms(self.interpolation, self.crop, mean=self.mean, std=self.std)


class Preprocessor(Stateful):
    """Resizes images and, if they are raw, normalises and (in training mode) augments them.

    Whether images are raw is decided once, by :meth:`observe`.
    """

    raw: bool | None

    def __init__(self, spec: InputSpec, transforms: Transforms, preprocess: Preprocess) -> None:
        super().__init__()
        self.spec, self.transforms = spec, transforms
        self.custom = preprocess if callable(preprocess) else None
        self.note(raw=None if preprocess == "auto" else preprocess == "raw")

    def observe(self, images: Tensor) -> None:
        """Take values within [0, 1] for raw, and anything else for the user's own preparation."""
        if self.raw is None:
            self.raw = bool(_look_raw(images).all())

    @property
    def augments(self) -> bool:
        """Whether a call would now draw random views."""
        t = self.transforms
        return self.training and self.raw is not False and bool(t.scale or t.pad or t.flip)

    def forward(self, images: Tensor) -> Tensor:
        return self.standard(self.own(images), augment=self.training)

    def own(self, images: Tensor) -> Tensor:
        """Apply the user's function, if there is one."""
        return self.custom(images) if self.custom else images

    def standard(self, images: Tensor, augment: bool) -> Tensor:
        """Apply everything but the user's function."""
        if self.raw is None:  # nothing has been learned yet, so each image speaks for itself
            raw = _look_raw(images).view(-1, *[1] * (images.ndim - 1))
            return self._convert(images, True, augment).where(raw, self._convert(images, False))
        return self._convert(images, self.raw, augment)

    def _convert(self, images: Tensor, raw: bool, augment: bool = False) -> Tensor:
        if images.dtype == torch.uint8:
            images = images / 255
        if images.ndim != 4:
            return images
        if images.shape[1] == 1 and self.spec.channels:
            images = images.expand(-1, self.spec.channels, -1, -1)
        elif images.shape[1] == 3 and self.spec.channels == 1:
            images = images.mean(1, keepdim=True)
        t, own_size = self.transforms, (images.shape[2], images.shape[3])
        size = self.spec.size or own_size
        if not raw:
            return ops.resize(images, size, t.interpolation)
        if augment and t.flip:
            images = ops.random_flip(images)
        if augment and t.pad:
            images = ops.random_shift(images, t.pad)
        if augment and t.scale:
            boxes = ops.draw_boxes(len(images), own_size, t.scale, images.device)
            images = ops.resized_crops(images, boxes, size, t.crop_interpolation)
        else:
            images = ops.resize(images, size, t.interpolation, t.crop)
        images = images.clamp(0, 1)  # bicubic overshoots
        if mean := t.mean or self.spec.mean:
            images = images - constant(mean, images)[:, None, None]
        if std := t.std or self.spec.std:
            images = images / constant(std, images)[:, None, None]
        return images


def _look_raw(images: Tensor) -> Tensor:
    # The slack admits the rounding of a resize; normalised images lie far outside it.
    inside = (images >= -1e-4) & (images <= 1 + 1e-4) if images.is_floating_point() else images >= 0
    return inside.flatten(1).all(1)
