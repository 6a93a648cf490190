"""A run's folder: who may write to it, and what it holds."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from avalanche_realistic.experiments.settings import Settings, identity
from avalanche_realistic.files import replacing

FORMAT_VERSION = 1


def identity_digest(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(identity(settings), sort_keys=True).encode()).hexdigest()[:8]


def folder_of(settings: Settings) -> Path:
    if settings.out:
        return Path(settings.out).expanduser()
    return Path("runs", f"{settings.method.rpartition(':')[2]}-{identity_digest(settings)}")


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1)
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not ours: {error!r}") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer avalanche-realistic. Upgrade to open it.")
    return content


def check_identity(settings: Settings, **more: str) -> None:
    """Refuse a folder whose run has other settings, and show the difference."""
    folder, now = folder_of(settings), identity(settings) | more
    before = read_json(folder / "run.json")["identity"]
    if changed := [f"{k}: {v!r} -> {now[k]!r}" for k, v in before.items() if now.get(k, v) != v]:
        raise ValueError(
            f"{folder} holds another run ({'; '.join(changed)}). Change --out, or delete it."
        )


@contextmanager
def claim(settings: Settings, data: str) -> Iterator[None]:
    """Lock the run's folder. Work that it holds for other settings is never overwritten.

    :param data: A digest of the benchmark's content.
    """
    folder = folder_of(settings)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"Another run is working in {folder}. Wait, or change --out.") from error
    try:
        content = {"data content": data}
        if (folder / "result.json").exists() or any(folder.glob("[!.]*.safetensors")):
            check_identity(settings, **content)
        else:
            write_json(
                folder / "run.json", {"id": uuid4().hex, "identity": identity(settings) | content}
            )
        yield
    finally:
        lock.release()
