"""Sources saved as one folder of image files for each class."""

import mimetypes
import unicodedata
import warnings
from collections import Counter
from pathlib import Path

from avalanche_realistic.benchmarks.names import in_natural_order, squash
from avalanche_realistic.benchmarks.records import SPLIT_WORDS, Record, to_source
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.benchmarks.splitting import SplitRule

_MORE_SUFFIXES = ("", ".webp", ".jfif", ".avif", ".heic", ".heif")


def _name(path: Path) -> str:
    """Return a file's name as text that is equal on every system: macOS stores accents apart."""
    return unicodedata.normalize("NFC", path.name)


def _visible(folder: Path) -> list[Path]:
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=_name)


def _is_image(path: Path) -> bool:
    kind = mimetypes.types_map.get(path.suffix.lower(), "")
    return kind.startswith("image/") or path.suffix.lower() in _MORE_SUFFIXES


def _subfolders(folder: Path) -> dict[str, Path]:
    found = {_name(p): p for p in _visible(folder) if p.is_dir()}
    return {name: found[name] for name in in_natural_order(found)}


def _loose_images(folder: Path) -> list[Path]:
    return [p for p in _visible(folder) if p.suffix and _is_image(p) and not p.is_dir()]


def image_files(folder: Path) -> list[Path]:
    """List the images in and below a folder, in a fixed order."""
    files = []
    for entry in _visible(folder):
        if entry.is_dir():
            files += image_files(entry)
        elif _is_image(entry):
            files.append(entry)
    return files


def class_folders(folder: Path) -> dict[str, Path]:
    """Return a folder's subfolders by name, and refuse any image that lies beside them."""
    if loose := _loose_images(folder):
        raise ValueError(f"The image {loose[0]} has no class. Move it into a class's folder.")
    return _subfolders(folder)


def class_records(folder: Path, split: str = "train", domain: str = "") -> list[Record]:
    """List the images of ``folder/<class>/``. Only a domain may have an empty class folder."""
    records = []
    for label, path in class_folders(folder).items():
        files = image_files(path)
        if not files and not domain and split != "valid":
            raise ValueError(f"The class folder {path} holds no image. Fill it, or remove it.")
        records += [Record(file, label, split, domain) for file in files]
    return records


def split_folders(root: Path) -> list[tuple[str, Path]]:
    """Return the ``train``, ``test`` and ``valid`` folders, or nothing if ``root`` is not split.

    A folder named ``train`` among other classes is the vehicle, and not a split.
    """
    folders = _subfolders(root)
    parts = [
        (SPLIT_WORDS[key], p) for n, p in folders.items() if (key := n.casefold()) in SPLIT_WORDS
    ]
    nested = sum(bool(_subfolders(path)) for _, path in parts)
    return parts if len(parts) == len(folders) or nested and len(parts) > 1 else []


def _holds_domains(root: Path) -> bool:
    """Tell whether the subfolders hold only folders, and share at least two of their names."""
    folders = _subfolders(root).values()
    if any(map(_loose_images, folders)):
        return False
    names = Counter(name for folder in folders for name in set(map(squash, _subfolders(folder))))
    return sum(count > 1 for count in names.values()) > 1


def folder_records(
    root: Path, domain_folders: bool | None = None, domain: str = ""
) -> list[Record]:
    """List the images of any layout that :func:`read_folder` takes."""
    parts, folders = split_folders(root), _subfolders(root)
    if parts:
        records = []
        for split, path in parts:
            if domain_folders and not domain and _holds_domains(path):
                for name, inner in class_folders(path).items():
                    records += class_records(inner, split, name)
            else:
                records += class_records(path, split, domain)
        return records
    if domain:
        return class_records(root, domain=domain)
    inner_parts = {label: split_folders(path) for label, path in folders.items()}
    if folders and all(own and _loose_images(own[0][1]) for own in inner_parts.values()):
        return [  # <class>/train/ and <class>/test/
            Record(file, label, split)
            for label, own in inner_parts.items()
            for split, path in own
            for file in image_files(path)
        ]
    is_nested = bool(folders) and not any(map(_loose_images, folders.values()))
    if is_nested and len(folders) == 1 and domain_folders is not False:
        (inner,) = class_folders(root).values()  # as an archive unpacks
        return folder_records(inner, domain_folders)
    if is_nested and "train" in map(str.casefold, folders) and domain_folders is not False:
        raise ValueError(f"{root} holds {list(folders)[:10]}. Beside train/, use test/ or val/.")
    if is_nested and (_holds_domains(root) if domain_folders is None else domain_folders):
        if domain_folders is None:
            warnings.warn(
                f"{root} is read as <domain>/<class>/, because the inner folders' names recur. If "
                "the outer ones are the classes, pass domain_folders=False; True confirms this.",
                stacklevel=2,
            )
        domains = class_folders(root).items()
        return [record for name, path in domains for record in folder_records(path, domain=name)]
    return class_records(root)


def read_folder(root: Path, rule: SplitRule, domain_folders: bool | None = None) -> Source:
    """Read ``<class>/``, alone or under a split's folder, a domain's folder or both.

    :param domain_folders: See :func:`load_source`.
    """
    return to_source(root.resolve().name, folder_records(root, domain_folders), rule)
