"""The sources that are known by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from torchvision import datasets

from avalanche_realistic.benchmarks import folders
from avalanche_realistic.benchmarks.download import Archive, staging
from avalanche_realistic.benchmarks.images import ArrayImages, check_file
from avalanche_realistic.benchmarks.names import readable_names
from avalanche_realistic.benchmarks.source import Source, Split

ARCHIVES = {
    "notmnist": Archive(
        "http://yaroslavvb.com/upload/notMNIST/notMNIST_small.tar.gz",
        "c9890a473a9769fda4bdf314aaf500dd",
        "notMNIST_small",
    ),
    "tiny_imagenet": Archive(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "tiny-imagenet-200",
    ),
    "imagenet_r": Archive(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "a61312130a589d0ca1a8fca1f2bd3337",
        "imagenet-r",
    ),
    "cub200": Archive(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
    ),
}
_MOST_BROKEN_NOTMNIST_FILES = 5  # the published archive has two


def _absent(name: str, root: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"There is no whole copy of {name} under {root}. Pass download=True (--download on the "
        "command line) to fetch it, or give the folder that holds it as root (--root)."
    )


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise OSError(f"The download of {name} failed, and nothing was kept: {error}") from error


def _open_torchvision(kind: Any, root: Path, download: bool) -> list[Any]:
    if kind is datasets.SVHN:
        return [kind(root, split=part, download=download) for part in ("train", "test")]
    return [kind(root, train=train, download=download) for train in (True, False)]


def _torchvision(kind: Any, name: str, root: Path, download: bool) -> Source:
    try:
        parts = _open_torchvision(kind, root, download=False)
    except RuntimeError as error:
        if not download:
            raise _absent(name, root) from error
        with _downloading(name), staging(root) as scratch:
            parts = _open_torchvision(kind, scratch, download=True)
    if kind is datasets.SVHN:
        train, test = (Split(ArrayImages(p.data.transpose(0, 2, 3, 1)), p.labels) for p in parts)
    else:
        train, test = (Split(ArrayImages(np.asarray(p.data)), np.asarray(p.targets)) for p in parts)
    labels = range(10) if kind in (datasets.SVHN, datasets.MNIST) else parts[0].classes
    return Source(name, train, test, readable_names(name, labels))


def _archived(read: Callable[[str, Path], Source], name: str, root: Path, download: bool) -> Source:
    archive = ARCHIVES[name]
    if not (root / archive.folder).is_dir():
        if not download:
            raise _absent(name, root)
        with _downloading(name):
            archive.fetch(root)
    return read(name, root / archive.folder)


def _notmnist(name: str, folder: Path) -> Source:
    readable: folders.ClassFiles = {}
    broken = []
    for letter, paths in folders.class_files(folder).items():
        readable[letter] = []
        for path in paths:
            try:
                check_file(path)
                readable[letter].append(path)
            except ValueError as error:
                broken.append(error)
    if len(broken) > _MOST_BROKEN_NOTMNIST_FILES:
        raise ValueError(f"{folder} has {len(broken)} broken files, so it is damaged. {broken[0]}")
    return folders.from_files(name, *folders.hold_out(readable, 0.1), skipped=len(broken))


def _imagenet_r(name: str, folder: Path) -> Source:
    if (folder / "train").is_dir():
        raise ValueError(
            f"{folder} has been split already. Give that path as the source to use its split."
        )
    return folders.from_files(name, *folders.hold_out(folders.class_files(folder), 0.2))


def _table(path: Path, separator: str) -> dict[str, str]:
    """The first two columns of a text file."""
    rows = (line.split(separator) for line in path.read_text(encoding="utf-8").splitlines() if line)
    return {row[0]: row[1] for row in rows}


def _tiny_imagenet(name: str, folder: Path) -> Source:
    train = folders.class_files(folder / "train")
    test: folders.ClassFiles = {wnid: [] for wnid in train}
    for file, wnid in _table(folder / "val" / "val_annotations.txt", "\t").items():
        test.setdefault(wnid, []).append(folder / "val" / "images" / file)
    return folders.from_files(name, train, test)


def _cub200(name: str, folder: Path) -> Source:
    in_train = _table(folder / "train_test_split.txt", " ")
    train: folders.ClassFiles = {}
    test: folders.ClassFiles = {}
    for key, file in _table(folder / "images.txt", " ").items():
        species = file.split("/")[0].split(".", 1)[1]  # 001.Black_footed_Albatross/...
        part = train if in_train[key] == "1" else test
        part.setdefault(species, []).append(folder / "images" / file)
    return folders.from_files(name, train, test)


def _digits(name: str, root: Path, download: bool) -> Source:
    """Every fifth image of each class is a test image."""
    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    held = np.zeros(len(pixels), dtype=bool)
    for label in range(10):
        held[np.flatnonzero(digits.target == label)[4::5]] = True
    train, test = (Split(ArrayImages(pixels[rows]), digits.target[rows]) for rows in (~held, held))
    return Source(name, train, test, readable_names(name, range(10)))


CATALOG: dict[str, Callable[[str, Path, bool], Source]] = {
    "cifar10": partial(_torchvision, datasets.CIFAR10),
    "cifar100": partial(_torchvision, datasets.CIFAR100),
    "mnist": partial(_torchvision, datasets.MNIST),
    "fashion_mnist": partial(_torchvision, datasets.FashionMNIST),
    "svhn": partial(_torchvision, datasets.SVHN),
    "notmnist": partial(_archived, _notmnist),
    "tiny_imagenet": partial(_archived, _tiny_imagenet),
    "imagenet_r": partial(_archived, _imagenet_r),
    "cub200": partial(_archived, _cub200),
    "digits": _digits,
}
