"""From a name, a path or a dataset to a source."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from platformdirs import user_data_path
from torch.utils.data import Dataset

from avalanche_realistic.benchmarks import hugging_face, lists
from avalanche_realistic.benchmarks.catalog import CATALOG, Request
from avalanche_realistic.benchmarks.folders import class_records, read_folder, split_folders
from avalanche_realistic.benchmarks.names import squash
from avalanche_realistic.benchmarks.npz import read_npz
from avalanche_realistic.benchmarks.records import Record, split_named, to_source
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.benchmarks.splitting import SplitRule
from avalanche_realistic.benchmarks.torch_datasets import torch_records
from avalanche_realistic.messages import unknown

Part = str | PathLike[str] | Dataset  # a Hugging Face dataset passes for a torch one
Data = Part | Mapping[str, Part] | tuple[Dataset, Dataset]
_BY_SQUASHED_NAME = {squash(name): name for name in CATALOG}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def load_source(
    name_or_path: Data,
    root: str | PathLike[str] | None = None,
    download: bool = False,
    *,
    test_share: float = 0.2,
    split_seed: int = 0,
    allow_duplicates: bool = False,
    domain_folders: bool | None = None,
    name: str | None = None,
) -> Source:
    """Load a data set in any of the forms that ``docs/benchmarks.md`` lists.

    :param name_or_path: A known name, a folder, an ``.npz``, CSV, TSV, text or Parquet file, a
        hub id as ``hf:owner/name``, a torch or Hugging Face dataset, a (train, test) tuple of
        datasets, or a dictionary from splits to datasets, lists or folders. A known name is always
        that data set; write ``./mnist`` for a folder.
    :param root: Where named data sets are kept. By default, the user's data folder.
    :param download: Fetch a named data set that is not under ``root``, or a bare hub id.
    :param test_share: The share of each class that is held out if the data has no test images.
        With 0, all of such data is training data.
    :param split_seed: Draws those test images. It is not a run's seed, so all runs share a split.
    :param allow_duplicates: Accept images that are in both the training and the test split.
    :param domain_folders: Whether two levels of folders are ``<domain>/<class>/``, rather than
        classes with subfolders. By default they are if the inner folders' names recur.
    :param name: What results call a source that is given as Python objects.

    >>> load_source("digits").class_names[3]
    'low-resolution handwritten digit 3'
    """
    rule = SplitRule(test_share, split_seed, allow_duplicates)
    if not isinstance(name_or_path, str | PathLike):
        return _from_splits(name or "dataset", _as_splits(name_or_path), rule, Path())
    text, path = str(name_or_path), Path(name_or_path).expanduser()
    is_bare = name_or_path == path.stem
    if is_bare and (known := _BY_SQUASHED_NAME.get(squash(path.name))):
        folder = Path(root).expanduser() if root else user_data_path("avalanche-realistic")
        return CATALOG[known](Request(known, folder, download, rule))
    if path.is_dir():
        return _from_folder(path, rule, domain_folders)
    if path.is_file():
        return _from_file(path, rule)
    may_be_hub = _HUB_ID.fullmatch(text) and not path.parent.exists()
    if text.startswith("hf:") or may_be_hub and download:
        splits = hugging_face.open_hub(text.removeprefix("hf:"))
        return _from_splits(
            path.name.split(":")[0] if "/" in text else text[3:], splits, rule, Path()
        )
    if is_bare:
        raise unknown("source", path.name, CATALOG)
    hint = f" For a data set on the Hugging Face hub, write hf:{text}." if may_be_hub else ""
    raise FileNotFoundError(f"The source {path} does not exist.{hint}")


def _from_folder(folder: Path, rule: SplitRule, domain_folders: bool | None) -> Source:
    name = folder.resolve().name
    if not split_folders(folder) or not any(folder.glob("*/*/")):  # else it is train/<class>/
        if splits := hugging_face.open_saved(folder):
            return _from_splits(name, splits, rule, folder)
        if lists.domain_lists(folder):
            return lists.read_domain_lists(name, folder, rule)
    source = read_folder(folder, rule, domain_folders)
    if len(source.class_names) == 1 and (tables := sorted(folder.glob("*.[ct]sv"))):
        raise ValueError(
            f"{folder} has one folder of images, and a list. To take the labels from the list, "
            f"give {tables[0]} as the source."
        )
    return source


def _from_file(path: Path, rule: SplitRule) -> Source:
    name = lists.SPLIT_IN_NAME.sub("", path.stem).strip("_-. ") or path.resolve().parent.name
    if path.suffix.lower() in lists.LIST_SUFFIXES:
        return lists.to_named_source(name, lists.list_records(lists.sibling_lists(path)), rule)
    if path.suffix.lower() == ".parquet":
        return _from_splits(name, hugging_face.open_parquet(path), rule, path.parent)
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV UTF-8.")
    return read_npz(path, rule)


def is_dataset(data: object) -> bool:
    """Tell whether an object is a torch or Hugging Face dataset, or can be indexed like one."""
    is_container = isinstance(data, str | list | tuple | Mapping)
    return not is_container and (isinstance(data, Dataset) or hasattr(data, "__getitem__"))


def _as_splits(data: Dataset | Mapping[str, Part] | tuple[Dataset, Dataset]) -> Mapping[str, Part]:
    if isinstance(data, Mapping):
        return {"train": next(iter(data.values()))} if len(data) == 1 else data
    if not isinstance(data, tuple | list):
        return {"train": data}
    if len(data) != 2:
        raise ValueError(f"Give (train, test) or a dictionary of splits, not {len(data)} parts.")
    return {"train": data[0], "test": data[1]}


def _from_splits(name: str, splits: Mapping[str, Part], rule: SplitRule, folder: Path) -> Source:
    records: list[Record] = []
    classes: list[str] = []
    for word, part in splits.items():
        split, names = split_named(word, name), None
        if isinstance(part, str | PathLike):
            path = Path(part).expanduser()
            found = (
                class_records(path, split) if path.is_dir() else lists.list_records([(split, path)])
            )
        elif hugging_face.is_hugging_face(part):
            found, names = hugging_face.table_records(part, split, folder)
        elif is_dataset(part):
            found, names = torch_records(part, split)
        else:
            raise ValueError(f"A source is a name, a path or a dataset, not {type(part).__name__}.")
        records += found
        classes += names or []
    present = {record.label for record in records}  # a subset may lack some of its names
    if present <= set(classes):
        return to_source(name, records, rule, [label for label in classes if label in present])
    return lists.to_named_source(name, records, rule)
