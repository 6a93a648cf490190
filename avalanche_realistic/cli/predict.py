"""Classify photos with a trained model, and write the results as CSV."""

import csv
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from avalanche_realistic.cli.trained import add_run, add_task, open_run
from avalanche_realistic.experiments.csv_text import as_cell
from avalanche_realistic.files import replacing
from avalanche_realistic.messages import require_at_least


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the run, the photos and the table."""
    add_run(parser)
    parser.add_argument("photos", nargs="+", metavar="FILE_OR_FOLDER")
    parser.add_argument("--out", metavar="FILE", help="By default, the standard output.")
    parser.add_argument("--top", type=int, metavar="K", help="List the K most probable classes.")
    add_task(parser)


@contextmanager
def _table(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        yield sys.stdout
        return
    with (
        replacing(out) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def main(
    run: str,
    photos: list[str],
    out: str | None = None,
    top: int = 1,
    task: int | None = None,
    **options: object,
) -> None:
    """Write a row for each photo as soon as it is classified, and name those that are not."""
    require_at_least(1, top=top)
    if missing := [photo for photo in photos if not Path(photo).expanduser().exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist.")
    path = Path(out).expanduser() if out else None
    if path and path.exists() and (path.is_dir() or path.suffix.lower() != ".csv"):
        raise ValueError(f"{out} exists, and is no CSV file. Give --out another name.")
    from avalanche_realistic.experiments.predicting import listed

    if not (files := list(listed(photos))):
        raise ValueError(f"There is no image in {', '.join(photos)}.")
    learner, console = open_run(run, options), Console(stderr=True)
    names = list(map(as_cell, learner.class_names))
    top, done = min(top, len(names)), 0
    shows_rows = path is None and sys.stdout.isatty()  # a bar would be drawn over them
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=shows_rows or not console.is_terminal,
    )
    bar = progress.add_task("predict", total=len(files))

    def skip(error: ValueError) -> None:
        print(f"warning: {error}", file=sys.stderr)
        progress.advance(bar)

    rows = learner.stream(files, task, skip)
    with _table(path) as file, progress:
        writer = csv.writer(file, lineterminator="\n")
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        writer.writerow(["file", *(name + r for r in ranks for name in ("class", "probability"))])
        for photo, probabilities in rows:
            shares, labels = probabilities.sort(descending=True, stable=True)
            best = zip(labels[:top].tolist(), shares[:top].tolist(), strict=True)
            cells = (cell for label, share in best for cell in (names[label], f"{share:.6g}"))
            writer.writerow([as_cell(str(photo)), *cells])
            progress.advance(bar)
            done += 1
        if not done:
            raise ValueError("None of the files could be read.")
    unread = f" {len(files) - done:,} could not be read." if done < len(files) else ""
    print(f"Classified {done:,} of {len(files):,} images.{unread}", file=sys.stderr)
