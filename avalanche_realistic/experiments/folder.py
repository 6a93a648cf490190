"""A run's folder: who may write to it, and what it holds."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

import avalanche_realistic
from avalanche_realistic.experiments import identity, recipes, released
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.experiments.signatures import parse_settings
from avalanche_realistic.files import replacing

FORMAT_VERSION = 1
ERROR = "error.txt"  # in the folder of a sweep's run that failed; the last line says why
LOST = "lost.json"  # in the folder of a trial that diverged or did not fit its budget
TRIALS = "trials"  # in a sweep's folder, for the trials and the record of each search


def folder_name(settings: Settings, parent: Path, stem: str) -> Path:
    """Name a run's folder after its settings and code, and after where its data and weights lie."""
    if parent.exists() and (old := parent / f"{stem}-{released.folder_hash(settings)}").exists():
        return old
    if parent.exists() and (then := released.resolve_as_0_3(settings)):
        record = _record(old := _folder_by_hash(then, parent, stem))
        if record and record.get("request") == _request_hash(settings):
            return old
    return _folder_by_hash(settings, parent, stem)


def _folder_by_hash(settings: Settings, parent: Path, stem: str) -> Path:
    from avalanche_realistic.experiments.assemble import make_method

    leaks = settings.eval_batch_size != Settings.eval_batch_size and bool(
        make_method(settings).leaks
    )
    # Only what differs from the blank settings counts, so that a new setting renames no folder.
    blank, values = identity.deciding(Settings()), identity.deciding(settings, leaks)
    chosen = {key: value for key, value in values.items() if value != blank.get(key)}
    paths = [*settings.data, settings.benchmark.get("class_names"), settings.weights]
    if settings.backbone.startswith(identity.LOCAL_WEIGHTS):
        paths.append(settings.backbone.removeprefix(identity.LOCAL_WEIGHTS))
    places = [_place(path, parent) for path in paths if isinstance(path, str)]
    return parent / f"{stem}-{identity.short_hash([chosen, places, identity.users_code(settings)])}"


def _place(name: str, parent: Path) -> str:
    """Spell a path one way, which survives moving the whole project."""
    path = Path(name).expanduser()
    return os.path.relpath(path.resolve(), parent.resolve()) if path.exists() else name


def folder_of(settings: Settings) -> Path:
    """Return the run's folder: ``out``, or else one of its own under ``runs/``."""
    if settings.out:
        return Path(settings.out).expanduser()
    return folder_name(settings, Path("runs"), settings.method.rpartition(":")[2])


def write_json(path: Path, content: Plain) -> None:
    """Write one of our JSON files, atomically."""
    with replacing(path) as scratch:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1)
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Plain:
    """Read one of our JSON files, unless it is damaged or of a later format."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not ours: {error!r}") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer avalanche-realistic. Upgrade to open it.")
    return content


def _record(folder: Path) -> Plain | None:
    """Read ``run.json``, if the folder holds work that must not be lost."""
    has_work = any(any(folder.glob(name)) for name in ("result.json", LOST, "[!.]*.safetensors"))
    return read_json(folder / "run.json") if has_work else None


def _refuse(folder: Path, changes: list[str]) -> None:
    if changes:
        raise ValueError(
            f"{folder} holds another run ({'; '.join(changes)}). Change --out, or delete it."
        )


def _request_hash(settings: Settings) -> str | None:
    """Hash what the user asked for: the recipe and the given values, but no default."""
    if (request := recipes.request_of(settings)) is None:
        return None
    values = identity.flatten(identity.deciding(settings))
    given = {key: values[key] for key in identity.flatten(request) if key in values}
    return identity.short_hash([request["recipe"], given])


def as_begun(settings: Settings) -> Settings:
    """Return the settings with their folder and, after an upgrade, the defaults they began with."""
    folder = folder_of(settings)
    if settings.weights:  # so that the finished run finds its file from any working folder
        settings = replace(settings, weights=str(Path(settings.weights).expanduser().absolute()))
    if (record := _record(folder)) is None:
        return replace(settings, out=str(folder))
    version, request = record["identity"].get("version"), record.get("request")
    if version is None:
        settings = released.resolve(settings)
        _refuse(folder, released.changes(record["identity"], settings))
        settings = released.with_options(settings)
    elif (
        version != avalanche_realistic.__version__
        and request
        and request == _request_hash(settings)
    ):
        begun = record["identity"]["settings"] | {"benchmark": record["benchmark"]}
        # A name with a colon is a path or code to import, so only the user may give it.
        given = [name for name in ("method", "backbone") if ":" in begun[name]]
        for name in ("eval_batch_size", "weights", *given):
            begun.pop(name, None)
        begun["addons"] = {k: v for k, v in begun["addons"].items() if k in settings.addons}
        settings = parse_settings(vars(settings) | begun)
    return replace(settings, out=str(folder))


def check(settings: Settings, now: Plain, tasks_digest: Callable[[], str]) -> Plain | None:
    """Refuse a folder that holds another run. If it holds this one, return its identity.

    :param settings: From :func:`as_begun`.
    :param now: The identity that the run would have if it began now.
    :param tasks_digest: Gives the hash of the tasks, by which 0.2.0 recorded its data.
    """
    folder = folder_of(settings)
    if (record := _record(folder)) is None:
        return None
    before = record["identity"]
    if "version" not in before:
        data = now["data"] if before["data content"] == tasks_digest() else None
        before = now | {"data": data, "version": released.VERSION}
        if "eval_batch_size" in now["settings"] and (folder / "result.json").exists():
            size = read_json(folder / "result.json")["settings"]["eval_batch_size"]
            before["settings"] = now["settings"] | {"eval_batch_size": size}
        if now["code"] or settings.backbone.startswith(identity.LOCAL_WEIGHTS):
            warnings.warn(
                f"{folder} comes from {released.VERSION}, which kept no record of your own code or "
                "weights. If they have changed since, delete it.",
                stacklevel=2,
            )
    _refuse(folder, identity.differences(before, now))
    return before


@contextmanager
def claim(settings: Settings, now: Plain, tasks_digest: Callable[[], str]) -> Iterator[Plain]:
    """Lock the run's folder, and give the run's identity. The arguments are :func:`check`'s."""
    folder = folder_of(settings)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise ValueError(f"Another run is working in {folder}. Wait, or change --out.") from error
    try:
        if (begun := check(settings, now, tasks_digest)) is None:
            record = {"request": _request_hash(settings), "benchmark": settings.benchmark}
            write_json(folder / "run.json", {"id": uuid4().hex, "identity": now, **record})
        yield begun or now
    finally:
        lock.release()
