"""A metric value that is a table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Text loggers print it, and :class:`WandBLogger` logs it as a W&B table."""

    columns: list[str]
    rows: list[list[str | int | float | None]]

    def __str__(self) -> str:
        lines = [self.columns, *([_text(value) for value in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "".join("\n\t" + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _text(value: object) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
