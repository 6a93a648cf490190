"""Checks any strategy for leaks, rereading and hidden state, with evidence for each finding."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from avalanche.benchmarks import CLExperience, CLScenario
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from avalanche_realistic.evaluation.holdings import Holdings
from avalanche_realistic.evaluation.memory import find_holdings, watch
from avalanche_realistic.evaluation.probing import IMAGES, Probe
from avalanche_realistic.evaluation.reads import ReadWatcher
from avalanche_realistic.evaluation.rebuilding import Twin
from avalanche_realistic.state.fingerprint import raw_bytes

_TOLERANCE = 1e-3  # of the largest logit; rounding stays far below it
_BOOKKEEPING, _BOOKKEEPING_PER_SAMPLE = 4096, 16  # the most bytes in one such attribute
_LOWEST = -1e6  # stands for any lower logit, and for that of a class without a column


class Finding(NamedTuple):
    """Holds the outcome of one check of :func:`audit`.

    ``check`` is its name, and ``evidence`` says what was measured, whether or not it ``passed``.
    """

    check: str
    passed: bool
    evidence: str


def audit(strategy: SupervisedTemplate, benchmark: CLScenario) -> list[Finding]:
    """Train a new strategy on any Avalanche classification benchmark, and check it.

    The checks are ``batch mates``, ``labels``, ``evaluation``, ``single pass``, ``other tasks``,
    ``declared state`` and ``rebuilding``. An offline strategy fails ``single pass`` by design.
    ``docs/audit.md`` describes them, and what they cannot see.
    """
    earlier, rest = _before_the_last_task(benchmark)
    if strategy.clock.train_exp_counter:
        raise ValueError("An audit trains the strategy itself, but this one is trained already.")
    probe, watcher = Probe(benchmark), ReadWatcher(benchmark)
    watch(strategy)
    rebuilding = _Rebuilding(strategy, probe)
    strategy.plugins = [*strategy.plugins, watcher]
    try:
        with watcher.counts.counting():
            strategy.train(earlier)
            rebuilding.go_on(rest)
    finally:
        strategy.plugins.remove(watcher)

    undeclared = _undeclared(strategy, sum(len(task.dataset) for task in (*earlier, *rest)))
    findings = [
        *_leaks(strategy, probe),
        _listing("single pass", watcher.repeated, "no sample of a task was read twice"),
        _listing("other tasks", watcher.outside, "none was read outside a charged buffer"),
        _listing("declared state", undeclared, "all state has a storage kind"),
    ]
    reads = watcher.counts.now()
    findings.append(rebuilding.finding(rest))
    watcher.counts.take_back(watcher.counts.now() - reads)
    return findings


def _before_the_last_task(benchmark: CLScenario) -> tuple[list[CLExperience], list[CLExperience]]:
    """The training stream, cut in front of the last experience that has images."""
    if not {"train", "test"} <= getattr(benchmark, "streams", {}).keys():
        raise ValueError(
            "An audit needs an Avalanche benchmark with a train_stream and a test_stream, but got "
            f"a {type(benchmark).__name__}."
        )
    stream = list(benchmark.train_stream)
    filled = [place for place, experience in enumerate(stream) if len(experience.dataset)]
    if len(filled) < 2:
        raise ValueError(
            f"An audit needs two or more tasks with training images, but found {len(filled)}."
        )
    return stream[: filled[-1]], stream[filled[-1] :]


def _undeclared(strategy: SupervisedTemplate, samples: int) -> list[str]:
    """The state that has no storage kind, and bookkeeping that is too large to be only that."""
    holdings = find_holdings(strategy).holdings
    faults = [
        f"{name} ({size:,} bytes)"
        for (name, kind), size in holdings.found.items()
        if kind == "other"
    ]
    for name, value in holdings.bookkeeping:
        inside = Holdings(skip=[strategy])
        inside.add(name, value)
        inside.finish()
        if (size := inside.found.total()) > _BOOKKEEPING + _BOOKKEEPING_PER_SAMPLE * samples:
            faults.append(f"{name} ({size:,} bytes, too many for bookkeeping)")
    return faults


def _leaks(strategy: SupervisedTemplate, probe: Probe) -> list[Finding]:
    """Whether a prediction depends on its batch mates, on labels or on earlier evaluations."""
    first, own, other = probe.first, probe.first_batch, probe.last_batch
    held = _digests(strategy)
    plain = probe.logits(strategy, first, own)
    again = _compare("evaluation", "evaluated again", [plain], [probe.logits(strategy, first, own)])
    changed = [name for name, digests in _digests(strategy).items() if held.get(name) != digests]

    counts = 1, IMAGES // 2  # among many images of another task, and among a few
    mixed = [[torch.cat([own[0][:kept], other[0][kept:]]), *own[1:]] for kept in counts]
    mates = [probe.logits(strategy, first, b)[:kept] for b, kept in zip(mixed, counts, strict=True)]
    if probe.task_aware:
        swapped = "other class labels"
        relabelled = probe.logits(strategy, first, [own[0], own[1].flip(0), *own[2:]])
    else:
        swapped = "another task's experience and labels"
        relabelled = probe.logits(strategy, probe.last, [own[0], *other[1:]])
    return [
        _compare("batch mates", "beside other images", [plain[:kept] for kept in counts], mates),
        _compare("labels", f"under {swapped}", [plain], [relabelled]),
        Finding("evaluation", False, f"it changed {', '.join(changed)}") if changed else again,
    ]


class _Rebuilding:
    """Compares a strategy with a twin that has only its declared state."""

    def __init__(self, strategy: SupervisedTemplate, probe: Probe) -> None:
        self.strategy, self.probe = strategy, probe
        self.failure: str | None = None
        with self._attempt("copying the untrained strategy"):
            self.twin = Twin(strategy)

    @contextmanager
    def _attempt(self, step: str) -> Iterator[None]:
        """A twin that lacks state may fail in any way, and that is a finding."""
        try:
            yield
        except Exception as error:
            self.failure = f"{step} raised {type(error).__name__}: {error}"

    def go_on(self, rest: list[CLExperience]) -> None:
        """Hand the twin the declared state, and train the original on the rest of the stream."""
        if not self.failure:
            with self._attempt("loading the declared state"), torch.random.fork_rng():
                self.twin.take_declared_state()
        self.random = random.getstate(), np.random.get_state(), int(torch.randint(2**62, ()))
        self.expected = self._before_and_after(self.strategy, rest)

    def _before_and_after(
        self, strategy: SupervisedTemplate, rest: list[CLExperience]
    ) -> tuple[list[Tensor], list[Tensor]]:
        random.setstate(self.random[0])
        np.random.set_state(self.random[1])
        torch.manual_seed(self.random[2])
        with _deterministic():
            before = self.probe.both(strategy)
            strategy.train(rest)
            return before, self.probe.both(strategy)

    def finding(self, rest: list[CLExperience]) -> Finding:
        """Train the twin on the rest of the stream too, and compare the two."""
        if not self.failure:
            with self._attempt("the rebuilt strategy"), self.twin.active() as twin:
                before, after = self._before_and_after(twin, rest)
        if self.failure:
            return Finding("rebuilding", False, self.failure)
        change = "rebuilt from its declared state"
        at_once = _compare("rebuilding", change, self.expected[0], before)
        later = _compare("rebuilding", f"{change} and trained further", self.expected[1], after)
        return later if at_once.passed else at_once


@contextmanager
def _deterministic() -> Iterator[None]:
    """Without this, two equal trainings on a GPU would differ."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _compare(
    check: str, change: str, expected: Sequence[Tensor], found: Sequence[Tensor]
) -> Finding:
    width = max(logits.shape[1] for logits in (*expected, *found))
    before, after = (
        torch.cat([F.pad(x.float(), (0, width - x.shape[1]), value=_LOWEST) for x in side])
        for side in (expected, found)
    )
    before, after = before.clamp(min=_LOWEST), after.clamp(min=_LOWEST)
    scale = before.where(before > -999, 0).abs().max().clamp(min=1e-6)  # masked classes aside
    moved, flipped = (after - before).abs().max(), int((after.argmax(1) != before.argmax(1)).sum())
    evidence = (
        f"{change}: logits moved by {moved:.2g}, {flipped} of {len(before)} predictions changed"
    )
    return Finding(check, bool(moved <= _TOLERANCE * scale), evidence)


def _digests(strategy: SupervisedTemplate) -> dict[str, list[str]]:
    digests: dict[str, list[str]] = {}
    for name, tensor in find_holdings(strategy).holdings.tensors:
        digests.setdefault(name, []).append(xxh3_64_hexdigest(raw_bytes(tensor)))
    return digests


def _listing(check: str, faults: list[str], otherwise: str) -> Finding:
    return Finding(check, not faults, "; ".join(faults[:4]) or otherwise)
