"""A run's folder: who may write to it, and what it holds."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from avalanche_realistic.experiments.settings import INCIDENTAL, Settings
from avalanche_realistic.files import replacing

FORMAT_VERSION = 1


def _identity(settings: Settings) -> dict[str, Any]:
    """The settings that decide the result, as JSON gives them back."""
    return json.loads(
        json.dumps({k: v for k, v in asdict(settings).items() if k not in INCIDENTAL})
    )


def folder_of(settings: Settings) -> Path:
    if settings.out:
        return Path(settings.out).expanduser()
    digest = hashlib.sha256(json.dumps(_identity(settings), sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{settings.method}-{digest[:8]}")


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


@contextmanager
def claim(settings: Settings, data: str) -> Iterator[Path]:
    """The run's folder, locked. Work that it holds for other settings is never overwritten.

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
        record, now = folder / "run.json", _identity(settings) | {"data content": data}
        if (folder / "state.safetensors").exists() or (folder / "result.json").exists():
            before = read_json(record)["identity"]
            changed = [
                f"{k}: {v!r} -> {now.get(k)!r}" for k, v in before.items() if now.get(k) != v
            ]
            if changed:
                raise ValueError(
                    f"{folder} holds another run ({'; '.join(changed)}). "
                    "Change --out, or delete that folder."
                )
        else:
            write_json(record, {"identity": now})
        yield folder
    finally:
        lock.release()
