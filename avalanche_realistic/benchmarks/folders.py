"""Sources saved as one folder of image files for each class."""

import hashlib
import mimetypes
import unicodedata
from pathlib import Path

import numpy as np

from avalanche_realistic.benchmarks.images import FileImages
from avalanche_realistic.benchmarks.names import readable_names
from avalanche_realistic.benchmarks.source import Source, Split

ClassFiles = dict[str, list[Path]]
_MORE_SUFFIXES = ("", ".webp", ".jfif", ".avif", ".heic", ".heif")


def _text(path: Path) -> str:
    """A path as text that is equal on every system: macOS stores accents apart."""
    return unicodedata.normalize("NFC", path.as_posix())


def _visible(folder: Path) -> list[Path]:
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=_text)


def _is_image(path: Path) -> bool:
    kind = mimetypes.types_map.get(path.suffix.lower(), "")
    return kind.startswith("image/") or path.suffix.lower() in _MORE_SUFFIXES


def image_files(folder: Path) -> list[Path]:
    """The images in and below a folder, in a fixed order."""
    files = []
    for entry in _visible(folder):
        if entry.is_dir():
            files += image_files(entry)
        elif _is_image(entry):
            files.append(entry)
    return files


def class_files(folder: Path) -> ClassFiles:
    """Each class folder's name, with its images."""
    entries = _visible(folder)
    if loose := [p for p in entries if p.suffix and _is_image(p) and not p.is_dir()]:
        raise ValueError(f"The image {loose[0]} has no class. Move it into a class's folder.")
    return {_text(Path(p.name)): image_files(p) for p in entries if p.is_dir()}


def hold_out(files: ClassFiles, share: float) -> tuple[ClassFiles, ClassFiles]:
    """Split each class by the SHA-256 of ``"0:" + file name``; the lowest go to the test split."""
    train, test = {}, {}
    for name, paths in files.items():
        ranked = sorted(paths, key=lambda p: hashlib.sha256(f"0:{p.name}".encode()).digest())
        count = max(1, round(share * len(paths)))
        test[name], train[name] = ranked[:count], ranked[count:]
    return train, test


def from_files(name: str, train: ClassFiles, test: ClassFiles, skipped: int = 0) -> Source:
    """A source whose classes are the keys, in the order of ``train``."""
    classes = list(train | test)

    def split(files: ClassFiles) -> Split:
        groups = [files.get(label, []) for label in classes]
        labels = np.repeat(np.arange(len(classes)), [len(group) for group in groups])
        return Split(FileImages([path for group in groups for path in group]), labels)

    return Source(name, split(train), split(test), readable_names(name, classes), skipped)


def read_folder(root: Path) -> Source:
    """Read ``train/<class>/`` and ``test/<class>/``."""
    parts = {p.name.casefold(): p for p in _visible(root) if p.is_dir()}
    if not {"train", "test"} <= parts.keys():
        raise ValueError(
            f"{root} needs the folders train/<class>/ and test/<class>/, "
            f"but holds {sorted(parts)[:10]}."
        )
    train, test = class_files(parts["train"]), class_files(parts["test"])
    if not train and not test:
        raise ValueError(f"{parts['train']} holds no class folders.")
    return from_files(root.resolve().name, train, test)
