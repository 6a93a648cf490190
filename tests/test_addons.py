"""Rehearsal and alignment, beside the methods that they suit."""

import pytest
import torch
from cases import build, every_method
from helpers import colour_benchmark, naive, probe_images, tiny_vit, train_and_test
from torch.testing import assert_close

from avalanche_realistic.evaluation import MemoryBudgetPlugin, audit, measure_memory
from avalanche_realistic.plugins import (
    AlignmentPlugin,
    CodaPromptPlugin,
    RehearsalPlugin,
    fit_to_budget,
    load_state,
    save_state,
)

PAPER = {"initialization": "paper"}  # a head that starts at class means has nothing left to learn


def both(**options):
    return RehearsalPlugin(24), AlignmentPlugin(epochs=2, draws=16, **options)


@every_method
@pytest.mark.parametrize("place", [0, 1], ids=["rehearsal", "alignment"])
def test_an_addon_changes_the_result_or_is_refused_by_name(method, place):
    def logits(*addons):
        strategy = build(method, *addons, train_epochs=1, changes=PAPER)[0]
        strategy.train(colour_benchmark([[0, 1], [2, 3]], train=5).train_stream)
        return strategy.model(probe_images())

    addon = both()[place]
    try:
        helped = logits(addon)
    except ValueError as error:
        assert f"{type(addon).__name__} cannot go beside" in str(error)
    else:
        assert helped.isfinite().all() and not torch.allclose(helped, logits())


@pytest.mark.parametrize("addon", [lambda: RehearsalPlugin(40), lambda: AlignmentPlugin(lr=0.1)])
def test_each_addon_teaches_a_head_to_tell_tasks_apart(addon):
    def accuracy(*addons):
        strategy = build("coda_prompt", *addons, changes=PAPER)[0]
        return train_and_test(strategy, colour_benchmark()).mean_accuracy(3)

    assert accuracy(addon()) >= 0.85 > accuracy()


def test_addons_are_counted_by_hand_and_pass_the_audit():
    strategy, alone = (build("coda_prompt", *a, train_epochs=1)[0] for a in (both(online=True), ()))
    findings = audit(strategy, colour_benchmark())
    assert [finding for finding in findings if not finding.passed] == []
    strategy = build("coda_prompt", *both(), train_epochs=1)[0]
    for each in (strategy, alone):
        each.train(colour_benchmark().train_stream)
    extra = measure_memory(strategy).total_bytes - measure_memory(alone).total_bytes
    images, head, gaussians = 24 * (768 + 4), 8 * 33 * 4, 8 * (32 + 32 * 33 // 2) * 4
    assert extra == pytest.approx(images + head + gaussians, abs=8 * 8)  # and the classes' counts


def test_addons_are_saved_and_go_on_exactly():
    unbroken, resumed = (build("inflora", *both(), train_epochs=1)[0] for _ in range(2))
    stream = colour_benchmark().train_stream
    unbroken.train(stream[:2])
    save_state(unbroken, "state")
    load_state(resumed, "state")
    for strategy in (unbroken, resumed):
        torch.manual_seed(1)
        strategy.train(stream[2:])
    assert_close(resumed.model(probe_images()), unbroken.model(probe_images()), rtol=0, atol=0)
    with pytest.raises(ValueError, match="does not fit"):
        load_state(build("inflora")[0], "state")


@pytest.mark.parametrize("budget", [0.03, 0.1])
def test_a_method_and_its_addons_share_one_budget(budget):
    parts, backbone, benchmark = [CodaPromptPlugin(), *both()], tiny_vit(), colour_benchmark()
    fit_to_budget(parts, backbone, benchmark, budget)
    naive(backbone, *parts, memory := MemoryBudgetPlugin(budget)).train(benchmark.train_stream)
    assert memory.history[-1].total_mb > 0.9 * budget


def test_an_addon_needs_a_method():
    with pytest.raises(ValueError, match="needs a method"):
        naive(tiny_vit(), RehearsalPlugin()).train(colour_benchmark().train_stream)
