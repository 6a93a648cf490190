"""Features of frozen backbones, computed once for each image and weights.

An entry's key is a hash of the pixels and of everything that turns them into features. It can
therefore not go stale, and it is found only by whoever holds the image: the cache is no memory
of past tasks. Entries live in SQLite, whose transactions survive a kill and a second process.
"""

import sqlite3
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from avalanche_realistic import __version__

_PLAIN = (bool, int, float, str, tuple, type(None))
_WORDS = 1024


def raw_bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def condensed(tensor: Tensor) -> Tensor:
    """A random linear hash of each 4 kB of a tensor, so that little has to leave its device.

    The sums are exact modulo 2⁶⁴. A change in one word always shows, and any other change hides
    with a chance of at most 2⁻³².
    """
    if tensor.nbytes % (4 * _WORDS):
        return tensor
    words = tensor.detach().contiguous().view(-1).view(torch.int32).view(-1, _WORDS)
    return (words * _multipliers(tensor.device)).sum(1)


@cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.empty(_WORDS, dtype=torch.int64)
    return (drawn.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)) | 1).to(
        device
    )


def fingerprint(*modules: nn.Module, extra: object = None) -> bytes:
    """A hash of the modules' classes, settings, hooks and weights, and of the number format."""
    digest = xxh3_128(repr((__version__, torch.__version__, timm.__version__, extra)).encode())
    for module in modules:
        for name, part in module.named_modules():
            settings = {k: v for k, v in vars(part).items() if isinstance(v, _PLAIN)}
            code = [*part._forward_pre_hooks.values(), *part._forward_hooks.values(), part.forward]
            names = [getattr(function, "__qualname__", type(function)) for function in code]
            digest.update(repr((name, type(part), sorted(settings.items()), names)).encode())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            device = tensor.device.type
            mixed = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            digest.update(repr((name, tensor.shape, tensor.dtype, device, mixed)).encode())
            digest.update(raw_bytes(condensed(tensor) if tensor.is_cuda else tensor))
    return digest.digest()


class FeatureCache:
    """A store of features in memory or, given a folder, on disk.

    :ivar hits: How many images were found.
    :ivar misses: How many had to be computed.
    """

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self.path = None if folder is None else Path(folder).expanduser() / "features-1.sqlite"
        self.hits = self.misses = 0
        self.shape: tuple[int, ...] = ()  # of the latest images
        self._connection: sqlite3.Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connection": None}

    @property
    def _database(self) -> sqlite3.Connection:
        if self._connection is None:
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self.path or ":memory:", 60, check_same_thread=False)
            connection.execute(
                "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB, sum BLOB)"
            )
            self._connection = connection
        return self._connection

    @contextmanager
    def _survivable(self) -> Iterator[None]:
        """A full disk or a damaged file must not end a run: go on in memory."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            warnings.warn(
                f"The feature cache {self.path} failed ({error}), so this run keeps features in "
                "memory. Deleting that file is safe.",
                stacklevel=3,
            )
            self.path = self._connection = None

    @property
    def nbytes(self) -> int:
        """The size of the store, in memory or on disk."""
        if self._connection is None:
            return 0
        query = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
        return self._connection.execute(query).fetchone()[0]

    def fetch(self, weights: bytes, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """``compute(images)``, called only on the images that have no entry.

        :param weights: The :func:`fingerprint` of what ``compute`` does.
        """
        self.shape = images.shape[1:]
        head = weights + repr((images.shape[1:], images.dtype)).encode()
        pixels = raw_bytes(images).reshape(len(images), -1)
        keys = [xxh3_128(head + xxh3_128(image).digest()).digest() for image in pixels]
        found: dict[bytes, bytes] = {}
        with self._survivable():
            for key in keys:
                query = "SELECT value, sum FROM features WHERE key = ?"
                row = self._database.execute(query, (key,)).fetchone()
                if row and xxh3_128(key + row[0]).digest() == row[1]:
                    found[key] = row[0]
        missing = {key: i for i, key in enumerate(keys) if key not in found}
        self.misses += len(missing)
        self.hits += len(keys) - len(missing)
        is_wide = images.dtype == torch.float64
        if missing:
            computed = compute(images[list(missing.values())]).cpu()
            rows = (computed.double() if is_wide else computed.float()).numpy()
            found |= {key: row.tobytes() for key, row in zip(missing, rows, strict=True)}
            entries = [(key, found[key], xxh3_128(key + found[key]).digest()) for key in missing]
            with self._survivable(), self._database as transaction:
                transaction.executemany("REPLACE INTO features VALUES (?, ?, ?)", entries)
        joined = bytearray().join(found[key] for key in keys)
        features = torch.frombuffer(joined, dtype=torch.float64 if is_wide else torch.float32)
        return features.view(len(keys), -1).to(images.device)
