"""Telling what range images come in, and noticing when that changes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

_ROUNDING = 1e-4  # what a resize may add to a pixel in [0, 1]
_OVERSHOOT = 0.3  # what bicubic resizing or mild noise may add; normalised images lie further out
LARGEST_NORMALISED = 20  # no normalisation gives more, so larger values are pixels up to 255
_FEWEST_TO_JUDGE = 8  # fewer images may lie in a narrow range by chance


class PixelRange(NamedTuple):
    """The least and the greatest value of some inputs.

    :ivar are_images: Whether the inputs have a height and a width, unlike rows of features.
    """

    low: float
    high: float
    are_images: bool = True

    @classmethod
    def of(cls, inputs: Tensor) -> "PixelRange":
        """Return the range of a batch, in which uint8 counts as lying in [0, 1]."""
        low, high = bounds(inputs).tolist()
        return cls(low, high, inputs.ndim > 2)

    def __str__(self) -> str:
        return f"from {self.low:.4g} to {self.high:.4g}"

    @property
    def kind(self) -> Literal["unit", "bytes", "deep", "other"]:
        """Pixels in [0, 1], up to 255 or beyond that; or else prepared by the user."""
        if self.low >= -_ROUNDING and self.high <= 1 + _ROUNDING:
            return "unit"
        if self.are_images and self.low >= -255 * _OVERSHOOT and self.high > LARGEST_NORMALISED:
            is_standardised = self.low < -_ROUNDING and not 200 < self.high < 255 * (1 + _OVERSHOOT)
            if not is_standardised:
                return "bytes" if self.high <= 255 * (1 + _OVERSHOOT) else "deep"
        return "other"

    def require_finite(self) -> None:
        """Refuse NaN and infinite pixels."""
        if not abs(self.high - self.low) < torch.inf:
            raise ValueError("Some images hold NaN or infinite pixels. Repair or remove them.")

    def require_like(self, raw: bool, scale: int, count: int) -> None:
        """Refuse ``count`` images that cannot be in the range that training began with.

        :param raw: Whether those were pixels from 0 to ``scale``, and not prepared by the user.
        """
        if raw:
            inside = -_OVERSHOOT * scale <= self.low and self.high <= (1 + _OVERSHOOT) * scale
            narrow = scale > 1 and self.kind == "unit"
        else:
            inside = self.kind not in ("bytes", "deep") or self.high < 200
            narrow = self.are_images and self.kind == "unit"
        if not inside or (narrow and count >= _FEWEST_TO_JUDGE):
            began = f"pixels from 0 to {scale}" if raw else "normalised images"
            raise ValueError(
                f"Training began on {began}, but these images have values {self}. Give all "
                "training and test images the same range: 0 to 1, 0 to 255, or normalised. If you "
                "prepare them yourself, pass preprocess='prepared'."
            )


def bounds(inputs: Tensor) -> Tensor:
    """Return the least and greatest value, on the inputs' device. One NaN makes both NaN."""
    inputs = inputs.detach()
    found = torch.stack(
        (inputs if inputs.is_floating_point() else inputs.float()).aminmax()
    ).float()
    return found / 255 if inputs.dtype == torch.uint8 else found
