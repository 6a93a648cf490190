"""Strata's adapting forms: their maths, and the promises that every method makes."""

import re
from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from avalanche.benchmarks.scenarios.online import split_online_stream
from helpers import colour_benchmark, naive, probe_images, result, tiny_cnn, tiny_vit
from helpers import train_and_test as run_stream
from test_contract import OurContract
from test_resume import assert_same_run, killed_at_step
from torch.testing import assert_close

from avalanche_realistic.cli import main
from avalanche_realistic.evaluation import (
    ComputeBudgetPlugin,
    MemoryBudgetPlugin,
    audit,
    measure_memory,
)
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.ops import packed
from avalanche_realistic.ops.drift import fit_drift
from avalanche_realistic.ops.flops import FlopCounter
from avalanche_realistic.plugins import StrataPlugin, fit_to_budget, load_state, save_state
from avalanche_realistic.plugins.core.method import method_of
from avalanche_realistic.plugins.frozen.drifting_head import (
    DIRECTIONS,
    DRIFT_RIDGE,
    LEAST_AGREEMENT,
    LEAST_RIDGE,
    WHITENED_ERROR,
    DriftingHead,
)
from avalanche_realistic.plugins.frozen.strata_adapting import divide_budget
from avalanche_realistic.plugins.frozen.strata_tuning import (
    LOGIT_SCALE,
    LowRankLayout,
    prototype_loss,
)
from avalanche_realistic.state import tensor_file
from avalanche_realistic.testing.contract import _state as state_of

BUDGET = 0.06  # a window of 21 images, so the 88 of the stream fill it four times
both_forms = pytest.mark.parametrize("adapt", ["first", "always"])


class TestFirst(OurContract):
    plugin, options = StrataPlugin, {"budget_mb": BUDGET, "adapt": "first", "lr": 0.01}


class TestAlways(TestFirst):
    options = TestFirst.options | {"adapt": "always"}


def strategy_for(adapt, *others, backbone=None, batch=10, **options):
    backbone = backbone or tiny_vit()
    plugin = StrataPlugin(**{"budget_mb": BUDGET, "adapt": adapt, "lr": 0.01, **options})
    return naive(backbone, plugin, *others, train_mb_size=batch)


def pieces(size, boundaries):
    torch.manual_seed(0)
    stream = colour_benchmark().train_stream
    return list(split_online_stream(stream, size, access_task_boundaries=boundaries))


def has_adapted(model):
    return all(up.any() for _, _, up in model.layout.factors(model.lora.adapter))


@cache
def trained(adapt):
    strategy, benchmark = strategy_for(adapt, MemoryBudgetPlugin(BUDGET)), colour_benchmark()
    return strategy, benchmark, run_stream(strategy, benchmark)


def plain_map(before, after, ridge):
    """The ridge regression in its primal form, as a function on rows."""
    x, change = before - before.mean(0), after - before
    penalty = ridge * len(x) * x.var(0).mean() * np.eye(x.shape[1])
    slopes = np.linalg.solve(x.T @ x + penalty, x.T @ (change - change.mean(0)))
    return lambda rows: rows + change.mean(0) + (rows - before.mean(0)) @ slopes


def plain_error(before, after, ridge, rows):
    """The posterior deviation of Bayesian linear regression, from its weights' covariance."""
    x, change = before - before.mean(0), after - before - (after - before).mean(0)
    penalty, offsets = ridge * len(x) * x.var(0).mean(), rows - before.mean(0)
    prior = np.trace(change.T @ np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), change)) / len(
        x
    )
    covariance = prior * np.linalg.inv(x.T @ x / penalty + np.eye(x.shape[1]))
    return np.sqrt((offsets @ covariance * offsets).sum(1))


def plain_statistics(rows, labels, classes):
    means = np.stack([rows[labels == c].mean(0) for c in classes])
    deviations = rows - means[[classes.index(label) for label in labels]]
    return deviations.T @ deviations, means


@pytest.mark.parametrize(("seed", "window"), [(0, 7), (1, 25), (2, 60)])
def test_carried_statistics_are_those_of_samples_that_were_kept_and_moved(seed, window):
    random, count = np.random.RandomState(seed), 3 * window + 4
    labels = random.permutation(9)[np.arange(count) * 6 // count + random.randint(3, size=count)]
    present = random.randn(9, 40)[labels] + random.randn(count, 40) + 2
    following = np.tanh(present @ random.randn(40, 40) / 9) + present + 0.5
    pairs = torch.tensor(np.stack([present, following])).half()
    head = DriftingHead(0.004, 0.5, reserve=0, window=window)  # it narrows as classes arrive
    kept, errors = np.zeros((0, 40)), np.zeros((9, DIRECTIONS))
    for start in range(0, count, window):
        for rows in torch.arange(start, min(start + window, count)).split(3):
            head.hold(*pairs[:, rows].float(), torch.tensor(labels)[rows])
        before, after = pairs[:, start : start + window, : head.means.shape[1]].double().numpy()
        kept = kept[:, : before.shape[1]]
        if head.held == window:
            head.advance(torch.tensor(direction := random.randn(DIRECTIONS) + 1).float())
            for label in set(labels[:start]):
                own = kept[labels[:start] == label]
                error = len(own) * plain_error(before, after, DRIFT_RIDGE, own.mean(0)[None])
                errors[label] += error * direction / np.linalg.norm(direction)
            kept = np.concatenate([plain_map(before, after, DRIFT_RIDGE)(kept), after])
    kept = np.concatenate([kept, before])  # the last four are still held
    scatter, means = plain_statistics(kept, labels, head.classes)
    found = head.statistics()
    assert_close(found.means.double().numpy(), means, atol=1e-4, rtol=1e-4)
    assert_close(packed.unpack(found.scatter).double().numpy(), scatter, atol=2e-3, rtol=1e-4)
    assert found.counts.tolist() == [(labels == c).sum() for c in head.classes]

    width, centre = len(scatter), means.mean(0)
    spread = (np.trace(scatter) + width) / count
    covariance = scatter / count + max(0.5 / count, LEAST_RIDGE / width) * spread * np.eye(width)
    slopes = np.linalg.solve(covariance, (means - centre).T)
    squares = ((means - centre).T * slopes).sum(0)
    wrong = (errors[head.classes] ** 2).sum(1) / found.counts.numpy() ** 2
    cosines = np.sqrt(squares / (squares + WHITENED_ERROR * wrong * width / spread))
    assert cosines.min() < 0.99
    scores = (kept[:5] - centre) @ slopes / np.sqrt(squares) / cosines.clip(LEAST_AGREEMENT)
    logits = head(torch.tensor(kept[:5]).float())[:, head.classes]
    assert_close(logits.double(), torch.tensor(scores).log_softmax(1), atol=1e-3, rtol=1e-4)


def test_an_affine_change_is_undone_exactly_also_across_the_bands_of_the_scatter():
    torch.manual_seed(0)
    old, recent = torch.randn(2, 600, packed.BAND + 8, dtype=torch.float64)
    matrix = torch.randn(old.shape[1], old.shape[1], dtype=torch.float64) / 20
    drift = fit_drift(recent, recent @ matrix + 1, ridge=0)
    assert_close(drift.move(old), old @ matrix + 1, atol=1e-4, rtol=0)
    moved = packed.unpack(drift.move_scatter(packed.pack(old.T @ old)))
    assert_close(moved, matrix.T @ old.T @ old @ matrix, atol=1e-2, rtol=0)


def test_the_expected_error_is_the_real_one_for_a_random_linear_change():
    torch.manual_seed(0)
    recent, old, slopes = torch.randn(60, 200), 2 * torch.randn(30, 200), torch.randn(200, 200) / 99
    drift = fit_drift(recent, recent + recent @ slopes, ridge=0.01)
    real = (drift.move(old) - old - old @ slopes).norm(dim=1)
    assert_close(drift.error(old), real, atol=0, rtol=0.2)
    assert drift.error(recent).max() < real.min() / 10


def test_errors_cancel_when_the_network_changes_back():
    torch.manual_seed(0)
    head, labels = DriftingHead(1, 0.5, reserve=0, window=20), torch.zeros(20, dtype=torch.long)
    head.learn(torch.randn(20, 50) + 3, labels + 1)
    before, direction, sizes = torch.randn(20, 50), torch.randn(DIRECTIONS), []
    after = before + before @ torch.randn(50, 50) / 200
    for pair, sign in (((before, after), 1), ((after, before), -1)):
        head.hold(*pair, labels)
        head.advance(sign * direction)
        sizes.append(head.errors[0].norm())
    assert sizes[1] < sizes[0] / 10


def test_identical_samples_give_a_plain_shift():
    drift = fit_drift(torch.ones(3, 4), torch.full((3, 4), 3.0), DRIFT_RIDGE)
    assert_close(drift.move(torch.eye(4)), torch.eye(4) + 2)


def test_the_loss_by_hand():
    features, prototypes = torch.full((2, 2), 0.5**0.5), torch.tensor([[3.0, 0], [0, 1], [0, 0]])
    # Both cosines are equal, so the prior of 1 to 3 decides. The second sample's class is new.
    loss = prototype_loss(features, torch.tensor([0, 2]), prototypes, torch.tensor([1.0, 3, 0]))
    assert loss.item() == pytest.approx(np.log(4) / 2, abs=1e-5)
    loss = prototype_loss(torch.eye(2)[:1], torch.tensor([1]), prototypes[:2], torch.ones(2))
    assert loss.item() == pytest.approx(np.log(1 + np.exp(LOGIT_SCALE)))


def small_eva(**options):
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    return timm.create_model("eva02_tiny_patch14_224", num_classes=0, **sizes, **options)


@pytest.mark.parametrize("make", [tiny_vit, small_eva, lambda: small_eva(qkv_fused=False)])
def test_merged_and_unmerged_adapters_equal_a_network_with_changed_weights(make):
    network, images = make().eval(), probe_images()
    layout, changed = LowRankLayout(network, 2), deepcopy(network)
    adapter, plain = torch.randn(layout.size) / 5, network(images)
    for layer, down, up in LowRankLayout(changed, 2).factors(adapter):
        layer.weight.data += up.T @ down
    for form in (layout.using(layout.merge(adapter)), layout.learning(adapter)):
        with form:
            assert_close(as_backbone(network).features(images), changed(images), atol=1e-4, rtol=0)
    assert torch.equal(network(images), plain)
    assert not torch.allclose(plain, changed(images), atol=1e-2)


@pytest.mark.parametrize(
    ("adapt", "strength", "share"),
    [("always", None, 0.5), ("first", None, 1), ("always", 0.2, 0.2)],
)
def test_the_adapter_that_predicts_makes_a_share_of_the_averaged_update(adapt, strength, share):
    strategy = strategy_for(adapt, strength=strength)
    layout, learner = method_of(strategy).model.layout, method_of(strategy).state.learner
    learner.average.normal_(std=0.1)
    learner.hand_over()
    handed = layout.factors(learner.hand_over())
    for (_, a, b), (_, down, up) in zip(handed, layout.factors(learner.average), strict=True):
        assert_close(b.T @ a, share * up.T @ down, atol=2e-4, rtol=0)  # it is kept in float16


def test_the_steps_lower_the_loss_on_new_images():
    strategy = strategy_for("always")
    strategy.train(colour_benchmark([list(range(8))], train=20).train_stream)
    model, labels, losses = strategy.model, torch.arange(8).repeat(4), []
    for adapter in (torch.zeros_like(model.lora.adapter), model.lora.adapter):
        with model.layout.using(model.layout.merge(adapter)):
            features = F.normalize(model.encoder.features(model.prepare(probe_images(4))))
        losses.append(prototype_loss(features, labels, features[:8], torch.ones(8)))
    assert losses[1] < losses[0] / 2


@both_forms
def test_it_adapts_in_one_pass_and_stores_no_image(adapt):
    strategy, benchmark, matrix = trained(adapt)
    assert min(matrix.scores[3, task].accuracy for task in range(4)) >= 0.85
    assert benchmark.train_passes == 1
    assert has_adapted(strategy.model)
    assert measure_memory(strategy).by_kind["image"] == 0


@both_forms
def test_it_passes_the_audit(adapt):
    assert [f for f in audit(strategy_for(adapt), colour_benchmark()) if not f.passed] == []


def test_first_learns_from_the_first_task_only_and_then_frees_its_memory():
    models = []
    for later in ([[0, 6], [3], [4, 1]], [[1, 3, 4], [6, 0]]):
        strategy = strategy_for("first")
        strategy.train(colour_benchmark([[5, 2, 7], *later]).train_stream)
        models.append(strategy.model)
        assert not any(t.numel() for t in strategy.plugins[0].state.learner.buffers())
        assert not strategy.model.head.pairs.numel()
    assert torch.equal(models[0].lora.adapter, models[1].lora.adapter)
    assert not torch.equal(models[0].lora.adapter, trained("always")[0].model.lora.adapter)


def test_the_strategys_batch_size_changes_nothing():
    strategy = strategy_for("always", batch=1)
    strategy.train(colour_benchmark().train_stream)
    assert torch.equal(strategy.model(probe_images()), trained("always")[0].model(probe_images()))


@both_forms
@pytest.mark.parametrize(("size", "boundaries"), [(5, True), (1, False), (12, False)])
def test_pieces_count_at_once_and_stay_within_the_budget(adapt, size, boundaries):
    strategy, seen = strategy_for(adapt, first_images=24), []
    for number, piece in enumerate(pieces(size, boundaries)):
        strategy.train(piece)
        seen += list(piece.dataset.targets)
        head = strategy.model.head
        assert head.statistics().counts.tolist() == [seen.count(c) for c in head.classes]
        assert number % 8 or measure_memory(strategy).total_mb <= BUDGET
    assert strategy.model(probe_images()).argmax(1).tolist() == [*range(8)] * 2
    assert has_adapted(strategy.model)
    learned = strategy.plugins[0].state.learner.images
    assert learned == (88 if adapt == "always" else 33 if boundaries else 24)


@both_forms
@pytest.mark.parametrize("cut", [3, 8, 17])
def test_a_checkpoint_between_pieces_goes_on_exactly(adapt, cut, tmp_path):
    stream, whole = pieces(5, True), strategy_for(adapt)
    whole.train(stream[:cut])
    save_state(whole, tmp_path / "state")
    resumed = strategy_for(adapt)
    torch.manual_seed(123)
    load_state(resumed, tmp_path / "state")
    assert torch.equal(resumed.model(probe_images()), whole.model(probe_images()))
    for strategy in (whole, resumed):
        strategy.train(stream[cut:])
    assert_close(state_of(resumed), state_of(whole), rtol=0, atol=0)


def test_a_checkpoint_of_version_2_predicts_as_it_did_and_goes_on(tmp_path):
    stream, old, new = pieces(5, True), strategy_for("always"), strategy_for("always")
    old.train(stream[:12])
    old.model.head.errors.zero_()  # which is how that version predicted
    old.model.head.least_ridge = 0.5
    save_state(old, tmp_path / "state")
    state = tensor_file.read(tmp_path / "state") | {"version": 2}
    del state["tensors"]["model.head.errors"]
    tensor_file.write(tmp_path / "state", state)
    load_state(new, tmp_path / "state")
    assert torch.equal(new.model(probe_images()), old.model(probe_images()))
    new.train(stream[12:])
    assert new.model(probe_images()).argmax(1).tolist() == [*range(8)] * 2


def test_a_checkpoint_of_another_form_is_refused(tmp_path):
    save_state(trained("always")[0], tmp_path / "state")
    for other in (strategy_for("none"), strategy_for("always", budget_mb=0.12)):
        with pytest.raises(ValueError, match="settings"):
            load_state(other, tmp_path / "state")


@both_forms
def test_a_killed_run_resumes_to_the_same_result(command, adapt):
    options = f"--method strata --options.adapt {adapt} --memory-budget {BUDGET} --experiences 4"
    command = [*command, *options.split(), "--online", "--out"]
    assert main([*command, "whole"]) == 0
    killed_at_step([*command, "cut"], task=1, epoch=2)
    assert main([*command, "cut"]) == 0
    assert_same_run("whole", "cut")
    assert result("whole")["train_passes"] == 1


def test_it_fits_a_budget_or_names_its_minimum():
    benchmark = colour_benchmark()
    with pytest.raises(ValueError, match="cannot fit") as error:
        fit_to_budget(StrataPlugin(adapt="always"), tiny_vit(), benchmark, 0.01)
    least = float(re.search(r"at least (\S+) MB", str(error.value))[1])
    for budget in (least, 0.13):
        strategy = strategy_for("always", memory := MemoryBudgetPlugin(budget))
        fit_to_budget(strategy.plugins[0], strategy.model, benchmark, budget)
        strategy.train(benchmark.train_stream)
        assert memory.history[-1].total_mb > 0.9 * budget


def test_the_division_of_16_mb_by_hand():
    with torch.device("meta"):
        tiny, base = (timm.create_model(f"vit_{size}_patch16_224") for size in ("tiny", "base"))
    # A rank has 12 · 9 · 192 weights of 16 bytes, which leaves 13,345,792 bytes at rank 8. Of these
    # a fifth of the budget holds 355 pairs of 2,249 features: 355 · (4 · 2,249 + 8) = 3,196,420.
    assert divide_budget(16, tiny, 8) == (8, 355, 2249, 10.149372, 1284)
    assert divide_budget(16, base, 8).rank == 3


def test_training_costs_under_four_and_a_half_passes_and_prediction_no_more_than_frozen():
    counters = {adapt: ComputeBudgetPlugin() for adapt in ("none", "always")}
    for adapt, counter in counters.items():
        backbone = tiny_vit(64, img_size=64)
        strategy = strategy_for(adapt, counter, backbone=backbone, budget_mb=0.12)
        run_stream(strategy, colour_benchmark([[0, 1], [2, 3]], train=20, test=1))
    with FlopCounter() as bare:
        backbone(torch.rand(1, 3, 64, 64))
    assert 2 < counters["always"].training_flops / (80 * bare.total) < 4.5
    assert counters["always"].inference_flops <= counters["none"].inference_flops


@pytest.mark.parametrize("execution", [Execution(checkpointing=True), Execution("bfloat16")])
def test_other_ways_of_execution_learn_too(execution):
    strategy = strategy_for("always", execution=execution)
    strategy.train(colour_benchmark().train_stream)
    found, expected = (s.model(probe_images()) for s in (strategy, trained("always")[0]))
    assert has_adapted(strategy.model)
    assert torch.equal(found.argmax(1), expected.argmax(1))
    if execution.checkpointing:
        assert_close(found, expected)


def test_bad_settings_are_refused_before_training():
    with pytest.raises(ValueError, match="Did you mean 'always'"):
        StrataPlugin(adapt="allways")
    with pytest.raises(ValueError, match="strength is a share"):
        StrataPlugin(adapt="always", strength=0)
    stream = colour_benchmark().train_stream
    with pytest.raises(ValueError, match="needs a timm VisionTransformer"):
        strategy_for("first", backbone=tiny_cnn()).train(stream)
    with pytest.raises(ValueError, match=r"at least 0\.055296 MB"):
        strategy_for("always", budget_mb=0.05).train(stream)
