"""Checking and converting plain values by the signature of the class or function that gets them."""

import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from functools import cache

from jsonargparse import ArgumentError, ArgumentParser

from avalanche_realistic.experiments.settings import TEXT_OPTIONS, Plain, Settings
from avalanche_realistic.messages import require_one_of


@cache
def _parser(kind: Callable[..., object]) -> tuple[ArgumentParser, list[str]]:
    parser = ArgumentParser(exit_on_error=False)
    if isinstance(kind, type):
        added = parser.add_class_arguments(kind, instantiate=False, fail_untyped=False)
    else:
        added = parser.add_function_arguments(kind, skip={"sources", "class_features"})
    return parser, list(dict.fromkeys(name.split(".")[0] for name in added))


def argument_names(kind: Callable[..., object]) -> list[str]:
    """List the arguments of a function or class, with those that it passes on to its bases."""
    return _parser(kind)[1]


def without_blanks(kind: Callable[..., object], values: Plain) -> Plain:
    """Drop each ``None`` whose argument cannot be ``None``, so that it takes its default."""
    if None not in values.values():
        return values
    owners = reversed(kind.__mro__[:-1]) if isinstance(kind, type) else [kind]
    hints = {
        name: str(parameter.annotation)
        for owner in owners
        for name, parameter in inspect.signature(owner).parameters.items()
        if parameter.annotation is not parameter.empty and parameter.default is not None
    }
    return {
        key: value
        for key, value in values.items()
        if value is not None or re.search("None|Optional", hints.get(key, "None"))
    }


def parse_arguments(kind: Callable[..., object], values: Plain, what: str) -> Plain:
    """Return all arguments of a class or function: the given ones converted, and the defaults.

    :param what: What an error message calls one of these arguments.
    """
    parser, known = _parser(kind)
    for key in values:
        require_one_of(what, key, known)
    try:
        parsed = parser.instantiate(parser.parse_object(dict(without_blanks(kind, values))))
    except (ArgumentError, TypeError) as error:
        raise ValueError(f"Bad {what}: {error}") from error
    return {key: parsed[key] for key in known}


def parse_settings(values: Plain) -> Settings:
    """Check and convert a run's settings."""
    options = values["options"] if isinstance(values["options"], dict) else {}
    texts = {name: value for name, value in options.items() if name in TEXT_OPTIONS}
    settings = Settings(**parse_arguments(Settings, deepcopy(values), "setting"))
    settings.options |= texts  # the parser has read every string as YAML
    return settings
