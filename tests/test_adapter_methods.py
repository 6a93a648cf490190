"""APER, EASE, SLCA, SSIAT, MOS and TUNA: their maths by hand, and what each must keep fixed."""

from copy import deepcopy

import pytest
import torch
from avalanche.core import SupervisedPlugin
from cases import build
from helpers import colour_benchmark, naive, probe_images, tiny_vit
from torch.testing import assert_close

from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.passes import PassContext
from avalanche_realistic.models.tuning import AdapterTuning, adapter_bytes
from avalanche_realistic.plugins import APERPlugin, NCMPlugin, SchedulePlugin
from avalanche_realistic.plugins.adapters.ease import complete_prototypes
from avalanche_realistic.plugins.aligned.ssiat import SemanticShift
from avalanche_realistic.plugins.aligned.tuna import merge, overlap
from avalanche_realistic.plugins.core.sizing import module_bytes


def after(method, tasks=2, **changes):
    strategy, _ = build(method, changes=changes, train_epochs=1)
    strategy.train(colour_benchmark().train_stream[:tasks])
    return strategy


def test_the_planned_size_of_adapters_is_their_size():
    vit = as_backbone(tiny_vit())
    assert adapter_bytes(vit, 5) == module_bytes(AdapterTuning(vit, 5))


def test_aper_without_steps_is_the_nearest_class_mean():
    plugins = APERPlugin(), NCMPlugin(transforms=APERPlugin.paper_transforms)
    strategies = [naive(tiny_vit(), plugin, lr=0.0) for plugin in plugins]
    for strategy in strategies:
        strategy.train(colour_benchmark().train_stream)
    assert_close(*(strategy.model(probe_images()) for strategy in strategies))


def test_ease_completes_prototypes_as_a_plain_loop_does():
    means, task_of = torch.randn(6, 3, 4).double(), [0, 0, 1, 1, 1, 2]
    expected = means.clone()
    for c, i in enumerate(task_of):
        for j in range(i + 1, 3):
            donors = [k for k in range(6) if task_of[k] >= j]
            alike = [torch.cosine_similarity(means[c, i], means[k, i], dim=0) for k in donors]
            expected[c, j] = torch.stack(alike).softmax(0) @ means[donors, j]
    assert_close(complete_prototypes(means, [2, 3, 1]), expected)
    assert_close(expected[0, 2], means[5, 2])  # the only donor


@pytest.mark.parametrize("method", ["ease", "mos", "tuna"])
def test_finished_sets_never_change_and_their_test_features_are_computed_once(method):
    strategy, benchmark = after(method), colour_benchmark()
    sets, cache = strategy.model.sets, strategy.plugins[0].cache
    finished = deepcopy(sets.state_dict())
    strategy.eval(benchmark.test_stream[0])
    strategy.train(benchmark.train_stream[2])
    assert_close({name: sets.state_dict()[name] for name in finished}, finished, rtol=0, atol=0)
    assert cache.hits == 0
    strategy.eval(benchmark.test_stream[0])
    assert cache.hits >= 12 * (1 if method == "mos" else 2)


@pytest.mark.parametrize("method", ["aper", "ease", "slca", "ssiat", "mos", "tuna"])
def test_training_a_task_again_measures_it_again(method):
    strategy, task = after(method, tasks=1), colour_benchmark().train_stream[0]
    strategy.train(task)
    plugin, model = strategy.plugins[0], strategy.model
    images, labels = map(
        torch.cat, zip(*plugin.batches(strategy, task.dataset.eval()), strict=True)
    )
    mean = model.frozen_features(images[labels == 2], PassContext()).mean(0)
    held = model.head.sums / 11 if method in ("aper", "ease") else plugin.state.gaussians.means
    assert_close(held[0].flatten(), mean, atol=1e-4, rtol=1e-4)


def test_slca_trains_the_same_with_and_without_alignment():
    aligned, plain = (after("slca", 3, alignment_epochs=epochs).model for epochs in (2, 0))
    for part in ("backbone", "head"):
        assert_close(*(getattr(m, part).state_dict() for m in (aligned, plain)), rtol=0, atol=0)
    assert not torch.allclose(aligned(probe_images()), plain(probe_images()))


@pytest.mark.parametrize("schedule", ["constant", "warmup_cosine"])
def test_slca_equals_two_parameter_groups_under_any_optimizer(schedule):
    def two_groups(model, lr):
        return torch.optim.Adam(
            [{"params": model.parameters(), "lr": lr / 100}, {"params": []}], lr
        )

    logits = []
    for optimizer, rate in ((None, 0.01), (two_groups, 0.01), (two_groups, 1.0)):
        others = [SchedulePlugin(shape=schedule, warmup=3)]
        strategy, _ = build("slca", *others, optimizer=optimizer, changes={"backbone_rate": rate})
        strategy.train(colour_benchmark().train_stream[0])
        logits.append(strategy.model(probe_images()))
    assert_close(logits[:2], logits[1:])


def test_ssiat_shifts_each_mean_by_the_weighted_drift_in_any_batches():
    means, before, after_task = (3 * torch.randn(count, 4).double() for count in (2, 9, 9))
    shift = SemanticShift()
    for rows in torch.randperm(9).split(4):
        shift.add(means, before[rows], after_task[rows])
    for mean, paired, shuffled in zip(means, shift.estimate(), shift.estimate(False), strict=True):
        weights = (-(before - mean).square().sum(1) / 32).exp() + 1e-5
        weights /= weights.sum()
        assert_close(paired, weights @ (after_task - before))
        every_order = [weights @ (after_task.roll(turn, 0) - before) for turn in range(9)]
        assert_close(shuffled, torch.stack(every_order).mean(0))


def test_ssiat_moves_no_mean_if_the_adapters_stay_as_they_are():
    strategy = after("ssiat", tasks=1)
    gaussians = strategy.plugins[0].state.gaussians
    means, strategy.optimizer.param_groups[0]["lr"] = gaussians.means.clone(), 0.0
    strategy.train(colour_benchmark().train_stream[1])
    assert_close(gaussians.means[:3], means)


def test_ssiat_shortens_later_tasks_and_gives_the_strategy_its_epochs_back():
    epochs = []

    class Count(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            epochs.append(strategy.clock.train_exp_epochs)

    strategy, _ = build("ssiat", Count(), changes={"later_epochs": 2}, train_epochs=3)
    strategy.train(colour_benchmark().train_stream[:3])
    assert epochs == [3, 2, 2] and strategy.train_epochs == 3


def test_mos_computes_only_the_sets_that_it_visits_and_ends_on_a_cycle(monkeypatch):
    model, passes = after("mos", tasks=4).model, []
    for number, adapters in enumerate(model.sets):
        adapters.register_forward_hook(lambda *_, number=number: passes.append(number))
    guesses = iter([0, 3, 0, 3, 0])  # classes of the second and third tasks, in turn

    def next_guess(features):
        return torch.eye(8)[[next(guesses)]]

    for head in (model.router, model.head):
        monkeypatch.setattr(head, "forward", next_guess)
    model(probe_images()[:1])
    assert passes == [0, 1, 2] and not list(guesses)


@pytest.mark.parametrize("method", ["ease", "mos", "tuna"])
def test_an_exported_graph_predicts_as_the_model_does(method):
    model, images = after(method, tasks=3).model, probe_images()
    expected = model(images)
    assert_close(torch.export.export(model, (images.flip(0),)).module()(images), expected)


def test_tuna_merges_entry_by_entry_in_any_order():
    values = torch.tensor([[1.0, -3.0, 2.0, 0.0], [2.0, 1.0, -2.0, 0.0], [-2.5, 1.0, 0.0, 0.0]])
    assert merge(values).tolist() == merge(values.flip(0)).tolist() == [2.0, -3.0, -2.0, 0.0]
    assert merge(values[2:]).equal(values[2])


def test_tunas_penalty_has_a_finite_gradient_at_the_start():
    newest, earlier = (AdapterTuning(as_backbone(tiny_vit()), 2) for _ in range(2))
    earlier.adapters[0].up.weight.data.normal_()
    overlap(newest, [earlier]).backward()
    assert all(adapter.up.weight.grad.isfinite().all() for adapter in newest.adapters)
