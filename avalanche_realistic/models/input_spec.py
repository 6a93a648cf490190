"""What a backbone expects of its input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputSpec:
    """``None`` stands for "anything", or for "no normalisation"."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
