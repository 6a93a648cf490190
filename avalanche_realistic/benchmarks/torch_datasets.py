"""Sources given as torch datasets of (image, label) pairs."""

from collections.abc import Iterator, Sized
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision.datasets import ImageFolder

from avalanche_realistic.benchmarks.names import distinct_names
from avalanche_realistic.benchmarks.pixels import Embedded, to_bytes
from avalanche_realistic.benchmarks.records import Record, cell_text, find_columns

_MOST_KEPT_BYTES = 1_000_000_000  # of one split; further images are asked for again when needed
_REREAD = 16  # so many images are read twice; a random flip then hides with a chance of 2⁻¹⁶


def torch_records(dataset: Dataset, split: str) -> tuple[list[Record], list[str] | None]:
    """List a dataset's images. Returns them with its ``classes``, if it has that attribute."""
    classes = _classes(dataset)
    records, kept = [], 0
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    for index, (image, label) in enumerate(_samples(dataset, is_indexed)):
        where = f"sample {index} of the {split} {type(dataset).__name__}"
        if not isinstance(image, Path):
            data = encode(image, where)
            again = partial(_read, dataset, index, where)
            if is_indexed and index < _REREAD and again() != data:
                raise ValueError(
                    f"The {where} changes from one read to the next. Remove the dataset's random "
                    "transforms: each method augments its own training images."
                )
            kept += len(data)
            image = Embedded(
                where, again if is_indexed and kept > _MOST_KEPT_BYTES else partial(bytes, data)
            )
        records.append(Record(image, label_name(label, classes, f"The {where}"), split))
    return records, classes


def label_name(label: object, classes: list[str] | None, where: str, role: str = "label") -> str:
    """Return a label as text. A number stands for its place in ``classes``, if there are any."""
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        label = label.reshape(-1).tolist()
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    text = cell_text(label, role, where)
    if not isinstance(label, int | str) and not text.isdecimal():
        raise ValueError(f"{where} has the {role} {text[:50]}. Use one whole number or one name.")
    if classes is None or isinstance(label, str):
        return text
    if not 0 <= int(text) < len(classes):
        raise ValueError(f"{where} has the {role} {text}, but there are {len(classes)} names.")
    return classes[int(text)]


def encode(image: object, where: str) -> bytes:
    """Save a PIL image, a tensor or an array as an uncompressed image file, in memory."""
    try:
        pixels = to_bytes(image) if isinstance(image, Image.Image) else _array_bytes(image)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"Cannot read the image of the {where}: {error}.") from error
    height, width, channels = pixels.shape
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode() + pixels.tobytes()


def _array_bytes(image: object) -> np.ndarray:
    is_planar = isinstance(image, torch.Tensor) and image.ndim == 3
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    values = np.asarray(image)
    values = values[..., None] if values.ndim == 2 else values
    first, last = (values.ndim == 3 and values.shape[axis] in (1, 3) for axis in (0, 2))
    if not (first or last) or values.dtype.kind not in "iuf":
        raise ValueError(
            f"it holds {values.dtype} in the shape {values.shape}, not 1 or 3 channels"
        )
    if first and (not last or is_planar):
        values = values.transpose(1, 2, 0)
    scaled = np.round(values * 255.0) if values.dtype.kind == "f" else values
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise ValueError(
            f"its values go from {values.min():.3g} to {values.max():.3g}, but must be floats from "
            "0 to 1 or whole numbers from 0 to 255. Remove any normalisation: each backbone gets "
            "its own"
        )
    return scaled.astype(np.uint8)


def _classes(dataset: Dataset) -> list[str] | None:
    if isinstance(dataset, Subset):
        return _classes(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    if not all(isinstance(name, str) for name in names):
        return None
    return distinct_names(names, range(len(names))) if len(set(names)) < len(names) else list(names)


def _samples(dataset: Dataset, is_indexed: bool) -> Iterator[tuple[object, object]]:
    folder = dataset if isinstance(dataset, ImageFolder) else None
    if folder and type(folder) is ImageFolder and not (folder.transform or folder.target_transform):
        return ((Path(path), label) for path, label in folder.samples)
    if is_indexed and isinstance(dataset, Sized):
        return (_pair(dataset[index]) for index in range(len(dataset)))
    return map(_pair, dataset)  # type: ignore[call-overload]


def _pair(sample: object) -> tuple[object, object]:
    if isinstance(sample, dict) and {"image", "label"} <= (at := find_columns(list(sample))).keys():
        values = list(sample.values())
        return values[at["image"]], values[at["label"]]
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        raise ValueError(f"A dataset must give (image, label) pairs, not {type(sample).__name__}.")
    return sample[0], sample[1]


def _read(dataset: Dataset, index: int, where: str) -> bytes:
    return encode(_pair(dataset[index])[0], where)
