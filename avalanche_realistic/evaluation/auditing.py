"""Checks any strategy for leaks, rereading and hidden state, with evidence for each finding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.evaluation.memory import find_holdings, measure_memory
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.evaluation.reads import ReadWatcher
from avalanche_realistic.state.cache import raw_bytes

_IMAGES = 8  # of a task, in a probe
_TOLERANCE = 1e-3  # of the largest logit; rounding stays far below it


class Finding(NamedTuple):
    """The outcome of one check. ``evidence`` says what was measured, also if it passed."""

    check: str
    passed: bool
    evidence: str


class _Probe(Observer):
    """Sends a chosen batch through the strategy's own evaluation."""

    def __call__(self, strategy: Any, experience: Any, batch: list[Tensor]) -> Tensor:
        self.batch = [part.clone() for part in batch]
        plugins, active = strategy.plugins, strategy.evaluator.active
        strategy.plugins, strategy.evaluator.active = [*plugins, self], False
        try:
            strategy.eval(experience)
        finally:
            strategy.plugins, strategy.evaluator.active = plugins, active
        return self.logits

    def before_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.dataloader = [self.batch]

    def after_eval_iteration(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.logits = strategy.mb_output.detach().cpu().clone()


def _batch(experience: Any) -> list[Tensor]:
    dataset = experience.dataset.eval()
    rows = torch.linspace(0, len(dataset) - 1, _IMAGES).long().tolist()
    return list(dataset.collate_fn([dataset[row] for row in rows]))


def _compare(check: str, change: str, pairs: list[tuple[Tensor, Tensor]]) -> Finding:
    before, after = (torch.cat(side).clamp(min=-1e6) for side in zip(*pairs, strict=True))
    scale = before.where(before > -999, 0).abs().max().clamp(min=1e-6)  # masked classes aside
    moved, flipped = (after - before).abs().max(), int((after.argmax(1) != before.argmax(1)).sum())
    evidence = (
        f"{change}: logits moved by {moved:.2g}, {flipped} of {len(before)} predictions changed"
    )
    return Finding(check, bool(moved <= _TOLERANCE * scale), evidence)


def _state(strategy: Any) -> dict[str, list[str]]:
    digests: dict[str, list[str]] = {}
    for name, tensor in find_holdings(strategy).holdings.tensors:
        digests.setdefault(name, []).append(xxh3_64_hexdigest(raw_bytes(tensor)))
    return digests


def audit(strategy: Any, benchmark: Benchmark) -> list[Finding]:
    """Train a new strategy on one of our benchmarks, and check it.

    The checks are ``batch mates``, ``labels``, ``evaluation``, ``single pass``, ``other tasks``
    and ``declared state``. An offline strategy fails ``single pass`` by design.
    """
    if not isinstance(benchmark, Benchmark) or len(benchmark.train_stream) < 2:
        raise ValueError(
            "An audit counts reads, so it needs make_benchmark's, with two or more tasks."
        )
    watcher = ReadWatcher(benchmark)
    strategy.plugins = [*strategy.plugins, watcher]
    strategy.train(benchmark.train_stream)
    strategy.plugins.remove(watcher)

    probe, first, last = (
        _Probe(),
        *(benchmark.test_stream[t] for t in (0, len(benchmark.test_stream) - 1)),
    )
    own, other, half = _batch(first), _batch(last), _IMAGES // 2
    held = _state(strategy)
    plain = probe(strategy, first, own)
    again = _compare("evaluation", "evaluated again", [(plain, probe(strategy, first, own))])
    changed = [name for name, digests in _state(strategy).items() if held.get(name) != digests]

    mates = []
    for kept in (1, half):  # among many images of another task, and among a few
        mixed = [torch.cat([own[0][:kept], other[0][kept:]]), *own[1:]]
        mates.append((plain[:kept], probe(strategy, first, mixed)[:kept]))
    if benchmark.task_aware:
        relabelled = probe(strategy, first, [own[0], own[1].flip(0), *own[2:]])
    else:
        relabelled = probe(strategy, last, [own[0], other[1], *other[2:]])
    swapped = (
        "other class labels" if benchmark.task_aware else "another task's experience and labels"
    )

    undeclared = [
        f"{i.name} ({i.nbytes:,} bytes)"
        for i in measure_memory(strategy).items
        if i.kind == "other"
    ]
    return [
        _compare("batch mates", "beside another task's images", mates),
        _compare("labels", f"under {swapped}", [(plain, relabelled)]),
        Finding("evaluation", False, f"it changed {', '.join(changed)}") if changed else again,
        _listing("single pass", watcher.repeated, "no sample of a task was read twice"),
        _listing("other tasks", watcher.outside, "none was read outside a charged buffer"),
        _listing("declared state", undeclared, "all state has a storage kind"),
    ]


def _listing(check: str, faults: list[str], otherwise: str) -> Finding:
    return Finding(check, not faults, "; ".join(faults[:4]) or otherwise)
