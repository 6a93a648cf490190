"""Resizing and augmentation of whole batches on their device, drawn for each image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]


def resize(images: Tensor, size: Size, mode: str, crop: float = 1.0) -> Tensor:
    """Scale to cover ``size / crop``, keeping the aspect ratio, and keep the central ``size``."""
    if torch.compiler.is_exporting():
        return _resize_any_size(images, size, mode, crop)
    height, width = images.shape[-2:]
    zoom = max(int(size[0] / crop) / height, int(size[1] / crop) / width)
    scaled = int(height * zoom + 1e-6), int(width * zoom + 1e-6)
    if scaled != (height, width):
        images = F.interpolate(images, scaled, mode=mode, antialias=True)
    top, left = round((scaled[0] - size[0]) / 2), round((scaled[1] - size[1]) / 2)
    return images[..., top : top + size[0], left : left + size[1]]


def _sides(images: Tensor) -> Tensor:
    """The height and width as a tensor, which an exported program computes for each input."""
    return torch.stack([torch.ones(side).sum() for side in images.shape[-2:]]).double()


def _window(images: Tensor, size: Size, mode: str, steps: Tensor, offsets: Tensor) -> Tensor:
    """Resample as two matrix products, which every runtime computes alike.

    :param steps: For each axis, how many old pixels make a new one.
    :param offsets: For each axis, how many new pixels are left out before the window.
    """
    matrices = []
    for axis in (0, 1):
        centres = (torch.arange(size[axis])[:, None] + 0.5 + offsets[axis]) * steps[axis]
        distances = (torch.arange(images.shape[axis - 2]) + 0.5 - centres).abs()
        weights = _filter(distances.to(images.dtype) / steps[axis].float().clamp(min=1), mode)
        matrices.append(weights / weights.sum(1, keepdim=True))
    return matrices[0] @ images @ matrices[1].T


def _resize_any_size(images: Tensor, size: Size, mode: str, crop: float) -> Tensor:
    """:func:`resize` without a branch on the images' size, for exported programs."""
    sides = _sides(images)
    zoom = (sides.new_tensor([int(side / crop) for side in size]) / sides).max()
    scaled = (sides * zoom + 1e-6).floor()
    offsets = ((scaled - sides.new_tensor(size)) / 2).float().round().double()
    return _window(images, size, mode, sides / scaled, offsets)


def cover(images: Tensor, size: Size) -> Tensor:
    """Scale photos to cover ``size`` and keep their centre, as a benchmark does with files."""
    sides = _sides(images)
    zoom = (sides.new_tensor(size) / sides).max()
    offsets = (sides * zoom - sides.new_tensor(size)) / 2
    return _window(images, size, "bicubic", (1 / zoom).expand(2), offsets).clamp(0, 1)


def draw_boxes(
    count: int, size: Size | Tensor, scale: tuple[float, float], device: torch.device
) -> Tensor:
    """Draw rows of (top, left, height, width) as torchvision's RandomResizedCrop does.

    :param size: The height and width of all images, or a row of the two for each image.
    """
    if isinstance(size, Tensor):
        height, width = size.float().unbind(1)
    else:
        height, width = (torch.full((count,), float(side), device=device) for side in size)
    area = torch.empty(count, 10, device=device).uniform_(*scale) * height[:, None] * width[:, None]
    ratio = torch.empty_like(area).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    heights, widths = (area / ratio).sqrt().round(), (area * ratio).sqrt().round()
    fits = (heights >= 1) & (heights <= height[:, None])
    fits &= (widths >= 1) & (widths <= width[:, None])
    first, any_fits = fits.byte().argmax(1, keepdim=True), fits.any(1)
    h = heights.gather(1, first)[:, 0].where(any_fits, height.minimum((width * 4 / 3).round()))
    w = widths.gather(1, first)[:, 0].where(any_fits, width.minimum((height * 4 / 3).round()))
    where = torch.rand(2, count, device=device).where(any_fits, 0.5)
    top, left = (where[0] * (height - h + 1)).floor(), (where[1] * (width - w + 1)).floor()
    return torch.stack([top, left, h, w], dim=1)


def _filter(d: Tensor, mode: str) -> Tensor:
    """Pillow's weight of a pixel at the distance ``d``."""
    if mode == "bilinear":
        return (1 - d).clamp(min=0)
    tail = (((d - 5) * d + 8) * d - 4) * -0.5 * (d < 2)
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, tail)


def _resampling(start: Tensor, length: Tensor, old: int, new: int, mode: str) -> Tensor:
    """For each image, the new x old matrix that resizes one axis of its box as Pillow does."""
    start, length = start[:, None, None], length[:, None, None]
    pixels = torch.arange(old, device=start.device) + 0.5
    centres = start + (torch.arange(new, device=start.device)[:, None] + 0.5) * length / new
    d = (pixels - centres).abs() / (length / new).clamp(min=1)
    weights = _filter(d, mode) * ((pixels > start) & (pixels < start + length))
    return weights / weights.sum(2, keepdim=True)


def resized_crops(images: Tensor, boxes: Tensor, size: Size, mode: str) -> Tensor:
    """Cut each image's own box and resize it, as two batched matrix products."""
    top, left, height, width = boxes.to(images.dtype).unbind(1)
    vertical = _resampling(top, height, images.shape[2], size[0], mode)
    horizontal = _resampling(left, width, images.shape[3], size[1], mode)
    return vertical[:, None] @ images @ horizontal[:, None].mT


def choose(chance: float, changed: Tensor, images: Tensor) -> Tensor:
    """Take each image from ``changed`` with the given chance."""
    return changed.where(torch.rand(len(images), 1, 1, 1, device=images.device) < chance, images)


def random_flip(images: Tensor) -> Tensor:
    """Mirror each image from left to right with a chance of one half."""
    return choose(0.5, images.flip(-1), images)


def random_shift(images: Tensor, pad: int) -> Tensor:
    """Pad with zeros, and cut each image's own window of the old size."""
    count, _, height, width = images.shape
    windows = F.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * pad + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]
