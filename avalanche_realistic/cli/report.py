"""Write tables, figures and a page from finished runs."""

from argparse import ArgumentParser
from pathlib import Path

from avalanche_realistic.experiments.measures import MEASURES, Layout


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the folders and the layout."""
    parser.add_argument("folder", help="Every run in and below it is used.")
    parser.add_argument("--out", help="By default report/ in that folder.")
    parser.add_argument(
        "--columns",
        nargs="+",
        metavar="NAME",
        help=f"The LaTeX table's columns for each data set, from: {', '.join(MEASURES)}.",
    )
    parser.add_argument("--baseline", help="Show each method's paired difference from this one.")


def write(folder: Path, out: Path | None, layout: Layout) -> None:
    """Write the report, and print where it is and what it warns of."""
    from avalanche_realistic.experiments.report import report

    written, warnings = report(folder, out, layout)
    for warning in warnings:
        print(f"warning: {warning}")
    print(f"Wrote {' and '.join(map(str, written))}")


def main(
    folder: str,
    out: str | None = None,
    columns: list[str] | None = None,
    baseline: str | None = None,
) -> None:
    """Write the report of a folder."""
    layout = Layout(columns or Layout().columns, baseline)
    write(Path(folder).expanduser(), Path(out).expanduser() if out else None, layout)
