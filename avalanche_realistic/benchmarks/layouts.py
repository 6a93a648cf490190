"""Readers for the folders that published data sets unpack to."""

import re
from dataclasses import replace
from pathlib import Path

from scipy.io import loadmat

from avalanche_realistic.benchmarks import folders, lists
from avalanche_realistic.benchmarks.names import readable_names
from avalanche_realistic.benchmarks.pixels import decode
from avalanche_realistic.benchmarks.records import Record, to_source
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.benchmarks.splitting import SplitRule

_MOST_BROKEN_NOTMNIST_FILES = 5  # the published archive has two
_NOTMNIST_TEST_SHARE = 0.1
_DOMAINNET = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_CORE50_SESSIONS = {"train": (11, 4, 2, 9, 1, 6, 5, 8), "test": (3, 7, 10)}  # new instances, run 0
_CORE50_KINDS = (
    *("plug adapter", "mobile phone", "scissors", "light bulb", "can"),
    *("glasses", "ball", "marker", "cup", "remote control"),
)


def notmnist(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read notMNIST without its few empty files, and hold out a tenth of it."""
    records, broken = [], []
    for record in folders.class_records(folder):
        try:
            decode(record.image)
            records.append(record)
        except ValueError as error:
            broken.append(error)
    if len(broken) > _MOST_BROKEN_NOTMNIST_FILES:
        raise ValueError(f"{folder} has {len(broken)} broken files, so it is damaged. {broken[0]}")
    rule = replace(rule, test_share=_NOTMNIST_TEST_SHARE)
    return to_source(name, records, rule, skipped=len(broken))


def imagenet_r(name: str, folder: Path, files: dict[str, Path], rule: SplitRule) -> Source:
    """Read the images that each split's list names, as ``- data/imagenet-r/<wnid>/<file>``."""
    records = [
        Record(folder / wnid / image, wnid, split)
        for split, file in files.items()
        for wnid, image in re.findall(r"imagenet-r/(n\d{8})/(\S+)", file.read_text("utf-8"))
    ]
    return to_source(name, records, rule)


def _table(path: Path, separator: str) -> dict[str, str]:
    """Read the first two columns of a text file."""
    rows = (line.split(separator) for line in path.read_text(encoding="utf-8").splitlines() if line)
    return {row[0]: row[1] for row in rows}


def tiny_imagenet(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read TinyImageNet. Its validation images are the test set, as its own has no labels."""
    notes = _table(folder / "val" / "val_annotations.txt", "\t")
    test = [Record(folder / "val" / "images" / file, wnid, "test") for file, wnid in notes.items()]
    return to_source(name, folders.class_records(folder / "train") + test, rule)


def cub200(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read CUB-200-2011 in its official split."""
    in_train, records = _table(folder / "train_test_split.txt", " "), []
    for key, file in _table(folder / "images.txt", " ").items():
        species = file.split("/")[0].split(".", 1)[1]  # 001.Black_footed_Albatross/...
        split = "train" if in_train[key] == "1" else "test"
        records.append(Record(folder / "images" / file, species, split))
    return to_source(name, records, rule, [record.label for record in records])


def presplit(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read ``train/`` and ``test/`` or ``val/``, with the class ids that ``ImageFolder`` gives."""
    if len(folders.split_folders(folder)) < 2:
        raise ValueError(
            f"{name} is read from train/ and test/ or val/, which {folder} lacks. To have that "
            "folder split for you, in a way that papers do not use, give its path as the source."
        )
    records = folders.folder_records(folder)
    labels = sorted({record.label for record in records})
    names = readable_names(name, [re.sub(r"^\d+\.(?=\D)", "", label) for label in labels])
    return replace(to_source(name, records, rule, labels), class_names=names)


def cars(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read Stanford Cars from class folders, or from the files that torchvision reads."""
    if not (folder / "devkit").is_dir():
        return presplit(name, folder, rule)
    names = loadmat(folder / "devkit" / "cars_meta.mat", squeeze_me=True)["class_names"].tolist()
    notes = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    records = [
        Record(folder / f"cars_{split}" / row["fname"], names[row["class"] - 1], split)
        for split, file in notes.items()
        for row in loadmat(str(folder / file), squeeze_me=True)["annotations"]
    ]
    return to_source(name, records, rule, names)


def pacs(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read PACS, which has no split of its own."""
    return to_source(name, folders.folder_records(folder, domain_folders=True), rule)


def domainnet(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read the six domains of DomainNet by their official lists."""
    needed = (folder / f"{d}{end}" for d in _DOMAINNET for end in ("", "_train.txt", "_test.txt"))
    if missing := [path for path in needed if not path.exists()]:
        raise FileNotFoundError(
            f"DomainNet lacks {missing[0]}, which is at https://ai.bu.edu/M3SDA/. To use only the "
            f"domains that are there, give the path {folder} as the source."
        )
    return lists.read_domain_lists(name, folder, rule)


def core50(name: str, folder: Path, rule: SplitRule) -> Source:
    """Read CORe50's 50 objects: eight sessions are domains, and three are the one test set."""
    objects = [f"{kind} {number}" for kind in _CORE50_KINDS for number in range(1, 6)]
    records = [
        record._replace(label=objects[int(record.label.removeprefix("o")) - 1])
        for split, sessions in _CORE50_SESSIONS.items()
        for session in sessions
        for record in folders.class_records(folder / f"s{session}", split, f"s{session}")
    ]
    present = {record.label for record in records}
    classes = [label for label in objects if label in present]
    return to_source(
        name, records, rule, classes, domains=list(dict.fromkeys(r.domain for r in records))
    )
