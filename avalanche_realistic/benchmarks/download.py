"""Downloads that leave either whole, verified data or nothing."""

import hashlib
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.hub import download_url_to_file


@contextmanager
def staging(root: Path) -> Iterator[Path]:
    """Yield a scratch folder whose content moves into ``root`` if the block succeeds."""
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=root, prefix=".download-") as scratch:
        yield Path(scratch)
        _publish(Path(scratch), root)


def _publish(staged: Path, target: Path) -> None:
    for entry in list(staged.iterdir()):
        if (target / entry.name).is_dir():
            _publish(entry, target / entry.name)
        else:
            entry.replace(target / entry.name)


def fetch_file(url: str, file: Path, algorithm: str, checksum: str) -> None:
    """Download a file, and check it as :func:`verify` does."""
    download_url_to_file(url, str(file))
    verify(file, algorithm, checksum, url)


def verify(file: Path, algorithm: str, checksum: str, origin: object) -> None:
    """Raise an ``OSError`` that names ``origin`` unless the file has the published checksum."""
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, algorithm).hexdigest()
    if found != checksum:
        raise OSError(f"{origin} has the {algorithm.upper()} {found}, not the published {checksum}")


@dataclass(frozen=True)
class Archive:
    """A published zip or tar file that unpacks to ``folder``."""

    url: str
    md5: str
    folder: str

    def fetch(self, root: Path) -> None:
        """Download, check and unpack the archive under ``root``."""
        with staging(root) as scratch:
            file = scratch / "archive"
            fetch_file(self.url, file, "md5", self.md5)
            if self.url.endswith(".zip"):
                with zipfile.ZipFile(file) as zipped:
                    zipped.extractall(scratch)
            else:
                with tarfile.open(file) as tarred:
                    tarred.extractall(scratch, filter="data")
            file.unlink()
