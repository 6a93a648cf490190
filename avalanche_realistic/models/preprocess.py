"""From a benchmark's batch to a backbone's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.models.backbones.base import InputSpec
from avalanche_realistic.models.pixels import PixelRange
from avalanche_realistic.ops import images as ops
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.ops.photos import photos_of, random_crops
from avalanche_realistic.state.declarations import Stateful

Preprocess = Literal["auto", "raw", "prepared"] | Callable[[Tensor], Tensor]
Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Transforms:
    """Says how raw images are resized, augmented and normalised.

    :param interpolation: How test images are resized. By default, as the image processor of a
        transformers model does, and for other backbones bicubic.
    :param crop: Test images are resized to ``size / crop``, then centre-cropped. By default, as
        that processor does, and for other backbones 1.
    :param scale: The range of area of a random resized crop in training, or ``None``.
    :param crop_interpolation: How that random crop is resized.
    :param pad: Shift training images by up to so many pixels, filling with black.
    :param flip: Mirror half of the training images.
    :param mean: What is subtracted from each channel. By default, as in the backbone's pretraining.
    :param std: What each channel is then divided by. It has the same default.
    """

    interpolation: Interpolation | None = None
    crop: float | None = None
    scale: tuple[float, float] | None = None
    crop_interpolation: Interpolation = "bilinear"
    pad: int = 0
    flip: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for mode in (self.interpolation or "bicubic", self.crop_interpolation):
            require_one_of("interpolation", mode, ("bilinear", "bicubic"))
        require_at_least(0, pad=self.pad)
        low, high = self.scale or (1, 1)
        if not ((self.crop is None or 0 < self.crop <= 1) and 0 < low <= high <= 1):
            raise ValueError(f"crop and scale are shares above 0 and up to 1, but got {self}.")

    def for_testing(self) -> "Transforms":
        """Return these transforms without their augmentation."""
        return Transforms(self.interpolation, self.crop, mean=self.mean, std=self.std)


class Preprocessor(Stateful):
    """Resizes images and, if they are raw, normalises and (in training mode) augments them.

    :ivar raw: Whether images come as pixels, and not prepared by the user. The first training
        batch decides that, in :meth:`observe`, unless the user has said so.
    :ivar scale: The value of a white pixel in a raw image that is not uint8: 1 or 255.
    :ivar mean: The backbone's, as is ``std``. Saved models keep those that they learned with.
    """

    raw: bool | None
    scale: int | None
    checks_range: bool
    mean: Sequence[float] | None
    std: Sequence[float] | None

    def __init__(self, spec: InputSpec, transforms: Transforms, preprocess: Preprocess) -> None:
        super().__init__()
        self.spec = spec
        self.interpolation = transforms.interpolation or spec.interpolation
        self.crop = transforms.crop or spec.crop
        self.transforms = replace(transforms, interpolation=self.interpolation, crop=self.crop)
        self.custom = preprocess if callable(preprocess) else None
        self.is_users = preprocess not in ("auto", "raw")
        raw = None if preprocess == "auto" else preprocess == "raw"
        self.declare("bookkeeping", raw=raw, scale=None, mean=spec.mean, std=spec.std)
        self.declare("bookkeeping", checks_range=not self.is_users)

    def observe(self, images: Tensor) -> None:
        """Decide from the first training batch what range the images come in."""
        if self.scale is not None:
            return
        (found := PixelRange.of(images)).require_finite()
        if found.kind == "deep" and self.checks_range:
            raise ValueError(
                f"The images have values {found}, so white is neither 1 nor 255. Divide them by "
                "their largest possible value, or pass preprocess='prepared'."
            )
        self.raw = found.kind in ("unit", "bytes") if self.raw is None else self.raw
        self.scale = 255 if self.raw and found.kind == "bytes" else 1

    def check(self, found: PixelRange, count: int) -> None:
        """Refuse so many images if their range shows that they would give wrong results."""
        found.require_finite()
        if self.scale is not None and self.checks_range:
            found.require_like(bool(self.raw), self.scale, count)

    def as_floats(self, images: Tensor) -> Tensor:
        """Return a benchmark's images as floats, which lie in [0, 1] if they are raw."""
        if self.custom or (self.is_users and images.dtype != torch.uint8):
            return images
        if images.dtype == torch.uint8 or self.scale == 255:
            return images / 255
        return images if images.is_floating_point() else images.float()

    @property
    def augments(self) -> bool:
        """Whether a call would now draw random views."""
        t = self.transforms
        return self.training and self.raw is not False and bool(t.scale or t.pad or t.flip)

    def forward(self, images: Tensor) -> Tensor:
        return self.standard(self.apply_custom(images), augment=self.training)

    def apply_custom(self, images: Tensor) -> Tensor:
        """Apply the user's function, if there is one."""
        return self.custom(images) if self.custom else images

    def standard(self, images: Tensor, augment: bool) -> Tensor:
        """Apply everything but the user's function."""
        if self.raw is None:  # nothing has been learned yet, so each image speaks for itself
            is_raw = [PixelRange.of(image[None]).kind == "unit" for image in images]
            raw = constant(is_raw, images).bool().view(-1, *[1] * (images.ndim - 1))
            return self._convert(images, True, augment).where(raw, self._convert(images, False))
        return self._convert(images, self.raw, augment)

    def _convert(self, images: Tensor, raw: bool, augment: bool = False) -> Tensor:
        if images.dtype == torch.uint8:  # as the user's function may return them
            images = images / 255
        if images.ndim != 4:
            return images
        t, own_size = self.transforms, (images.shape[2], images.shape[3])
        size = self.spec.size or own_size
        if raw and augment and t.scale and (photos := photos_of(images)):
            images = random_crops(photos, images, size, t.scale, t.crop_interpolation, t.flip)
            images = ops.random_shift(images, t.pad) if t.pad else images
            return self._normalise(images.mean(1, True) if self.spec.channels == 1 else images)
        if images.shape[1] == 1 and self.spec.channels:
            images = images.expand(-1, self.spec.channels, -1, -1)
        elif images.shape[1] == 3 and self.spec.channels == 1:
            images = images.mean(1, keepdim=True)
        if not raw:
            return ops.resize(images, size, self.interpolation)
        if augment and t.flip:
            images = ops.random_flip(images)
        if augment and t.pad:
            images = ops.random_shift(images, t.pad)
        if augment and t.scale:
            boxes = ops.draw_boxes(len(images), own_size, t.scale, images.device)
            images = ops.resized_crops(images, boxes, size, t.crop_interpolation)
        else:
            images = ops.resize(images, size, self.interpolation, self.crop)
        return self._normalise(images.clamp(0, 1))  # bicubic overshoots

    def _normalise(self, images: Tensor) -> Tensor:
        """Subtract the mean and divide by the standard deviation, in place where that is safe."""
        images, t = images.clone() if images.requires_grad else images, self.transforms
        if mean := t.mean or self.mean:
            images -= constant(mean, images)[:, None, None]
        if std := t.std or self.std:
            images /= constant(std, images)[:, None, None]
        return images
