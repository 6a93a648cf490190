"""The values that a search may try, and the order in which it proposes them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from avalanche_realistic.experiments.settings import Plain
from avalanche_realistic.experiments.signatures import parse_arguments

Sampler = Literal["tpe", "random"]
_WAVE = 4  # trials proposed at once. It is fixed, so that --jobs changes no proposal.
_EDGE = 0.05  # the share of a range, at either end, that counts as its edge


@dataclass
class Range:
    """All numbers from ``low`` to ``high``: whole ones, if both ends are whole."""

    low: int | float
    high: int | float
    log: bool = False

    def is_edge(self, value: float) -> bool:
        """Tell whether a value lies near an end beyond which a better one might be."""
        scale: Callable[[float], float] = math.log if self.log else float
        place = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return place >= 1 - _EDGE or (place <= _EDGE and self.low != 0)


def _dimensions(written: Plain, prefix: str = "") -> Iterator[tuple[str, list[object] | Range]]:
    for name, values in written.items():
        key = prefix + str(name).replace("-", "_")
        key = key.replace("with", "addons", 1) if key.split(".")[0] == "with" else key
        if isinstance(values, dict) and values.keys() & {"low", "high"}:
            span = Range(**parse_arguments(Range, values, f"part of the range of {key}"))
            if not span.low < span.high or (span.log and span.low <= 0):
                raise ValueError(f"The range of {key} needs low < high, and with log, 0 < low.")
            yield key, span
        elif isinstance(values, dict):
            yield from _dimensions(values, f"{key}.")
        elif isinstance(values, list) and values:
            yield key, [value for i, value in enumerate(values) if value not in values[:i]]
        else:
            raise ValueError(
                f"A search needs a list of values for {key}, or a range such as "
                f"{{low: 0.001, high: 0.1, log: true}}, but has {values!r}."
            )


@dataclass
class Space:
    """For each searched setting, by its dotted name, a list of values or a range."""

    dimensions: dict[str, list[object] | Range]

    @classmethod
    def read(cls, written: object) -> "Space":
        """Check the ``search`` of a sweep file."""
        if not isinstance(written, dict):
            raise ValueError(
                f"`search` holds lines such as `optimizer.lr: [0.001, 0.01]`, not {written!r}."
            )
        return cls(dict(_dimensions(written)))

    @property
    def size(self) -> float:
        """The number of combinations, which is infinite with a range."""
        return math.prod(
            math.inf if isinstance(values, Range) else len(values)
            for values in self.dimensions.values()
        )

    def _listed(self) -> dict[str, list[object]]:
        items = self.dimensions.items()
        return {key: [v.low, v.high] if isinstance(v, Range) else v for key, v in items}

    def grid(self) -> list[Plain]:
        """List every combination of the values."""
        listed = self._listed()
        return [dict(zip(listed, point, strict=True)) for point in product(*listed.values())]

    def examples(self) -> list[Plain]:
        """List a few combinations among which every value, and both ends of a range, occur."""
        listed = self._listed()
        count = max(map(len, listed.values()))
        return [{key: v[min(i, len(v) - 1)] for key, v in listed.items()} for i in range(count)]

    def edges(self, point: Plain) -> list[str]:
        """Name the settings whose value is the smallest (but not 0) or largest on offer."""

        def is_edge(value: float, values: list[object] | Range) -> bool:
            if isinstance(values, Range):
                return values.is_edge(value)
            numbers = [v for v in values if isinstance(v, int | float) and not isinstance(v, bool)]
            return len(numbers) > 1 and value != 0 and value in (min(numbers), max(numbers))

        return [key for key, values in self.dimensions.items() if is_edge(point[key], values)]

    def sample(
        self, trials: int, sampler: Sampler, score: Callable[[Plain], float | None]
    ) -> Iterator[list[Plain]]:
        """Propose waves of different combinations with Optuna, the same ones for the same scores.

        :param score: Gives a combination's score once its wave is over, or ``None`` if it lost.
        """
        import optuna
        from optuna import distributions, samplers

        def distribution(values: list[object] | Range) -> distributions.BaseDistribution:
            if not isinstance(values, Range):  # by place, since a value may be a list
                return distributions.CategoricalDistribution(range(len(values)))
            if isinstance(values.low, int) and isinstance(values.high, int):
                return distributions.IntDistribution(values.low, values.high, values.log)
            return distributions.FloatDistribution(values.low, values.high, values.log)

        def point_of(trial: optuna.Trial) -> Plain:
            drawn, items = trial.params, self.dimensions.items()
            return {k: drawn[k] if isinstance(v, Range) else v[drawn[k]] for k, v in items}

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        adaptive = samplers.TPESampler(n_startup_trials=_WAVE, constant_liar=True, seed=0)
        study = optuna.create_study(
            direction="maximize",
            sampler=adaptive if sampler == "tpe" else samplers.RandomSampler(seed=0),
        )
        offered = {key: distribution(values) for key, values in self.dimensions.items()}
        tried: list[Plain] = []
        while len(tried) < trials:
            size = min(trials - len(tried), _WAVE if sampler == "tpe" else trials)
            wave: list[optuna.Trial] = []
            for _ in range(50 * size):  # a repeat would waste a trial, so another is drawn
                if point_of(trial := study.ask(offered)) in tried:
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                    continue
                wave.append(trial)
                tried.append(point_of(trial))
                if len(wave) == size:
                    break
            if not wave:
                return
            yield [point_of(trial) for trial in wave]
            for trial in wave:
                study.tell(trial, score(point_of(trial)) or 0.0)
