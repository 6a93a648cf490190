"""Which runs may be averaged, and which may be compared."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from avalanche_realistic.experiments import identity
from avalanche_realistic.experiments.folder import ERROR, TRIALS, read_json
from avalanche_realistic.experiments.settings import Plain, name_of

_SUBSETS = ("n_classes", "shots")
_OF_THE_STUDY = ("benchmark", "online", "evaluate_on")


def as_text(value: object) -> str:
    """Write a setting's value, the same way whatever the order of its keys."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def entry(result: Plain, path: str) -> float | None:
    """Return a dotted entry of a result, if it has that."""
    *outer, last = path.split(".")
    for key in outer:
        result = result.get(key) or {}
    return result.get(last)


@dataclass
class Group:
    """Runs whose identities differ only in their seed.

    :param chosen: The values that a search chose for them.
    """

    results: list[Plain]
    name: str = ""
    chosen: Plain = field(default_factory=dict)

    @property
    def settings(self) -> Plain:
        """The settings of the first run."""
        return self.results[0]["settings"]

    @property
    def leaks(self) -> list[str]:
        """The options that let a prediction depend on more than its own image."""
        return self.results[0]["leaks"]

    @property
    def marks(self) -> list[str]:
        """What a reader must know before comparing the scores with others."""
        settings = self.settings
        subsampled = settings["per_class"] or any(settings["benchmark"].get(k) for k in _SUBSETS)
        marks = [f"leak: {leak}" for leak in self.leaks] + ["subsampled"] * bool(subsampled)
        marks += [settings["precision"]] * (settings["precision"] != "float32")
        return marks + ["task-aware"] * bool(settings["benchmark"].get("task_aware"))

    @property
    def published(self) -> Plain:
        """The published scores, if the runs followed their protocol."""
        found = (result["settings"]["published"] for result in self.results)
        return next((published for published in found if published.get("matches")), {})

    def by_seed(self, path: str) -> dict[int, float]:
        """Return a dotted entry of each result, or nothing if one lacks it."""
        found = {result["settings"]["seed"]: entry(result, path) for result in self.results}
        known = {seed: value for seed, value in found.items() if value is not None}
        return known if len(known) == len(found) else {}

    def mean(self, path: str) -> float | None:
        """Return an entry's mean over the seeds."""
        return fmean(values.values()) if (values := self.by_seed(path)) else None

    def spread(self, path: str) -> float | None:
        """Return an entry's sample standard deviation over the seeds."""
        return stdev(values.values()) if len(values := self.by_seed(path)) > 1 else None


@dataclass
class Study:
    """Groups on the same data under the same rules.

    :param parts: The data's name, and then each rule.
    """

    groups: list[Group]
    parts: list[str]

    @property
    def title(self) -> str:
        """The data and the rules in one line."""
        return "; ".join(self.parts)

    def by_setting(self) -> dict[str, list[Group]]:
        """Sort the groups by how their classes were put into tasks."""
        found = defaultdict(list)
        for group in self.groups:
            found[group.settings["setting"]].append(group)
        return found


class Collection(NamedTuple):
    """All that a folder holds.

    :param problems: A line on each run that could not be used.
    :param searches: The record of each search that has ended.
    """

    studies: list[Study]
    problems: list[str]
    searches: list[Plain]


def _title_parts(result: Plain) -> list[str]:
    settings, tasks = result["settings"], len(result["task_classes"])
    learned = len(result["accuracy_after_task"])
    parts = [
        ", ".join(dict.fromkeys(result["class_sources"])),
        f"{tasks} tasks" if learned >= tasks else f"{learned} of {tasks} tasks",
        "online" if settings["online"] else "offline",
    ]
    if domains := result.get("task_domains"):
        parts.append(f"domains {', '.join(sorted(set(domains)))}")
    if settings["per_class"]:
        parts.append("{} + {} images of each class".format(*settings["per_class"]))
    parts += [f"{key} {as_text(value)[:30]}" for key, value in settings["benchmark"].items()]
    return parts + ["validation images"] * (settings["evaluate_on"] == "valid")


def _traits(result: Plain) -> Plain:
    """What tells a run from others of its study, apart from the seed, as dotted keys."""
    run = identity.of_result(result)
    finisher = result["versions"].get("finished by")
    shared = "weights", "seed", "experiences", "stop_after", "per_class"  # hashes tell the rest
    return {k: v for k, v in identity.flatten(run["settings"]).items() if k not in shared} | {
        "version": f"{run['version']} to {finisher}" if finisher else run["version"],
        "weights": run["weights"],
        "code": run["code"],
    }


def _variants(result: Plain) -> list[str]:
    """Say where a budget has cut a covariance, which makes a method our variant of the paper's."""
    forms = (size for name, size in result.get("sized", {}).items() if name.endswith("covariance"))
    named = (form if isinstance(form, str) else f"rank-{form}" for form in forms)
    return [f"{name} covariance" for name in named if name != "full"]


def _name_apart(groups: list[Group]) -> None:
    """Name each group by its label and budget, and by what else differs under those two."""
    alike = defaultdict(list)
    for group in groups:
        alike[name_of(group.settings), group.settings["memory_budget"]].append(group)
    for (label, budget), same in alike.items():
        traits = [_traits(group.results[0]) for group in same]
        keys = dict.fromkeys(key for one in traits for key in one)
        differing = [key for key in keys if len({as_text(t.get(key)) for t in traits}) > 1]
        implied = {"backbone": "weights", "method": "code"}
        hidden = {"setting", *(implied.get(key) for key in differing)}
        if "version" in differing:  # it stands for the options that only some versions have
            hidden |= {
                k for k in keys if k.startswith("options.") and any(k not in t for t in traits)
            }
        if all(group.chosen for group in same):  # a search may choose anew for each setting
            hidden |= set.intersection(*(set(identity.flatten(group.chosen)) for group in same))
        shown = [key for key in differing if key not in hidden]
        places = {as_text([t.get(key) for key in ("setting", *shown)]) for t in traits}
        if len(places) < len(same):  # two rows of one table never share a name
            shown = [key for key in differing if key != "setting"]
        for group, own in zip(same, traits, strict=True):
            short = own | {key: own[key] and own[key][:8] for key in implied.values()}
            notes = [f"{budget:g} MB"] if budget is not None else []
            notes += _variants(group.results[0])
            notes += [f"{key.removeprefix('options.')}={as_text(short.get(key))}" for key in shown]
            group.name = f"{label} ({', '.join(notes)})" if notes else label


def _read_searches(folder: Path) -> tuple[list[Plain], dict[Path, Plain | None]]:
    """Read the searches, and for each final run its chosen values, or ``None`` if overturned."""
    paths = sorted(folder.rglob(f"{TRIALS}/search-*.json"))
    searches = list(map(read_json, paths))
    chosen = {
        path.parent.parent / name: values if values == search["winner"] else None
        for path, search in zip(paths, searches, strict=True)
        for name, values in search["chosen"].items()
    }
    return searches, chosen


def _read_runs(folder: Path, problems: list[str]) -> list[tuple[Plain, Plain]]:
    """Read each result with its identity, and add a line to ``problems`` for each that is bad."""
    runs, hashes = [], defaultdict(set)
    for path in sorted(folder.rglob("result.json")):
        place = path.parent.relative_to(folder).as_posix()
        try:
            result = read_json(path) | {"folder": place}
            _title_parts(result), _traits(result)
            runs.append((result, run := identity.of_result(result)))
            if "identity" in result:
                hashes[identity.data_by_name(result)].add(run["data"])
        except (ValueError, KeyError, TypeError) as error:
            problems.append(f"{place} cannot be read: {error}")
    for _, run in runs:  # a run of 0.2.0 stands beside later ones on files of the same names
        if len(later := hashes.get(run["data"], set())) == 1:
            run["data"] = min(later)
    return runs


def collect(folder: Path) -> Collection:
    """Sort the finished runs in and below a folder into studies and groups."""
    found: dict[str, tuple[list[str], dict[str, Group]]] = {}
    searches, chosen = _read_searches(folder)
    problems: list[str] = []
    for result, run in _read_runs(folder, problems):
        place, parts = Path(result["folder"]), _title_parts(result)
        # Of the title's parts, the second has the number of tasks.
        rules = as_text([run["data"], parts[1], *map(run["settings"].get, _OF_THE_STUDY)])
        traits, seed = as_text(_traits(result)), run["settings"]["seed"]
        if place.parent.name == TRIALS and run["settings"]["evaluate_on"] == "valid":
            continue
        if (values := chosen.get(folder / place, {})) is None:
            problems.append(f"{place} has values that a later search overturned, and is left out.")
            continue
        group = found.setdefault(rules, (parts, {}))[1].setdefault(traits, Group([], chosen=values))
        if any(other["settings"]["seed"] == seed for other in group.results):
            problems.append(f"{place} repeats another run, and is left out.")
        else:
            group.results.append(result)
    for path in sorted(folder.rglob(ERROR)):
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        last = next((line for line in reversed(lines) if line[:1].strip()), "")
        if not path.with_name("result.json").exists():
            problems.append(f"{path.parent.relative_to(folder)} failed: {last}")
    if not found:
        raise ValueError(f"There is no finished run in or below {folder}. {' '.join(problems[:3])}")
    studies = [Study(list(groups.values()), parts) for parts, groups in found.values()]
    titles = Counter(study.title for study in studies)
    for study, rules in zip(studies, found, strict=True):
        if titles[study.title] > 1:
            study.parts.append(f"data {identity.short_hash(rules)}")
        _name_apart(study.groups)
        study.groups.sort(key=lambda g: (g.settings["setting"], -(g.mean("last_accuracy") or 0)))
    return Collection(studies, problems, searches)
