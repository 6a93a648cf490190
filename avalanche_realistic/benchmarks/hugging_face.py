"""Sources that Hugging Face's ``datasets`` reads: its objects, Parquet files and hub ids."""

from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from avalanche_realistic.benchmarks.lists import SPLIT_IN_NAME, sibling_lists
from avalanche_realistic.benchmarks.names import distinct_names
from avalanche_realistic.benchmarks.pixels import Embedded, ImageFile
from avalanche_realistic.benchmarks.records import (
    SPLIT_WORDS,
    Record,
    find_columns,
    split_named,
)
from avalanche_realistic.benchmarks.torch_datasets import encode, label_name

if TYPE_CHECKING:
    from datasets import Dataset


def _library() -> ModuleType:
    try:
        import datasets
    except ImportError as error:
        raise ValueError(
            "Parquet files and Hugging Face data sets need the package `datasets`: "
            "pip install 'avalanche-realistic[datasets]'."
        ) from error
    return datasets


def is_hugging_face(data: object) -> bool:
    """Tell whether an object comes from ``datasets``, without importing that package."""
    return any(
        kind.__module__.startswith("datasets.") and kind.__name__ in ("Dataset", "IterableDataset")
        for kind in type(data).__mro__
    )


def open_hub(name: str) -> dict[str, "Dataset"]:
    """Fetch ``owner/name`` or ``owner/name:configuration``, and return its splits."""
    library = _library()
    try:
        return _usual_splits(library.load_dataset(*name.split(":", 1)))
    except (OSError, ValueError, RuntimeError) as error:
        raise OSError(f"Cannot load {name} from the Hugging Face hub: {error}") from error


def open_saved(folder: Path) -> dict[str, "Dataset"] | None:
    """Return the splits of a folder of Parquet files or from ``save_to_disk``, else ``None``."""
    if (folder / "dataset_dict.json").exists():
        return _usual_splits(_library().load_from_disk(str(folder)))
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return {"train": _library().load_from_disk(str(folder))}
    files = sorted(folder.glob("*.parquet")) or sorted(folder.glob("*/*.parquet"))
    words = [SPLIT_IN_NAME.findall(str(file.relative_to(folder))) for file in files]
    if any(words) and not all(words):
        raise ValueError(f"The name of {files[words.index([])]} says no split, unlike the others'.")
    splits = [SPLIT_WORDS[own[-1].lower()] if own else "train" for own in words]
    return _usual_splits(_open_parquet(list(zip(splits, files, strict=True)))) if files else None


def open_parquet(path: Path) -> dict[str, "Dataset"]:
    """Return the splits of a Parquet file and of those that are named like it."""
    return _open_parquet(sibling_lists(path))


def _open_parquet(files: list[tuple[str, Path]]) -> dict[str, "Dataset"]:
    library, found = _library(), {}
    for split in dict(files):
        paths = [str(path) for own, path in files if own == split]
        try:
            found[split] = library.Dataset.from_parquet(paths)
        except (ValueError, OSError, library.exceptions.DatasetsError) as error:
            raise ValueError(
                f"Cannot read {paths[0]} as Parquet: {error.__cause__ or error}"
            ) from error
    return found


def _usual_splits(splits: dict[str, "Dataset"]) -> dict[str, "Dataset"]:
    """Leave out splits such as SVHN's ``extra``. An only split is the whole set, by any name."""
    if len(splits) == 1:
        return {"train": next(iter(splits.values()))}
    return {name: split for name, split in splits.items() if name.casefold() in SPLIT_WORDS}


def table_records(
    table: "Dataset", split: str, folder: Path
) -> tuple[list[Record], list[str] | None]:
    """List a table's images. Returns them with the label column's class names, if it has any.

    :param folder: Paths in the table are relative to it.
    """
    library = _library()
    if not isinstance(table, library.Dataset):
        raise ValueError(
            "A streamed data set cannot be cut into tasks. Load it with streaming=False."
        )
    table = table.with_format(None)
    columns = {
        role: table.column_names[at] for role, at in find_columns(table.column_names).items()
    }
    for role, kind in (("image", library.Image), ("label", library.ClassLabel)):
        typed = [name for name, feature in table.features.items() if isinstance(feature, kind)]
        if len(typed) == 1 and (
            role == "image" or role not in columns and typed[0] not in columns.values()
        ):
            columns[role] = typed[0]
    if missing := [role for role in ("image", "label") if role not in columns]:
        raise ValueError(
            f"The {split} table has the columns {table.column_names}, and none is known as its "
            f"{missing[0]}. Rename that column to {missing[0]!r}."
        )
    names = {
        role: getattr(table.features[column], "names", None) for role, column in columns.items()
    }
    if names["label"] and len(set(names["label"])) < len(names["label"]):
        names["label"] = distinct_names(names["label"], range(len(names["label"])))
    images = table.select_columns([columns["image"]]).rename_columns({columns["image"]: "it"})
    if isinstance(images.features["it"], library.Image):
        images = images.cast_column("it", library.Image(decode=False))
    others = table.select_columns([column for role, column in columns.items() if role != "image"])
    records = []
    for index, (image, row) in enumerate(zip(images, others, strict=True)):
        where = f"row {index} of the {split} table"
        text = {
            role: label_name(row[column], names[role], where.capitalize(), role)
            for role, column in columns.items()
            if role != "image"
        }
        own_split = split_named(text["split"], where.capitalize()) if "split" in text else split
        file = _file(image["it"], folder, Embedded(where, partial(_read, images, index, where)))
        records.append(Record(file, text["label"], own_split, text.get("domain", "")))
    return records, names["label"]


def _file(value: object, folder: Path, embedded: Embedded) -> ImageFile:
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path")
    if value is None:
        raise ValueError(f"The {embedded} has no image.")
    if not isinstance(value, str):
        return embedded
    if not (folder / value).is_file():
        raise FileNotFoundError(f"The {embedded} names {value}, but there is no such file.")
    return folder / value


def _read(images: "Dataset", index: int, where: str) -> bytes:
    value = images[index]["it"]
    value = value["bytes"] if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else encode(value, where)
