"""Tables, figures and one page from a folder of runs."""

from pathlib import Path

from avalanche_realistic.experiments.report import figures, page, tables
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.files import replacing


def report(runs: Path, out: Path | None = None) -> Path:
    """Write the report of every run in and below ``runs``, and return its page."""
    out = out or runs / "report"
    studies, problems = collect(runs)
    drawn = [figures.draw(study, out, f"study{n}") for n, study in enumerate(studies, 1)]
    texts = {
        "results.csv": tables.as_csv(studies),
        "results.md": tables.as_markdown(studies),
        "results.tex": tables.as_latex(studies),
        "index.html": page.render(studies, drawn, problems),
    }
    for name, text in texts.items():
        with replacing(out / name) as scratch:
            scratch.write_text(text, encoding="utf-8", newline="")
    return out / "index.html"
