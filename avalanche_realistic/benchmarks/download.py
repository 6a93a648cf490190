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
    """A scratch folder whose content moves into ``root`` if the block succeeds."""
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


@dataclass(frozen=True)
class Archive:
    """A published zip or tar file that unpacks to ``folder``."""

    url: str
    md5: str
    folder: str

    def fetch(self, root: Path) -> None:
        with staging(root) as scratch:
            file = scratch / "archive"
            download_url_to_file(self.url, str(file))
            with file.open("rb") as stream:
                found = hashlib.file_digest(stream, "md5").hexdigest()
            if found != self.md5:
                raise OSError(f"{self.url} has the MD5 {found}, not the published {self.md5}")
            if self.url.endswith(".zip"):
                with zipfile.ZipFile(file) as zipped:
                    zipped.extractall(scratch)
            else:
                with tarfile.open(file) as tarred:
                    tarred.extractall(scratch, filter="data")
            file.unlink()
