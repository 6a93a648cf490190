"""The results as papers print them: methods by data sets."""

import shutil
import subprocess
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from avalanche_realistic.experiments.measures import MEASURES, Measure
from avalanche_realistic.experiments.report.groups import Group, Study
from avalanche_realistic.experiments.report.tables import cell

DOCUMENT = r"""\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{booktabs}
\extrafloats{500}
\pagestyle{empty}
\begin{document}
\input{results}
\end{document}
"""
_MOST_COLUMNS, _MOST_ROWS = 4, 40  # of numbers in one table, which then fits an article's page
_LONGEST_NAME = 28  # characters; the column of longer names is wrapped
_SYMBOLS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_SYMBOLS |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_SYMBOLS |= {"[": "{[}", "]": "{]}", "*": "{*}", **{mark: f"\\{mark}" for mark in "&%$#_{}"}}
_SYMBOLS |= {'"': r"\texttt{\char34}", "≤": r"$\leq$", "≥": r"$\geq$", "−": "$-$"}
_SYMBOLS |= {
    letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}


def escape(text: str) -> str:
    r"""Write text so that LaTeX prints it as it is.

    >>> print(escape("er_ace, λ at 50%"))
    er\_ace, $\lambda$ at 50\%
    """
    return " ".join(unicodedata.normalize("NFC", text).split()).translate(str.maketrans(_SYMBOLS))


class _Stream(NamedTuple):
    """One study in one setting: what a table has a block of columns for."""

    parts: list[str]
    groups: dict[str, Group]


def _headings(streams: list[_Stream]) -> Iterator[list[str]]:
    """Name each stream's data and, in further lines, what tells it from others on that data."""
    for stream in streams:
        data, *rules = stream.parts
        alike = [other.parts for other in streams if other.parts[0] == data]
        count = data.count(", ") + 1
        name = f"{count} data sets" if count > 1 and len(data) > _LONGEST_NAME else data
        yield [name, *(rule for rule in rules if not all(rule in parts for parts in alike))]


def _column(stream: _Stream, measure: Measure) -> dict[str, str]:
    """Write each method's cell. The best that uses no leak is bold, as are all that round to it."""
    means = {n: m for n, g in stream.groups.items() if (m := g.mean(measure.path)) is not None}
    fair = [mean for name, mean in means.items() if not stream.groups[name].leaks]
    best = measure.text(max(fair, key=lambda mean: measure.sign * mean)) if fair else None
    cells = {}
    for name, mean in means.items():
        group = stream.groups[name]
        text = cell(group, measure).replace(" ± ", r"\,$\pm$\,")
        text = f"$-${text[1:]}" if text.startswith("-") else text
        if group.leaks:
            text += r"$^\dagger$"
        elif measure.text(mean) == best:
            text = rf"\textbf{{{text}}}"
        cells[name] = text
    return cells


def _caption(streams: list[_Stream]) -> str:
    groups = [group for stream in streams for group in stream.groups.values()]
    fewest, most = (pick(len(group.results) for group in groups) for pick in (min, max))
    seeds = str(most) if fewest == most else f"{fewest} to {most}"
    shared = [part for part in streams[0].parts[1:] if all(part in s.parts for s in streams)]
    sentences = [
        "One seed." if most == 1 else f"Mean ± standard deviation over {seeds} seeds.",
        "The best is in bold.",
        f"Protocol: {'; '.join(shared)}." if shared else "",
    ]
    leaks = dict.fromkeys(leak for group in groups for leak in group.leaks)
    note = rf" $\dagger$: with a leak ({escape(', '.join(leaks))})." if leaks else ""
    return escape(" ".join(sentences)) + note


def _table(streams: list[_Stream], headings: list[list[str]], measures: list[Measure]) -> list[str]:
    width = len(measures)
    columns = [_column(stream, measure) for stream in streams for measure in measures]
    names = list(dict.fromkeys(name for stream in streams for name in stream.groups))
    first = r"p{11em}" if max(map(len, names)) > _LONGEST_NAME else "l"
    stacks = (r" \\ ".join(map(escape, lines)) for lines in headings)
    blocks = [rf"\multicolumn{{{width}}}{{c}}{{\shortstack{{{stack}}}}}" for stack in stacks]
    starts = range(2, len(columns) + 2, width)
    lines = []
    for start in range(0, len(names), _MOST_ROWS):
        rows = [
            " & ".join([escape(name), *(column.get(name, "--") for column in columns)]) + r" \\"
            for name in names[start : start + _MOST_ROWS]
        ]
        lines += [
            r"\begin{table}[!htbp]",
            r"\centering\small",
            rf"\caption{{{_caption(streams)}}}",
            r"\smallskip",
            rf"\begin{{tabular}}{{{first}{'r' * len(columns)}}}",
            r"\toprule",
            " & ".join(["", *blocks]) + r" \\",
            " ".join(rf"\cmidrule(lr){{{at}-{at + width - 1}}}" for at in starts),
            " & ".join(["Method", *[escape(m.title) for m in measures] * len(streams)]) + r" \\",
            *(r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""),
        ]
    return lines


def paper_tables(studies: list[Study], columns: list[str]) -> str:
    """Write a table with these measures for each data set, or several if one would be too wide."""
    streams = [
        _Stream([*study.parts, setting.replace("_", "-")], {group.name: group for group in groups})
        for study in studies
        for setting, groups in study.by_setting().items()
    ]
    headings, measures = list(_headings(streams)), [MEASURES[name] for name in columns]
    step = max(1, _MOST_COLUMNS // len(measures))
    lines = [r"% Needs \usepackage{booktabs}."]
    for at in range(0, len(streams), step):
        lines += _table(streams[at : at + step], headings[at : at + step], measures)
    return "\n".join(lines)


def compile_tables(out: Path) -> str | None:
    """Make ``tables.pdf`` from ``tables.tex``, or return why that could not be done."""
    (out / "tables.pdf").unlink(missing_ok=True)
    if shutil.which("pdflatex") is None:
        return "pdflatex is not installed, so the LaTeX tables were not compiled."
    flags = "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"
    done = subprocess.run(
        ["pdflatex", *flags, "tables.tex"], cwd=out, capture_output=True, stdin=subprocess.DEVNULL
    )
    (out / "tables.aux").unlink(missing_ok=True)
    if done.returncode:
        return f"pdflatex could not compile the tables. {out / 'tables.log'} says why."
    (out / "tables.log").unlink()
    return None
