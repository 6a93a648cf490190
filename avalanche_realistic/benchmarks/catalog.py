"""The sources that are known by name: where each is kept, and how it is fetched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from torch.hub import download_url_to_file
from torchvision import datasets

from avalanche_realistic.benchmarks import layouts
from avalanche_realistic.benchmarks.download import Archive, require_sha256, staging
from avalanche_realistic.benchmarks.folders import split_folders
from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.benchmarks.names import readable_names
from avalanche_realistic.benchmarks.source import Source, Split
from avalanche_realistic.benchmarks.splitting import SplitRule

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
    "core50": Archive(
        "http://bias.csr.unibo.it/maltoni/download/core50/core50_128x128.zip",
        "745f3373fed08d69343f1058ee559e13",
        "core50_128x128",
    ),
}
# The 24,000 and 6,000 file names of CODA-Prompt (Smith et al., CVPR 2023), with their SHA-256.
IMAGENET_R_URL = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/"
    "6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits"
)
IMAGENET_R_LISTS = {
    "train": "6bcaa14ca9359915ac3a44c48ae71388146385686eb15da79a37844421a0b845",
    "test": "57275ac242d68983a4f39ccb81ec34f48b1bd920b9cd79e6e8040d7c042db02a",
}
_PILOT = "{} (MD5 {}) by the link in the README of https://github.com/LAMDA-CL/LAMDA-PILOT"
Reader = Callable[[str, Path, SplitRule], Source]


@dataclass(frozen=True)
class Request:
    """What :func:`load_source` was asked for."""

    name: str
    root: Path
    download: bool
    rule: SplitRule

    @property
    def published(self) -> SplitRule:
        """The rule for a published split, which stays as it is even if it repeats an image."""
        return replace(self.rule, allow_duplicates=True)

    def absent(self, remedy: str = "") -> FileNotFoundError:
        """Return the error for a data set that is not under the root."""
        remedy = remedy or "Pass download=True (--download on the command line) to fetch it"
        own = f" For the folder of that name here, write ./{self.name}." * Path(self.name).is_dir()
        return FileNotFoundError(
            f"There is no whole copy of {self.name} under {self.root}. {remedy}, or give the "
            f"folder that holds it as root (--root).{own}"
        )

    @contextmanager
    def downloading(self, remedy: str = "") -> Iterator[None]:
        """Refuse unless a download was asked for, and word the error of one that fails."""
        if not self.download:
            raise self.absent(remedy)
        try:
            yield
        except (RuntimeError, OSError) as error:
            raise OSError(
                f"The download of {self.name} failed, and nothing was kept: {error}"
            ) from error


def _open_torchvision(kind: type, root: Path, download: bool) -> list:
    if kind is datasets.SVHN:
        return [kind(root, split=part, download=download) for part in ("train", "test")]
    return [kind(root, train=train, download=download) for train in (True, False)]


def _torchvision(kind: type, request: Request) -> Source:
    name = request.name
    try:
        parts = _open_torchvision(kind, request.root, download=False)
    except RuntimeError:
        with request.downloading(), staging(request.root) as scratch:
            parts = _open_torchvision(kind, scratch, download=True)
    if kind is datasets.SVHN:
        train, test = (Split(ArrayImages(p.data.transpose(0, 2, 3, 1)), p.labels) for p in parts)
    else:
        train, test = (Split(ArrayImages(np.asarray(p.data)), np.asarray(p.targets)) for p in parts)
    labels = range(10) if kind in (datasets.SVHN, datasets.MNIST) else parts[0].classes
    return Source(name, train, test, readable_names(name, labels))


def _unpacked(request: Request) -> Path:
    archive = ARCHIVES[request.name]
    for folder in (request.root / archive.folder, request.root / request.name / archive.folder):
        if folder.is_dir():
            return folder
    with request.downloading(
        f"Pass download=True (--download on the command line), or unpack {archive.url} so that "
        f"{request.root / archive.folder} exists"
    ):
        archive.fetch(request.root)
    return request.root / archive.folder


def _archived(read: Reader, request: Request) -> Source:
    return read(request.name, _unpacked(request), request.published)


def _imagenet_r(request: Request) -> Source:
    folder = _unpacked(request)
    if split_folders(folder):
        raise ValueError(
            f"{folder} has been split already. Name imagenet_r_pilot to use that split."
        )
    lists = {split: request.root / f"imagenet-r_{split}.yaml" for split in IMAGENET_R_LISTS}
    for split, file in lists.items():
        url = f"{IMAGENET_R_URL}/{file.name}"
        if not file.exists():
            remedy = f"Pass download=True (--download on the command line), or save {url} there"
            with request.downloading(remedy), staging(request.root) as scratch:
                download_url_to_file(url, str(scratch / file.name), IMAGENET_R_LISTS[split])
        require_sha256(file, IMAGENET_R_LISTS[split])
    return layouts.imagenet_r(request.name, folder, lists, request.published)


def _by_hand(read: Reader, folders: tuple[str, ...], origin: str, request: Request) -> Source:
    """Read a data set that has no address to fetch it from, from the first folder that exists."""
    for folder in folders:
        if (request.root / folder).is_dir():
            return read(request.name, request.root / folder, request.published)
    raise request.absent(
        f"It cannot be fetched automatically. Get {origin}, and unpack it so that "
        f"{request.root / folders[0]} exists"
    )


def _pilot(archive: str, md5: str, *folders: str) -> Callable[[Request], Source]:
    return partial(_by_hand, layouts.presplit, folders, _PILOT.format(archive, md5))


def _digits(request: Request) -> Source:
    """Every fifth image of each class is a test image."""
    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    held = np.zeros(len(pixels), dtype=bool)
    for label in range(10):
        held[np.flatnonzero(digits.target == label)[4::5]] = True
    train, test = (Split(ArrayImages(pixels[rows]), digits.target[rows]) for rows in (~held, held))
    return Source(request.name, train, test, readable_names(request.name, range(10)))


CATALOG: dict[str, Callable[[Request], Source]] = {
    "cifar10": partial(_torchvision, datasets.CIFAR10),
    "cifar100": partial(_torchvision, datasets.CIFAR100),
    "mnist": partial(_torchvision, datasets.MNIST),
    "fashion_mnist": partial(_torchvision, datasets.FashionMNIST),
    "svhn": partial(_torchvision, datasets.SVHN),
    "notmnist": partial(_archived, layouts.notmnist),
    "tiny_imagenet": partial(_archived, layouts.tiny_imagenet),
    "imagenet_r": _imagenet_r,
    "imagenet_r_pilot": _pilot("imagenet-r.zip", "730aa3fb9c7d2ec0b6381c6b23040681", "imagenet-r"),
    "imagenet_a": _pilot("ina.zip", "7f4aaf0b1532b7a0bd670822c152d3c5", "imagenet-a"),
    "objectnet": _pilot("objnet.tgz", "63ff7443a47bd682016a8ec59b8cc1bc", "objectnet"),
    "omnibenchmark": _pilot(
        "omnibenchmark.zip", "f1c30808a707f9197c6c811ea52e5cbb", "omnibenchmark"
    ),
    "vtab": _pilot("vtab.zip", "a9c37bde6105a2516c900b0c33a437c1", "vtab-cil/vtab", "vtab"),
    "cub": _pilot("cub.zip", "85e342a2d5f941e740193602057df7a5", "cub"),
    "cub200": partial(_archived, layouts.cub200),
    "cars": partial(
        _by_hand,
        layouts.cars,
        ("cars", "cars196", "stanford_cars"),
        "Stanford Cars, as train/ and test/ folders of classes or in torchvision's layout (see "
        "https://github.com/pytorch/vision/issues/7545)",
    ),
    "pacs": partial(
        _by_hand,
        layouts.pacs,
        ("PACS", "pacs"),
        "the archive that the download script of https://github.com/facebookresearch/DomainBed "
        "names, with its <domain>/<class>/ folders",
    ),
    "domainnet": partial(
        _by_hand,
        layouts.domainnet,
        ("domainnet", "DomainNet", "domain_net"),
        "each domain's cleaned zip file and its two lists from https://ai.bu.edu/M3SDA/",
    ),
    "core50": partial(_archived, layouts.core50),
    "digits": _digits,
}
