"""Downloads that leave either whole, verified data or nothing."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from torchvision.datasets.utils import download_and_extract_archive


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


def require_sha256(file: Path, checksum: str) -> None:
    """Refuse a file that is not the published one."""
    if (found := hashlib.sha256(file.read_bytes()).hexdigest()) != checksum:
        raise OSError(f"{file} has the SHA256 {found}, not the published {checksum}. Remove it.")


@dataclass(frozen=True)
class Archive:
    """A published zip or tar file that unpacks to ``folder``."""

    url: str
    md5: str
    folder: str

    def fetch(self, root: Path) -> None:
        """Download, check and unpack the archive under ``root``."""
        with staging(root) as scratch:
            download_and_extract_archive(self.url, scratch, md5=self.md5, remove_finished=True)
