from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import SimpleMLP
from avalanche.training import DER
from avalanche.training.plugins import EWCPlugin, GEMPlugin, LwFPlugin, ReplayPlugin
from helpers import colour_benchmark, naive, tiny_vit, train_and_test, upstream_benchmark
from PIL import Image
from torch import nn

from avalanche_realistic.evaluation import MemoryBudgetExceeded, MemoryBudgetPlugin, measure_memory
from avalanche_realistic.plugins import NCMPlugin, Task

WEIGHTS = 4 * (768 * 4 + 4 + 4 * 8 + 8)
IMAGE = 3 * 16 * 16


def with_mlp(*plugins):
    model = SimpleMLP(8, 768, 4)
    return naive(model, *plugins, optimizer=torch.optim.SGD(model.parameters(), 0.01))


def after_two_tasks(*plugins, benchmark=None):
    strategy = with_mlp(*plugins)
    strategy.train((benchmark or colour_benchmark()).train_stream[:2])
    return measure_memory(strategy)


def test_a_trained_model_is_charged_and_is_the_backbone():
    report = after_two_tasks()
    assert (report.total_bytes, report.backbone_bytes, report.extra_bytes) == (WEIGHTS, WEIGHTS, 0)


def test_replay_counts_exemplars_at_their_stored_size():
    assert after_two_tasks(ReplayPlugin(10)).by_kind["image"] == 10 * IMAGE
    floats = after_two_tasks(ReplayPlugin(10), benchmark=upstream_benchmark("nc"))
    assert floats.by_kind["image"] == 10 * IMAGE * 4


def test_logits_stored_with_exemplars_are_counted():
    model = SimpleMLP(8, 768, 4)
    strategy = DER(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01), mem_size=6)
    strategy.train(upstream_benchmark("nc").train_stream[0])
    kinds = measure_memory(strategy).by_kind
    assert (kinds["image"], kinds["feature"]) == (6 * 4 * IMAGE, 6 * 4 * 8)


def test_lwf_counts_its_teacher_and_ewc_its_copies():
    assert after_two_tasks(LwFPlugin()).by_kind["model"] == WEIGHTS
    assert after_two_tasks(EWCPlugin(1.0)).by_kind["model"] == 2 * 2 * WEIGHTS


def test_gem_counts_its_images_and_its_gradients():
    kinds = after_two_tasks(GEMPlugin(10, 0.5)).by_kind
    assert kinds["image"] == 2 * 10 * (4 * IMAGE + 8 + 8)
    assert kinds["other"] == WEIGHTS


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def closure(value):
    return lambda: value


class Registry(dict):
    def values(self):
        raise ImportError("These are loaded on demand.")

    items = values


SHARED = torch.zeros(250)


@pytest.mark.parametrize(
    "hidden",
    [
        torch.zeros(250),
        torch.zeros(250)[:1],
        [SHARED, SHARED[5:], SHARED.numpy()],
        {"a": [(SimpleNamespace(b=np.zeros(125)),)]},
        Slotted(torch.zeros(250)),
        Registry(loaded=torch.zeros(250)),
        closure(torch.zeros(250)),
        bytes(1000),
        [float(i) for i in range(125)],
        [[0.5] * 5 for _ in range(25)],
    ],
)
def test_undeclared_state_is_found_and_each_storage_counted_once(hidden):
    plugin = SupervisedPlugin()
    plugin.hidden = hidden
    plugin.strategy = strategy = with_mlp(plugin)
    assert measure_memory(strategy).by_kind["other"] == 1000


def test_a_users_plugin_can_declare_its_kinds():
    class Own(SupervisedPlugin):
        storage_kinds = {"means": "feature"}

    plugin = Own()
    strategy = with_mlp(plugin)
    plugin.means, plugin.teacher = {3: torch.zeros(10)}, deepcopy(strategy.model)
    plugin.photo = Image.new("RGB", (5, 4))
    report = measure_memory(strategy)
    assert [report.by_kind[kind] for kind in ("feature", "model", "image")] == [40, WEIGHTS, 60]
    assert report.extra_bytes == WEIGHTS + 100


def test_optimizer_state_that_outlives_an_experience_is_counted():
    model = SimpleMLP(8, 768, 4)
    strategy = naive(model, optimizer=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    strategy.train(colour_benchmark().train_stream[0])
    assert measure_memory(strategy).by_kind["other"] == WEIGHTS


def test_a_frozen_backbone_is_free_and_the_cache_is_listed():
    backbone = tiny_vit()
    strategy = naive(backbone, NCMPlugin())
    train_and_test(strategy, colour_benchmark())
    report = measure_memory(strategy)
    assert report.total_bytes == report.by_kind["feature"] == 8 * 32 * 4
    assert report.backbone_bytes == 4 * sum(p.numel() for p in backbone.parameters())
    assert [item.name for item in report.caches] == ["NCMPlugin.cache"]


def test_weights_frozen_or_added_after_training_are_not_free():
    class Sneaky(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            strategy.model.requires_grad_(False)
            strategy.model.register_buffer("means", torch.zeros(25))
            strategy.model.extra = nn.Parameter(torch.zeros(25), requires_grad=False)

    budget = MemoryBudgetPlugin()
    with_mlp(budget, Sneaky()).train(colour_benchmark().train_stream[0])
    assert budget.history[0].total_bytes == WEIGHTS + 200


def test_going_over_the_budget_gives_the_breakdown_whatever_the_order_of_plugins():
    strategy = with_mlp(MemoryBudgetPlugin(limit_mb=(WEIGHTS + 5000) / 1e6), ReplayPlugin(10))
    with pytest.raises(MemoryBudgetExceeded, match=r"(?s)0.017464 MB.*ReplayPlugin.*image +0.0077"):
        strategy.train(colour_benchmark().train_stream[0])


def test_accuracy_per_mb_is_logged():
    strategy = naive(tiny_vit(), NCMPlugin(), MemoryBudgetPlugin(limit_mb=0.001024))
    accuracy = train_and_test(strategy, colour_benchmark()).mean_accuracy(3)
    logged = strategy.evaluator.get_last_metrics()["accuracy_per_mb/eval_phase/test_stream"]
    assert logged == pytest.approx(accuracy / 0.001024)


def test_a_users_plugin_may_keep_a_task_of_many_classes_for_free():
    keeper = SupervisedPlugin()
    strategy = with_mlp(keeper)
    alone = measure_memory(strategy).total_bytes
    keeper.task = Task(100, [200, 201], list(range(200)), [[c, c + 1] for c in range(0, 200, 2)])
    assert measure_memory(strategy).total_bytes == alone
    keeper.copied = list(keeper.task.old_classes)
    assert measure_memory(strategy).total_bytes > alone
