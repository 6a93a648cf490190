"""Tables, figures and one page from a folder of runs."""

from pathlib import Path

from avalanche_realistic.experiments.measures import Layout
from avalanche_realistic.experiments.report import figures, latex, page, tables
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.files import replacing


def report(
    runs: Path, out: Path | None = None, layout: Layout | None = None
) -> tuple[list[Path], list[str]]:
    """Write the report of every run in and below ``runs``.

    Returns the page and, if ``pdflatex`` is installed, the compiled tables; and the warnings.
    """
    out, layout = out or runs / "report", layout or Layout()
    found = collect(runs)
    sections = tables.sections(found, layout.baseline)
    warnings = tables.search_warnings(found.searches)
    drawn = figures.draw(found.studies, out)
    texts = {
        "results.csv": tables.summary_csv(found.studies),
        "runs.csv": tables.runs_csv(found.studies),
        "results.md": tables.as_markdown(sections, warnings),
        "results.tex": latex.paper_tables(found.studies, layout.columns),
        "tables.tex": latex.DOCUMENT,
        "index.html": page.render(sections, drawn, warnings, found.problems),
    }
    for name, text in texts.items():
        with replacing(out / name) as scratch:
            scratch.write_text(text, encoding="utf-8", newline="")
    failure = latex.compile_tables(out)
    if failure:
        return [out / "index.html", out / "results.tex"], [*warnings, failure]
    return [out / "index.html", out / "tables.pdf"], warnings
