"""Methods and recipes as YAML, and how they combine with a user's settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path

from avalanche_realistic.experiments import user_code
from avalanche_realistic.experiments.identity import deciding
from avalanche_realistic.experiments.settings import ONLINE_BATCH_SIZE, Plain, Settings
from avalanche_realistic.experiments.signatures import parse_settings, without_blanks
from avalanche_realistic.experiments.yaml_files import read_yaml
from avalanche_realistic.messages import require_one_of, unknown

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Method:
    """A registered method.

    :param plugin: Its class in :mod:`avalanche_realistic.plugins`, or an import path.
    :param defaults: The settings of its paper.
    :param online: What changes in an online run.
    :param one_pass: What is better in one pass. It is left out with ``initialization: paper``.
    """

    plugin: str
    summary: str = ""
    defaults: Plain = field(default_factory=dict)
    online: Plain = field(default_factory=dict)
    one_pass: Plain = field(default_factory=dict)


@cache
def methods() -> dict[str, Method]:
    """Return the built-in methods by name."""
    return {name: Method(**entry) for name, entry in read_yaml(_HERE / "methods.yaml").items()}


def built_in_ancestor(name: str) -> str | None:
    """Name the built-in method that a method is or, as ``module:Class``, most nearly subclasses."""
    if ":" not in name:
        require_one_of("method", name, methods())
        return name
    names = {method.plugin: key for key, method in reversed(methods().items())}
    ours = (c for c in user_code.import_class(name).__mro__ if user_code.is_ours(c.__module__))
    return next((names[kind.__name__] for kind in ours if kind.__name__ in names), None)


def method_named(name: str) -> Method:
    """Look up a built-in method, or a user's ``module:Class`` with the defaults it inherits."""
    if (ancestor := built_in_ancestor(name)) is None:
        return Method(name)
    method = methods()[ancestor]
    return method if ancestor == name else replace(method, plugin=name, summary="")


def shipped(kind: str) -> dict[str, Path]:
    """Return the ``recipes`` or ``sweeps`` that come with the package."""
    return {path.stem: path for path in sorted((_HERE / kind).glob("*.yaml"))}


def as_keys(values: object) -> Plain:
    """Check that these are keys with values. A key may have hyphens, as on the command line."""
    if not isinstance(values, dict):
        raise ValueError(f"Settings are lines of the form `key: value`, not {values!r}.")
    return {str(key).replace("-", "_"): value for key, value in values.items()}


def as_settings(values: object) -> Plain:
    """Read one layer of settings. A key that is left blank keeps its value from the layer below."""
    layer = as_keys(values)
    if "with" in layer:
        layer["addons"] = layer.pop("with")
    if isinstance(addons := layer.get("addons"), str | list | dict):
        layer["addons"] = {}
        for item in addons if isinstance(addons, list) else [addons]:
            named = item if isinstance(item, dict) else {str(item): {}}
            layer["addons"] |= {name: as_keys(options or {}) for name, options in named.items()}
    for key in ("optimizer", "schedule"):
        if isinstance(layer.get(key), dict):
            layer[key] = {name: value for name, value in layer[key].items() if value is not None}
    return without_blanks(Settings, layer)


def read_named(kind: str, name_or_path: str) -> Plain:
    """Read one of the shipped ``recipes`` or ``sweeps``, or a user's file."""
    path = shipped(kind).get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        raise unknown(f"{kind[:-1]} or file", name_or_path, shipped(kind))
    return as_keys(read_yaml(path))


def published_score(published: Plain) -> str:
    """Write a recipe's published scores as percentages."""
    scores = ((kind, published.get(f"{kind}_accuracy")) for kind in ("last", "average"))
    return ", ".join(f"{100 * score:.2f} {kind}" for kind, score in scores if score is not None)


def merge(base: Plain, changes: Plain) -> Plain:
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


def resolve(recipe: str | None = None, **given: object) -> Settings:
    """Combine, in rising order: the method's defaults, a recipe, ``online`` and ``given``."""
    written, asked = (
        as_settings(read_named("recipes", recipe) if recipe else {}),
        as_settings(given),
    )
    settings = _resolve(written, asked)
    settings.request = {"recipe": recipe if recipe in shipped("recipes") else written, **asked}
    return settings


def _resolve(written: Plain, asked: Plain) -> Settings:
    of_recipe = as_keys(written.get("published", {}))
    published = as_keys(asked.get("published", of_recipe))
    for key in ("last_accuracy", "average_accuracy"):
        score = published.get(key) or 0
        if not (isinstance(score, int | float) and 0 <= score <= 1):
            raise ValueError(f"published.{key} is a share from 0 to 1, not {score!r}.")
    needs = as_settings(published.get("needs") or of_recipe.get("needs") or {})
    as_published = asked.get("as_published", written.get("as_published"))
    settings = combine(written, merge(needs, asked) if as_published else asked)
    if published:
        settings.published = published
        is_whole = "data" in written and published == of_recipe
        mark_protocol(settings, combine(written, needs) if is_whole else None)
    return settings


def request_of(settings: Settings) -> Plain | None:
    """Return what the settings were resolved from, unless they have been changed since."""
    if not settings.request:
        return None
    given = dict(settings.request)
    recipe = given.pop("recipe")
    again = resolve(recipe, **given) if isinstance(recipe, str) else _resolve(recipe, given)
    same = deciding(again) == deciding(settings) and again.data == settings.data
    return dict(settings.request) if same else None


def mark_protocol(settings: Settings, protocol: Settings | None) -> None:
    """Record whether the run is the experiment that its published score came from."""
    free = dict.fromkeys(("seed", "label", "evaluate", "evaluate_every"))
    same = (
        protocol is not None
        and protocol.data == settings.data
        and deciding(protocol) | free == deciding(settings) | free
    )
    comparable = settings.published.get("comparable", True)
    settings.published = settings.published | {"matches": bool(same and comparable)}


def combine(
    written: Plain, given: Plain, look_up: Callable[[str], Method] = method_named
) -> Settings:
    """Lay a recipe's values, and then the given ones, over the method's defaults.

    :param look_up: Finds the method's defaults by its name.
    """
    layers = [written, given]
    for key in (*written, *given):
        require_one_of("setting", key, (f.name for f in fields(Settings) if f.name != "request"))
    asked = merge(*layers)
    if not asked.get("method"):
        raise ValueError("A run needs --method or a recipe. `list` shows both.")
    method = look_up(str(asked["method"]))
    if asked.get("online"):
        single_pass = {"epochs": 1, "batch_size": ONLINE_BATCH_SIZE, "drop_last": False}
        layers.insert(0 if layers[0].get("online") else 1, single_pass | method.online)
        if (asked.get("options") or {}).get("initialization") != "paper":
            layers.insert(0, method.one_pass)

    values = vars(Settings())
    for layer in (method.defaults, *layers):
        values = merge(values, layer)
    if isinstance(values["data"], str):
        values["data"] = [values["data"]]
    if isinstance(values["per_class"], str):
        values["per_class"] = values["per_class"].split(",")
    settings = parse_settings(values)
    settings.check()
    return settings
