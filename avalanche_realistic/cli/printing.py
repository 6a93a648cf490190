"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from avalanche_realistic.experiments.settings import Plain, name_of


def show(columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = False) -> None:
    """Print a table. With ``numbers``, all columns but the first are aligned to the right."""
    table = Table(*columns, box=box.SIMPLE_HEAD)
    # In a narrow terminal a long name goes on in the next line, so that no number is cut short.
    table.columns[0].no_wrap, table.columns[0].overflow = not numbers, "fold"
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right" if numbers else "left", numbers
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


def show_results(results: Sequence[Plain]) -> None:
    """Print the main figures of finished runs."""

    def row(result: Plain) -> list[str]:
        scores = (result[name] for name in ("last_accuracy", "average_accuracy", "forgetting"))
        return [
            name_of(result["settings"]) + (" (leaks)" if result["leaks"] else ""),
            *("-" if score is None else f"{100 * score:.2f}" for score in scores),
            f"{result['memory']['total_bytes'] / 1e6:,.2f}",
            str(result["train_passes"]),
            f"{result['seconds']:,.0f}",
        ]

    columns = "Method", "Last %", "Average %", "Forgetting", "MB", "Passes", "Seconds"
    show(columns, map(row, results), numbers=True)
