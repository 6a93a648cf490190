"""The results as rows, for the page, Markdown and CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from avalanche_realistic.experiments import identity
from avalanche_realistic.experiments.csv_text import as_cell
from avalanche_realistic.experiments.measures import MEASURES, Measure
from avalanche_realistic.experiments.recipes import published_score
from avalanche_realistic.experiments.report import comparisons
from avalanche_realistic.experiments.report.groups import Collection, Group, Study, as_text, entry
from avalanche_realistic.experiments.settings import Plain, name_of
from avalanche_realistic.messages import unknown

Row = dict[str, str]
PUBLISHED = "Published scores beside ours"


@dataclass
class Table:
    """Rows of text, without the columns that are empty or the same throughout.

    :param kept: Columns that stay even where they are constant.
    :ivar constant: The value of each other constant column, to be stated once.
    """

    caption: str
    rows: list[Row]
    kept: tuple[str, ...] = ("Method", "Last %")
    constant: Row = field(init=False)
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        names = dict.fromkeys(name for row in self.rows for name in row)
        self.rows = [{name: row.get(name, "") for name in names} for row in self.rows]
        filled = [name for name in names if any(row[name] for row in self.rows)]
        varying = {name for name in filled if len({row[name] for row in self.rows}) > 1}
        self.columns = [name for name in filled if name in varying or name in self.kept]
        self.constant = {name: self.rows[0][name] for name in filled if name not in self.columns}

    @property
    def note(self) -> str:
        """The constant columns in one line."""
        parts = "; ".join(f"{name}: {value}" for name, value in self.constant.items())
        return parts and f"In every row. {parts}."

    def is_numeric(self, column: str) -> bool:
        """Tell whether a column holds numbers, which are aligned to the right."""
        return all(re.fullmatch(r"([-+±\d.e ]|to)*", row[column]) for row in self.rows)


def cell(group: Group, measure: Measure) -> str:
    """Write a mean over the seeds, with the standard deviation if it is a percentage."""
    mean, spread = group.mean(measure.path), group.spread(measure.path)
    if mean is None:
        return ""
    has_spread = spread is not None and measure.is_percent
    return measure.text(mean) + (f" ± {measure.text(spread or 0)}" if has_spread else "")


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else as_text(value).strip('"')


def _front(group: Group) -> Row:
    return {
        "Method": group.name,
        "Setting": group.settings["setting"],
        "Backbone": group.settings["backbone"],
        "Seeds": str(len(group.results)),
    }


def _back(group: Group) -> Row:
    return {
        "Published %": published_score(group.published),
        "Marks": "; ".join(group.marks),
        "Chosen": ", ".join(f"{key}={_value(value)}" for key, value in group.chosen.items()),
    }


def row(group: Group) -> Row:
    """Write all that the tables show of one group."""
    return _front(group) | {m.title: cell(group, m) for m in MEASURES.values()} | _back(group)


def _differences(study: Study, baseline: str) -> Iterator[Row]:
    for group, base in comparisons.pairs(study, baseline):
        found = {"Method": group.name, "Setting": group.settings["setting"], "Baseline": base.name}
        for name in ("last", "average"):
            measure, title = MEASURES[name], name.capitalize()
            scores = group.by_seed(measure.path), base.by_seed(measure.path)
            if gap := comparisons.paired_difference(*scores):
                found |= {"Pairs": str(gap.pairs), f"Δ {title}": f"{100 * gap.mean:+z.1f}"}
                if gap.margin is not None:
                    low, high = (100 * (gap.mean + side * gap.margin) for side in (-1, 1))
                    found[f"{title}, 95% interval"] = f"{low:+z.1f} to {high:+z.1f}"
        yield found


def _reproductions(studies: list[Study]) -> Iterator[Row]:
    for study, group, measure, published, ours in comparisons.reproductions(studies):
        spread = group.spread(MEASURES[measure].path)
        yield {
            "Method": group.name,
            "Data": "; ".join(study.parts[:3]),
            "Seeds": str(len(group.results)),
            "Accuracy": measure,
            "Published %": f"{100 * published:.2f}",
            "Ours %": f"{100 * ours:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}"),
            "Difference": f"{100 * (ours - published):+z.2f}",
            "Marks": "; ".join(group.marks),
            "Source": str(group.published.get("source", "")),
        }


def _search_name(search: Plain) -> str:
    budget = [] if search["memory_budget"] is None else [f"{search['memory_budget']:g} MB"]
    details = [*search["data"], search["setting"], *budget]
    return f"{search['name']} ({', '.join(details)})"


def _trials(search: Plain) -> Table:
    score = f"Validation {search['goal'].replace('_', ' ')} %"
    most = max(trial["tasks"] for trial in search["trials"])

    def outcome(trial: Plain) -> str:
        if trial["values"] == search["winner"]:
            return "chosen"
        return trial.get("lost") or "stopped early" * (trial["tasks"] < most)

    rows = [
        {key: _value(value) for key, value in trial["values"].items()}
        | {"Tasks": str(trial["tasks"] or "")}
        | {score: "" if trial["score"] is None else f"{100 * trial['score']:.2f}"}
        | {"Outcome": outcome(trial)}
        for trial in search["trials"]
    ]
    return Table(_search_name(search), rows, (*search["trials"][0]["values"], score, "Outcome"))


def search_warnings(searches: list[Plain]) -> list[str]:
    """Warn of each winner at the edge of its grid, and of unequal numbers of trials."""
    warnings = [
        f"{_search_name(search)} chose {key}={_value(search['winner'][key])}, at the edge of its "
        "grid. A better value may lie beyond."
        for search in searches
        for key in search["edges"]
    ]
    counts = dict.fromkeys((search["name"], len(search["trials"])) for search in searches)
    if len({count for _, count in counts}) > 1:
        listed = ", ".join(f"{name} {count}" for name, count in counts)
        warnings.append(f"The methods had unequal numbers of trials: {listed}.")
    return warnings


def sections(found: Collection, baseline: str | None) -> dict[str, list[Table]]:
    """Arrange all tables under their headings."""
    groups = [group for study in found.studies for group in study.groups]
    if baseline is not None and not any(comparisons.is_called(g, baseline) for g in groups):
        raise unknown("baseline", baseline, dict.fromkeys(name_of(g.settings) for g in groups))
    arranged = {}
    for study in found.studies:
        rows = list(map(row, study.groups))
        measures = [m.title for m in MEASURES.values()] if len(rows) == 1 else ["Last %"]
        arranged[study.title] = [Table("", rows, ("Method", *measures))]
        if baseline is not None and (rows := list(_differences(study, baseline))):
            kept = "Method", "Δ Last", "Last, 95% interval", "Δ Average", "Average, 95% interval"
            arranged[study.title].append(Table("Differences in points, paired by seed", rows, kept))
    if rows := list(_reproductions(found.studies)):
        arranged[PUBLISHED] = [Table("", rows, ("Method", "Published %", "Ours %", "Difference"))]
    if found.searches:
        arranged["Trials of the searches"] = list(map(_trials, found.searches))
    return arranged


def _as_csv(rows: Iterable[Mapping[str, object]]) -> str:
    listed, stream = list(rows), io.StringIO()
    writer = csv.DictWriter(stream, list(dict.fromkeys(name for one in listed for name in one)))
    writer.writeheader()
    writer.writerows({name: as_cell(value) for name, value in one.items()} for one in listed)
    return stream.getvalue()


def summary_csv(studies: list[Study]) -> str:
    """Write one row for each group, with unrounded means and standard deviations."""

    def numbers(group: Group) -> Iterator[tuple[str, float | None]]:
        for _, path, *_ in MEASURES.values():
            yield from ((path, group.mean(path)), (f"{path} s.d.", group.spread(path)))

    return _as_csv(
        {"Study": study.title, **_front(group), **dict(numbers(group)), **_back(group)}
        for study in studies
        for group in study.groups
    )


def runs_csv(studies: list[Study]) -> str:
    """Write one row for each run, with its scores and every setting that decided them."""

    def one(study: Study, group: Group, result: Plain) -> Plain:
        run = identity.of_result(result)
        settings = identity.flatten(run["settings"])
        return {
            **{"study": study.title, "name": group.name, "seed": settings["seed"]},
            **{measure.path: entry(result, measure.path) for measure in MEASURES.values()},
            **{"seconds": result["seconds"], "marks": "; ".join(group.marks)},
            **{k: as_text(v) if isinstance(v, list | dict) else v for k, v in settings.items()},
            **{"version": run["version"], "folder": result["folder"]},
        }

    return _as_csv(one(s, g, result) for s in studies for g in s.groups for result in g.results)


def as_markdown(arranged: dict[str, list[Table]], warnings: list[str]) -> str:
    """Write the page's tables in Markdown."""

    def text(words: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", " ".join(words.split()))

    blocks = [f"**Warning.** {text(warning)}" for warning in warnings]
    for heading, tables in arranged.items():
        blocks.append(f"## {text(heading)}")
        for table in tables:
            rule = ["--:" if table.is_numeric(name) else "---" for name in table.columns]
            lines = [
                table.columns,
                rule,
                *([r[name] for name in table.columns] for r in table.rows),
            ]
            grid = "\n".join(f"| {' | '.join(map(text, line))} |" for line in lines)
            blocks += [table.caption and f"### {text(table.caption)}", grid, text(table.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"
