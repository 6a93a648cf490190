"""What the plugins share: attaching, schedules, checkpoints and the baselines."""

import math

import pytest
import timm
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import SimpleMLP
from avalanche.training.plugins import ReplayPlugin
from helpers import TASKS, colour_benchmark, naive, probe_images, tiny_vit, train_and_test
from torch.testing import assert_close

from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins import (
    FinetunePlugin,
    JointPlugin,
    NCMPlugin,
    RanPACPlugin,
    SchedulePlugin,
    load_state,
    save_state,
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_pool": "avg", "class_token": False},
        {"global_pool": "map"},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.5},
        {"qk_norm": True, "pre_norm": True, "qkv_bias": False, "scale_attn_norm": True},
        {"num_classes": 5},
    ],
)
def test_the_short_last_block_gives_timms_own_features(options):
    model, images = tiny_vit(**options).double().eval(), probe_images().double()
    assert_close(
        as_backbone(model).features(images),
        model.forward_head(model.forward_features(images), True),
    )


@pytest.mark.parametrize("name", ["test_efficientnet", "deit_tiny_distilled_patch16_224", "mlp"])
def test_other_backbones_give_features(name):
    shape = {"img_size": 16, "depth": 1} if "deit" in name else {}
    backbone = SimpleMLP(3, 768) if name == "mlp" else timm.create_model(name, **shape)
    strategy = naive(backbone, NCMPlugin())
    strategy.train(colour_benchmark(train=1).train_stream[0])
    assert strategy.model.head.sums.norm(dim=1).min() > 0


def test_a_returning_class_keeps_its_row_and_learns_again():
    head, features = LinearHead(4), torch.randn(3, 4)
    head.start_task([7, 2])
    before = head(features)
    head.start_task([5, 2])
    assert_close(head(features)[:, [2, 7]], before[:, [2, 7]])
    assert (head.classes[:1], len(head.table.live)) == ([7], 2)


def test_joint_and_replay_remember_what_finetuning_forgets():
    def last(*plugins):
        strategy = naive(tiny_vit(), *plugins, lr=0.005, train_epochs=10)
        return train_and_test(strategy, colour_benchmark()).mean_accuracy(3), strategy

    assert last(FinetunePlugin())[0] < 0.6
    assert last(FinetunePlugin(), ReplayPlugin(40))[0] > 0.9
    for only_last in (False, True):
        accuracy, strategy = last(JointPlugin(only_last=only_last))
        assert accuracy > 0.9 and measure_memory(strategy).by_kind["image"] == 88 * 768
    assert strategy.clock.train_iterations == 10 * 9


def test_a_task_aware_run_predicts_within_the_task():
    strategy = naive(tiny_vit(), FinetunePlugin(), lr=0.005, train_epochs=10)
    matrix = train_and_test(strategy, colour_benchmark(task_aware=True))
    assert all(
        s.accuracy == s.within_task and s.discrimination == 1 for s in matrix.scores.values()
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shape": "cosine"}, [1, 1, 0.75, 0.75, 0.25, 0.25]),
        ({"shape": "quarter_cosine"}, [math.cos(0.495 * math.pi * (s // 2) / 2) for s in range(6)]),
        ({"shape": "steps", "milestones": [1, 2], "gamma": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"shape": "warmup_cosine", "warmup": 3}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules_restart_with_each_experience(options, expected):
    class Rates(SupervisedPlugin, list):
        def after_update(self, strategy, **kwargs):
            self.append(strategy.optimizer.param_groups[0]["lr"] / 0.01)

    rates = Rates()
    strategy = naive(tiny_vit(), FinetunePlugin(), SchedulePlugin(**options), rates, train_epochs=3)
    strategy.train(colour_benchmark([[0, 1], [2, 3]], train=10).train_stream)
    assert list(rates) == pytest.approx(expected * 2)


def test_misuse_is_refused_before_training():
    first, plugin = colour_benchmark().train_stream[0], NCMPlugin()
    with pytest.raises(ValueError, match="second method plugin"):
        naive(tiny_vit(), NCMPlugin(), FinetunePlugin()).train(first)
    backbone = tiny_vit()
    naive(backbone, plugin).train(first)
    with pytest.raises(ValueError, match="one for each strategy"):
        naive(tiny_vit(), plugin).train(first)
    with pytest.raises(ValueError, match="no trainable weight"):
        naive(backbone, FinetunePlugin()).train(first)


def test_evaluating_before_training_works():
    strategy, benchmark = naive(tiny_vit(), RanPACPlugin(projection_size=20)), colour_benchmark()
    assert strategy.eval(benchmark.test_stream) == {}
    strategy.train(benchmark.train_stream[0])
    assert strategy.model.head.classes == sorted(TASKS[0])


def test_checkpoints_that_do_not_fit_or_are_damaged_are_refused(tmp_path):
    strategy, path = naive(tiny_vit(), NCMPlugin()), tmp_path / "state"
    strategy.train(colour_benchmark().train_stream)
    save_state(strategy, path, {"note": 1})
    assert load_state(naive(tiny_vit(), NCMPlugin()), path) == {"note": 1}
    with pytest.raises(ValueError, match="other backbone weights"):
        load_state(naive(tiny_vit(seed=1), NCMPlugin()), path)
    with pytest.raises(ValueError, match="holds a NCMPlugin"):
        load_state(naive(tiny_vit(), FinetunePlugin()), path)
    whole = path.read_bytes()
    for damaged in (whole[:-10], whole[:-500] + bytes(4) + whole[-496:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_state(naive(tiny_vit(), NCMPlugin()), path)
