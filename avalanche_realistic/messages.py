"""Errors for bad arguments, worded the same way everywhere."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(what: str, found: object, choices: Iterable[object]) -> ValueError:
    """Return the error for a name that is not among ``choices``, with its nearest match."""
    names = [str(choice) for choice in choices]
    near = get_close_matches(str(found).lower(), names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"Unknown {what} {found!r}.{hint} Choose from: {', '.join(names)}.")


def require_one_of(what: str, found: object, choices: Iterable[object]) -> None:
    """Refuse a value that is not among ``choices``. The error calls it ``what``."""
    choices = list(choices)
    if found not in choices:
        raise unknown(what, found, choices)


def require_at_least(least: float, **values: float | None) -> None:
    """Refuse any named value below ``least``. ``None`` stands for "not set" and passes."""
    for name, value in values.items():
        if value is not None and not value >= least:
            raise ValueError(f"{name} must be at least {least}, but is {value}.")


class Diverged(ValueError):
    """Training gave weights or features that are not finite, so no score would mean anything."""
