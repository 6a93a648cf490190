"""What every registered method promises, on a stock Naive."""

import gc
import types
from copy import deepcopy
from functools import cache

import pytest
import torch
from avalanche.training import Naive
from cases import build, every_method
from helpers import (
    TASKS,
    colour_benchmark,
    probe_images,
    train_and_test,
    upstream_benchmark,
)
from torch.testing import assert_close

from avalanche_realistic.evaluation import MemoryBudgetPlugin, measure_memory
from avalanche_realistic.experiments.assemble import plugin_class
from avalanche_realistic.experiments.recipes import methods
from avalanche_realistic.plugins import load_state, save_state


@cache
def trained(method):
    """One run of four tasks. With 11 images of a class, the one-class task ends on a batch of 1."""
    strategy, backbone = build(method, MemoryBudgetPlugin())
    before = deepcopy(backbone.state_dict())
    return strategy, backbone, before, train_and_test(strategy, colour_benchmark())


def assert_each_task_was_learned(matrix):
    learned = [matrix.scores[task, task].within_task for task in range(len(TASKS))]
    assert min(learned) >= 0.85, learned
    assert matrix.scores[0, 0].accuracy >= 0.85


def state_of(strategy):
    return deepcopy({**strategy.model.state_dict(), **strategy.plugins[0].state.state_dict()})


@every_method
def test_builds_with_no_arguments(method):
    assert plugin_class(method)().leaks == []


@every_method
def test_learns_each_task_on_a_stock_naive(method):
    strategy, *_, matrix = trained(method)
    assert type(strategy) is Naive
    assert not any(
        isinstance(v, types.FunctionType | types.MethodType) for v in vars(strategy).values()
    )
    assert_each_task_was_learned(matrix)


@every_method
@pytest.mark.parametrize("api", ["nc", "class_incremental"])
def test_learns_on_avalanches_own_benchmarks(method, api):
    assert_each_task_was_learned(train_and_test(build(method)[0], upstream_benchmark(api)))


@every_method
def test_learns_with_two_parameter_groups_and_periodic_evaluation(method):
    def optimizer(model, lr):
        first, *rest = model.parameters()
        return torch.optim.Adam([{"params": [first], "lr": 0.0}, {"params": rest}], lr=lr)

    strategy, _ = build(method, optimizer=optimizer, eval_every=3)
    benchmark = colour_benchmark()
    for experience in benchmark.train_stream:
        strategy.train(experience, eval_streams=[benchmark.test_stream])
    assert_each_task_was_learned(strategy.evaluator.metrics[0].matrices["test"])
    listed = [id(p) for group in strategy.optimizer.param_groups for p in group["params"]]
    assert sorted(listed) == sorted(id(p) for p in strategy.model.parameters())


@every_method
def test_one_call_on_the_whole_stream_equals_a_call_for_each_task(method):
    outputs = []
    for calls in (lambda stream: [stream], list):
        strategy, _ = build(method, train_epochs=1)
        for experiences in calls(colour_benchmark().train_stream):
            strategy.train(experiences)
        outputs.append(strategy.model(probe_images()))
    assert_close(*outputs)


@every_method
def test_a_prediction_depends_on_its_own_image_only(method):
    model, images = trained(method)[0].model, probe_images()
    together = model(images)
    assert together.shape == (len(images), 8)
    assert_close(
        torch.cat([model(image[None]) for image in images]), together, atol=2e-3, rtol=1e-4
    )
    assert_close(model(images.flip(0)).flip(0), together, atol=2e-3, rtol=1e-4)


@every_method
def test_evaluation_changes_nothing_and_ignores_its_batch_size(method):
    strategy, *_, matrix = trained(method)
    before, scores = state_of(strategy), dict(matrix.scores)
    for strategy.eval_mb_size in (1, 100):
        strategy.eval(colour_benchmark().test_stream)
        assert matrix.scores == scores
    assert_close(state_of(strategy), before, rtol=0, atol=0)


@every_method
def test_unseen_classes_are_never_predicted(method):
    strategy, _ = build(method, train_epochs=1)
    benchmark = colour_benchmark()
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    assert set(strategy.model(probe_images()).argmax(1).tolist()) <= set(TASKS[0])


@every_method
def test_frozen_weights_stay_bit_identical(method):
    strategy, backbone, before, _ = trained(method)
    assert strategy.model.backbone is backbone
    after = backbone.state_dict()
    if strategy.model.frozen:
        assert_close(after, before, rtol=0, atol=0)
    else:
        assert any(not torch.equal(after[name], before[name]) for name in before)


def held_bytes(*roots, skip):
    """Tensor storage that is reachable by the garbage collector, which knows no declaration."""
    seen, storages, pending = {id(value) for value in skip}, {}, list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(value)
    return sum(storages.values())


@every_method
def test_reported_bytes_equal_held_bytes(method):
    strategy, backbone, *_ = trained(method)
    plugin, report = strategy.plugins[0], measure_memory(strategy)
    views = list(getattr(plugin, "datasets", {}).values())
    free = [*backbone.parameters(), *backbone.buffers()] if strategy.model.frozen else []
    held = held_bytes(plugin, strategy.model, strategy.optimizer, skip=[*free, *views])
    derived = sum(item.nbytes for item in report.caches if not item.name.endswith(".cache"))
    assert report.total_bytes + derived == held + sum(len(view) * 16 * 16 * 3 for view in views)
    assert report.by_kind["other"] == 0


@every_method
def test_saved_state_predicts_and_trains_on_in_a_fresh_model(method, tmp_path):
    benchmark, images = colour_benchmark(), probe_images()
    unbroken, resumed = build(method, train_epochs=2)[0], build(method, train_epochs=2)[0]
    unbroken.train(benchmark.train_stream[:2])
    save_state(unbroken, tmp_path / "state")
    torch.manual_seed(123)
    load_state(resumed, tmp_path / "state")
    assert_close(resumed.model(images), unbroken.model(images), rtol=0, atol=0)
    for strategy in (unbroken, resumed):
        torch.manual_seed(1)
        strategy.train(benchmark.train_stream[2:])
    assert_close(state_of(resumed), state_of(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("method", [name for name in methods() if name != "joint"])
def test_the_online_form_reads_each_sample_once(method):
    strategy, _ = build(method, changes=methods()[method].online.get("options"), train_epochs=1)
    benchmark = colour_benchmark()
    train_and_test(strategy, benchmark)
    assert benchmark.train_passes == 1
