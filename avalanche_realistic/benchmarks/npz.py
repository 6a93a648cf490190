"""Sources saved as NumPy ``.npz`` archives."""

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.benchmarks.names import readable_names
from avalanche_realistic.benchmarks.source import Source, Split
from avalanche_realistic.benchmarks.splitting import SplitRule, refuse_overlap

_REQUIRED = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path, rule: SplitRule) -> Source:
    """Read ``x_train``, ``y_train`` and, if there, ``x_test``, ``y_test`` and ``class_names``."""
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            found = list(archive)
            arrays = {key: archive[key] for key in (*_REQUIRED, "class_names") if key in found}
    except (ValueError, BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(
            f"Cannot read {path} as an .npz archive of plain arrays: {error}. "
            "Save numbers and strings with numpy.savez; object arrays are never unpickled."
        ) from error
    is_split = set(found) - {"class_names"} != set(_REQUIRED[:2])
    if is_split and (missing := [key for key in _REQUIRED if key not in arrays]):
        raise ValueError(f"{path} lacks the arrays {missing}. It holds {found}.")

    train, pixels = _labels(arrays, "train", path), _pixels(arrays, "train", path)
    if is_split:
        test, test_pixels = _labels(arrays, "test", path), _pixels(arrays, "test", path)
    else:
        contents = (image.tobytes() for image in pixels)
        held = rule.test_images(list(map(str, train)), [None] * len(train), contents)
        train, test, pixels, test_pixels = train[~held], train[held], pixels[~held], pixels[held]
    if "class_names" in arrays:
        names = [n.decode() if isinstance(n, bytes) else n for n in arrays["class_names"].ravel()]
    else:
        values = np.union1d(train, test)
        names, train, test = list(values), values.searchsorted(train), values.searchsorted(test)
    splits = Split(ArrayImages(pixels), train), Split(ArrayImages(test_pixels), test)
    source = Source(path.stem, *splits, readable_names(path.stem, names))
    if is_split and not rule.allow_duplicates:
        refuse_overlap(source)
    return source


def _labels(arrays: dict[str, np.ndarray], part: str, path: Path) -> np.ndarray:
    labels, count = arrays[f"y_{part}"], arrays[f"x_{part}"].shape[:1]
    if labels.shape not in (count, (*count, 1)) or not labels.size:
        raise ValueError(
            f"{path}: y_{part} needs one label for each image, but has the shape {labels.shape} "
            f"where x_{part} has {arrays[f'x_{part}'].shape}."
        )
    if labels.dtype.kind not in "iuf" or (labels % 1 != 0).any():
        raise ValueError(f"{path}: y_{part} must hold whole numbers; put text in class_names.")
    return labels.ravel().astype(np.int64)


def _pixels(arrays: dict[str, np.ndarray], part: str, path: Path) -> np.ndarray:
    pixels = arrays[f"x_{part}"]
    if pixels.dtype != np.uint8:
        raise ValueError(
            f"{path}: x_{part} is {pixels.dtype}, whose range is ambiguous. "
            "Save the pixels as uint8, from 0 to 255."
        )
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3) and pixels.shape[1] in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim != 3 and (pixels.ndim != 4 or pixels.shape[3] not in (1, 3)):
        raise ValueError(
            f"{path}: x_{part} has the shape {pixels.shape}. Use N x height x width, "
            "with or without an axis of 1 or 3 channels."
        )
    return pixels
