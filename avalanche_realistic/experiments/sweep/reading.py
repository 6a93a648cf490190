"""From a sweep's file to its runs and searches, all checked before any starts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from math import prod
from pathlib import Path

from avalanche_realistic.experiments import assemble, identity, recipes
from avalanche_realistic.experiments.measures import Layout
from avalanche_realistic.experiments.settings import Plain, Settings, nested
from avalanche_realistic.experiments.signatures import parse_arguments
from avalanche_realistic.experiments.sweep.jobs import Job, Stages, Verifier, placed
from avalanche_realistic.experiments.sweep.search import Search, Tuning
from avalanche_realistic.experiments.sweep.space import Space
from avalanche_realistic.messages import require_one_of

_AXES = {"data": "data", "settings": "setting", "budgets": "memory_budget", "seeds": "seed"}
_STREAM_AXES = ("imbalance", "tail", "repeats", "disjoint", "blurry", "shots")  # of the benchmark
_AXES |= {name: f"benchmark.{name}" for name in _STREAM_AXES}
_KEYS = ("common", "methods", "search", "tuning", "slurm", "report", *_AXES)
_MOST_RUNS = 10_000


@dataclass
class Sweep:
    """All that a sweep's file asks for.

    :param runs: The runs that need no search.
    :param slurm: The file's Slurm parameters.
    :param layout: How its report is laid out.
    """

    runs: list[Settings] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    slurm: Plain = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)

    @property
    def size(self) -> int:
        """The number of runs and trials, if each trial is run once."""
        return len(self.runs) + sum(int(s.trials) + len(s.seeds) for s in self.searches)

    def stages(self) -> list[Stages]:
        """Find out where the plain runs and each search stand, in this order."""
        plain, verify = iter([[Job(settings) for settings in self.runs]]), Verifier()
        return [Stages(waves, verify) for waves in (plain, *(s.waves() for s in self.searches))]


def read_sweep(name_or_path: str, out: Path, **given: object) -> Sweep:
    """Read a shipped sweep or a file, and give each run a folder in ``out``.

    :param given: Settings for all runs, above the file's. A setting given here is not searched.
    """
    written = {k: v for k, v in recipes.read_named("sweeps", name_or_path).items() if v is not None}
    for key in written:
        require_one_of("key of a sweep", key, _KEYS)
    flags, common = recipes.as_settings(given), recipes.as_settings(written.get("common", {}))
    common.setdefault("wandb_group", out.resolve().name)
    fixed = identity.flatten(flags)
    axes = {_AXES[key]: written[key] for key in _AXES if key in written and _AXES[key] not in fixed}
    for key, listed in {"methods": written.get("methods"), **axes}.items():
        if not isinstance(listed, list) or not listed:
            raise ValueError(f"A sweep needs a list of {key}, such as [a, b], but has {listed!r}.")
    _limit(len(written["methods"]) * prod(map(len, axes.values())))
    layers = {
        name: [recipes.as_settings(v if isinstance(v, dict) else nested({name: v})) for v in values]
        for name, values in axes.items()
    }
    seeds = layers.pop("seed", [{}])

    report = parse_arguments(Layout, recipes.as_keys(written.get("report", {})), "key of `report`")
    sweep = Sweep(slurm=recipes.as_keys(written.get("slurm", {})), layout=Layout(**report))
    for entry, *point in product(map(_entry, written["methods"]), *layers.values()):
        own = {k: v for k, v in entry.items() if k not in ("search", "tuning")}
        values = reduce(recipes.merge, [common, own, *point])
        space = Space.read(entry.get("search", written.get("search", {})) or {})
        for key in fixed:
            space.dimensions.pop(key, None)
        if not space.dimensions:
            sweep.runs += [placed(_resolve(recipes.merge(values, s), flags), out) for s in seeds]
            continue
        asked = (recipes.as_keys(layer.get("tuning") or {}) for layer in (written, entry))
        tuning = Tuning(**parse_arguments(Tuning, reduce(recipes.merge, asked), "key of `tuning`"))
        values = recipes.merge(values, flags)
        numbers = dict.fromkeys(recipes.resolve(**values | seed).seed for seed in seeds)
        sweep.searches.append(Search(values, space, tuning, list(numbers), out.resolve()))
    sweep.runs = list({settings.out: settings for settings in sweep.runs}.values())
    _limit(sweep.size)
    _check(sweep)
    return sweep


def _limit(count: int) -> None:
    if count > _MOST_RUNS:
        raise ValueError(f"This sweep has {count:,} runs, over the limit of {_MOST_RUNS:,}.")


def _entry(entry: object) -> Plain:
    if isinstance(entry, str):
        return {"recipe" if entry in recipes.shipped("recipes") else "method": entry}
    return recipes.as_settings(entry)


def _resolve(values: Plain, flags: Plain) -> Settings:
    settings = recipes.resolve(**recipes.merge(values, flags))
    if values.get("published"):  # the file itself then describes the published experiment
        whole = "data" in values or "recipe" in values
        protocol = (
            recipes.resolve(**recipes.merge(values, {"as_published": True})) if whole else None
        )
        recipes.mark_protocol(settings, protocol)
    return settings


def _examples(sweep: Sweep) -> Iterator[Settings]:
    yield from sweep.runs
    for search in sweep.searches:
        yield from map(search.settings, search.space.examples())


def _check(sweep: Sweep) -> None:
    """Refuse a mistyped option now, and not when its run's turn has come."""
    names = [search.name for search in sweep.searches]
    for search in sweep.searches:
        if names.count(search.name) > 1:
            raise ValueError(f"Two searches are both {search.base.name!r}. Give each a label.")
    examples = list(_examples(sweep))
    distinct = {
        json.dumps([s.method, s.options, s.addons, s.optimizer, s.schedule]): s for s in examples
    }
    for settings in distinct.values():
        assemble.check(settings)
    if sweep.layout.baseline is not None:
        require_one_of("baseline", sweep.layout.baseline, dict.fromkeys(s.name for s in examples))
