"""Methods and recipes as YAML, and how they combine with a user's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from jsonargparse import get_loader as get_yaml_loader

from avalanche_realistic.experiments.settings import ONLINE_BATCH_SIZE, Settings, identity
from avalanche_realistic.messages import require_one_of, unknown

_HERE = Path(__file__).parent
_LARGEST_RECIPE = 100_000  # bytes


@dataclass(frozen=True)
class Method:
    """A registered method.

    :param plugin: Its class in :mod:`avalanche_realistic.plugins`, or an import path.
    :param defaults: The settings of its paper.
    :param online: What changes in an online run.
    """

    plugin: str
    summary: str
    defaults: dict[str, Any]
    online: dict[str, Any]


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_RECIPE:
        raise ValueError(f"{path} is over {_LARGEST_RECIPE:,} bytes, too large for a recipe.")
    try:
        content = get_yaml_loader("yaml")(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold lines of the form `key: value`.")
    return content


@cache
def methods() -> dict[str, Method]:
    entries = read_yaml(_HERE / "methods.yaml")
    return {name: Method(**{"defaults": {}, "online": {}, **e}) for name, e in entries.items()}


def method_named(name: str) -> Method:
    """A registered method, or a user's plugin as ``package.module:Class``."""
    if ":" in name:
        return Method(name, "", {}, {})
    require_one_of("method", name, methods())
    return methods()[name]


def shipped(kind: str) -> dict[str, Path]:
    """The ``recipes`` or ``sweeps`` that come with the package."""
    return {path.stem: path for path in sorted((_HERE / kind).glob("*.yaml"))}


def as_settings(values: Any) -> dict[str, Any]:
    """Keys may be spelled as on the command line."""
    if not isinstance(values, dict):
        raise ValueError(f"Settings are lines of the form `key: value`, not {values!r}.")
    return {str(key).replace("-", "_"): value for key, value in values.items()}


def read_named(kind: str, name_or_path: str) -> dict[str, Any]:
    path = shipped(kind).get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        raise unknown(f"{kind[:-1]} or file", name_or_path, shipped(kind))
    return as_settings(read_yaml(path))


def published_score(published: Mapping[str, Any]) -> str:
    scores = ((kind, published.get(f"{kind}_accuracy")) for kind in ("last", "average"))
    return ", ".join(f"{100 * score:.2f} {kind}" for kind, score in scores if score is not None)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings merge key by key, but another optimizer or schedule starts from nothing."""
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            same = all(
                value.get(kind, old.get(kind)) == old.get(kind) for kind in ("name", "shape")
            )
            value = merge(old, value) if same else value
        merged[key] = value
    return merged


@cache
def _parser(kind: Any) -> tuple[ArgumentParser, list[str]]:
    parser = ArgumentParser(exit_on_error=False)
    if isinstance(kind, type):
        added = parser.add_class_arguments(kind, instantiate=False, fail_untyped=False)
    else:
        added = parser.add_function_arguments(kind, skip={"sources", "class_features"})
    return parser, list(dict.fromkeys(name.split(".")[0] for name in added))


def argument_names(kind: Any) -> list[str]:
    return _parser(kind)[1]


def parse_arguments(kind: Any, values: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Check and convert plain values by the signature of a class or function."""
    parser, known = _parser(kind)
    for key in values:
        require_one_of(what, key, known)
    try:
        parsed = parser.instantiate(parser.parse_object(dict(values)))
    except (ArgumentError, TypeError) as error:
        raise ValueError(f"Bad {what}: {error}") from error
    return {key: parsed[key] for key in known}


def resolve(recipe: str | None = None, **given: Any) -> Settings:
    """Settings from, in rising order: the method's defaults, a recipe, ``online``, ``given``."""
    written = read_named("recipes", recipe) if recipe else {}
    settings = _combine(written, given)
    if published := settings.published:
        free = {"seed": settings.seed, "label": settings.label, "evaluate": settings.evaluate}
        protocol = (
            _combine(written, published.get("needs", {}) | free) if "data" in written else None
        )
        same = protocol and identity(protocol) == identity(settings)
        settings.published = {
            **published,
            "matches": bool(same and published.get("comparable", True)),
        }
    return settings


def _combine(written: dict[str, Any], given: dict[str, Any]) -> Settings:
    layers = [written, given]
    for layer in layers:
        for key in layer:
            require_one_of("setting", key, (field.name for field in fields(Settings)))
    asked = merge(*layers)
    if not asked.get("method"):
        raise ValueError("A run needs --method or a recipe. `list` shows both.")
    method = method_named(str(asked["method"]))
    if asked.get("online"):
        single_pass = {"epochs": 1, "batch_size": ONLINE_BATCH_SIZE, **method.online}
        layers.insert(0 if layers[0].get("online") else 1, single_pass)

    values = vars(Settings())
    for layer in (method.defaults, *layers):
        values = merge(values, layer)
    if isinstance(values["data"], str):
        values["data"] = [values["data"]]
    if isinstance(values["per_class"], str):
        values["per_class"] = values["per_class"].split(",")
    settings = Settings(**parse_arguments(Settings, values, "setting"))
    settings.check()
    return settings
