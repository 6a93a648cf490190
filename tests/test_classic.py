import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import colour_benchmark, naive, probe_images, start, tiny_cnn, tiny_vit, train_and_test
from torch.testing import assert_close

from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.models.heads import CosineHead
from avalanche_realistic.models.nets import NETS
from avalanche_realistic.models.teacher import distillation
from avalanche_realistic.ops.herding import herd
from avalanche_realistic.ops.images import random_shift
from avalanche_realistic.plugins import (
    BiCPlugin,
    ERACEPlugin,
    ERAMLPlugin,
    EWCPlugin,
    GaussianPlugin,
    ICaRLPlugin,
    LUCIRPlugin,
    LwFPlugin,
    OCMPlugin,
    Task,
    TaskModelsPlugin,
    Transforms,
    WAPlugin,
)
from avalanche_realistic.plugins.replay.bic import fit_correction
from avalanche_realistic.plugins.replay.er_aml import contrastive_loss
from avalanche_realistic.plugins.replay.lucir import margin_ranking
from avalanche_realistic.plugins.replay.mixed_loader import MixedLoader
from avalanche_realistic.plugins.replay.ocm import memory_loss, sixteen_views, stream_loss
from avalanche_realistic.plugins.replay.wa import aligned
from avalanche_realistic.state.exemplars import Exemplars

STREAM = colour_benchmark().train_stream
PLAIN = {"transforms": Transforms()}
HERDING = [ICaRLPlugin, BiCPlugin, WAPlugin, LUCIRPlugin]


def seen(strategy):
    """The current batch as the backbone gets it."""
    return strategy.model.prepare(strategy.mb_x)


def step_of_second_task(plugin, backbone=None):
    """A strategy just after one step, which moved nothing, of the second task."""
    strategy = naive(backbone or tiny_vit(), plugin)
    strategy.train(STREAM[0])
    start(strategy, STREAM[1])
    strategy.optimizer.param_groups[0]["lr"] = 0.0
    strategy.dataloader = [next(iter(strategy.dataloader))]
    strategy.training_epoch()
    return strategy


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("cifar_resnet32", 466_256),
        ("cifar_resnet18", 11_168_832),
        ("cifar_resnet18_slim", 1_093_140),
    ],
)
def test_the_resnets_have_the_papers_sizes(name, parameters):
    assert sum(weight.numel() for weight in NETS[name]().parameters()) == parameters


def test_icarls_line_items_add_up_to_the_papers_bytes():
    plugin = ICaRLPlugin()
    strategy = naive(NETS["cifar_resnet32"](), plugin)
    plugin.attach(strategy)
    strategy.model.head.start_task(range(100))
    plugin.state.exemplars.add(torch.rand(2000, 3, 32, 32), torch.arange(2000) % 100, raw=True)
    plugin.state.teacher.copy(strategy.model)
    items = {
        i.name.removeprefix("ICaRLPlugin.state."): i.nbytes for i in measure_memory(strategy).items
    }
    labels = 4 * 2000
    counted = [
        items.pop(n) for n in ("exemplars", "teacher", "backbone weights", "model.head.table")
    ]
    assert sum(counted) - labels == 9_926_048
    assert items == dict.fromkeys(("backbone buffers", "teacher buffers"), 4 * 2464 + 8 * 33)


def test_herding_equals_a_plain_loop():
    features = torch.randn(30, 5).double() + 1
    units, picks = F.normalize(features), []
    for k in range(1, 13):
        errors = [(units.mean(0) - (units[picks].sum(0) + f) / k).norm() for f in units]
        picks.append(min(set(range(30)) - set(picks), key=errors.__getitem__))
    assert herd(features, 12).tolist() == picks
    assert sorted(herd(torch.zeros(3, 5), 9).tolist()) == [0, 1, 2]


def test_the_reservoir_is_uniform_exact_and_never_over_its_size():
    held, images = torch.zeros(20), (torch.arange(20) / 255).view(20, 1, 1, 1)
    for _ in range(600):
        store = Exemplars()
        for rows in torch.arange(20).split(7):
            store.offer(images[rows], rows, True, 5)
            assert len(store) == 5
        held[store.labels] += 1
    assert store.images.dtype == torch.uint8 and torch.equal(store.read()[0], images[store.labels])
    assert_close(held / 600, torch.full((20,), 0.25), atol=0.06, rtol=0)


def test_shifts_are_windows_of_the_padded_image():
    image = torch.rand(1, 2, 4, 4)
    windows = F.pad(image, (1,) * 4).unfold(2, 4, 1).unfold(3, 4, 1).permute(0, 2, 3, 1, 4, 5)
    drawn = random_shift(image.expand(200, -1, -1, -1), 1)
    assert torch.equal(drawn.unique(dim=0), windows.flatten(0, 2).unique(dim=0))


def test_an_epoch_holds_each_sample_and_exemplar_once():
    method = ICaRLPlugin()
    start(naive(tiny_cnn(), method), STREAM[2])
    method.state.exemplars.add(probe_images(5), torch.arange(100, 140), raw=True)
    loader = MixedLoader(method, STREAM[2].dataset, torch.arange(40), 2)
    labels = torch.cat([batch[1] for batch in loader])
    assert sorted(labels.tolist()) == [3] * 11 + list(range(100, 140)) and len(loader) == 26


@pytest.mark.parametrize("plugin", HERDING)
@pytest.mark.parametrize("online", [False, True])
def test_the_budget_is_shared_equally_and_kept(plugin, online):
    method = plugin(memory_size=35, online=online)
    strategy = naive(tiny_cnn(), method)
    for task in STREAM:
        strategy.train(task)
        stores = [store for store in method.state.children() if isinstance(store, Exemplars)]
        counts = torch.cat([store.labels for store in stores]).bincount()
        assert set(counts.tolist()) - {0} == {35 // len(task.classes_seen_so_far)}
    assert measure_memory(strategy).by_kind["image"] == 32 * (768 + 4)
    with pytest.raises(ValueError, match="leaves no exemplar"):
        naive(tiny_cnn(), plugin(memory_size=2)).train(STREAM[0])


@pytest.mark.parametrize("plugin", [*HERDING, LwFPlugin])
def test_the_teacher_is_the_finished_model_and_stands_still(plugin):
    strategy = naive(tiny_cnn(), plugin())
    strategy.train(STREAM[:2])
    teacher, images = strategy.plugins[0].state.teacher, probe_images()
    features = strategy.model.encode(images)
    assert_close(
        teacher(images), features if plugin is LUCIRPlugin else strategy.model.head(features)
    )
    before = deepcopy(teacher.state_dict())
    start(strategy, STREAM[2]).training_epoch()
    assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in teacher.parameters())


def test_distillation_pulls_only_on_old_logits_that_differ():
    logits = torch.randn(3, 5, requires_grad=True)
    (same,) = torch.autograd.grad(distillation(logits, logits.detach(), [0, 3], 2.0), logits)
    (other,) = torch.autograd.grad(distillation(logits, torch.randn(3, 4), [0, 3], 2.0), logits)
    assert same.abs().max() < 1e-7 and other.any(0).tolist() == [True, False, False, True, False]


def test_aligning_by_hand():
    weight, is_new = (
        torch.tensor([[6.0, 8.0], [3.0, 4.0], [0.0, 10.0]]),
        torch.tensor([True, False, True]),
    )
    once = aligned(weight, is_new)
    assert once.tolist() == aligned(once, is_new).tolist() == [[3, 4], [3, 4], [0, 5]]


def test_wa_mixes_its_losses_by_the_share_of_old_classes_and_aligns_after_the_task():
    plugin = WAPlugin(**PLAIN)
    strategy = step_of_second_task(plugin)
    logits, old = strategy.mb_output, [2, 5, 7]
    targets = (plugin.state.teacher(seen(strategy))[:, old] / 2).softmax(1)
    soft = -(targets * (logits[:, old] / 2).log_softmax(1)).sum(1).mean()
    assert_close(strategy.loss[0], 0.4 * F.cross_entropy(logits, strategy.mb_y) + 0.6 * soft)
    strategy._after_training_exp()
    rows = strategy.model.head.table()
    assert_close(rows[:3].norm(dim=1).mean(), rows[3:].norm(dim=1).mean())
    assert rows.min() >= 0


def test_cosine_logits_ignore_the_lengths_of_features_and_rows():
    head, features = CosineHead(4), torch.randn(3, 4)
    head.start_task([0, 1])
    before = head(features)
    head.table.live.data[0] *= 7
    assert_close(head(3 * features), before)


def test_margin_ranking_by_hand():
    scores = torch.tensor([[0.6, 0.3, -0.2, 0.0], [0.0, 0.9, 0.9, 0.9], [0.1, 0.2, 0.4, -1.0]])
    found = margin_ranking(scores, torch.tensor([0, 1, 0]), [1, 2, 3], 2, 0.5)
    assert found.item() == pytest.approx((0.2 + 0.0 + 0.8 + 0.6) / 4)
    assert margin_ranking(scores, torch.tensor([1, 1, 1]), [1], 2, 0.5) == 0


def test_lucir_imprints_new_rows_and_never_moves_old_ones():
    backbone, plugin = tiny_vit(), LUCIRPlugin(**PLAIN)
    strategy = naive(
        backbone,
        plugin,
        optimizer=torch.optim.SGD(backbone.parameters(), 0.1, 0.9, weight_decay=0.1),
    )
    strategy.train(STREAM[0])
    table = strategy.model.head.table
    old = table().detach().clone()
    start(strategy, STREAM[1])
    images = torch.stack([x for x, y, _ in STREAM[1].dataset if y == 6])
    mean = F.normalize(backbone(2 * images - 1)).mean(0)
    assert_close(table.live[1], old.norm(dim=1).mean() * mean / mean.norm())
    strategy.training_epoch()
    assert torch.equal(table.fixed, old) and strategy.model.head.scale != 1
    plugin.task = Task(1, list(range(10)), list(range(50)), [])
    assert plugin.feature_loss_weight == pytest.approx(5 * math.sqrt(5))


def test_lucirs_feature_loss_is_zero_for_an_unchanged_model():
    strategy = step_of_second_task(LUCIRPlugin(margin=0.0, feature_weight=1000.0, **PLAIN))
    cosines = strategy.mb_output / strategy.model.head.scale
    expected = F.cross_entropy(strategy.mb_output, strategy.mb_y) + margin_ranking(
        cosines, strategy.mb_y, [0, 6], 2, 0
    )
    assert_close(strategy.loss[0], expected, atol=1e-3, rtol=0)


def test_bic_recovers_a_known_bias():
    true, is_new = 2 * torch.randn(20_000, 4), torch.tensor([False, False, True, True])
    rows = torch.multinomial(true.softmax(1), 1)[:, 0]
    found = fit_correction((2 * true + 1).where(is_new, true), rows, is_new)
    assert found.tolist() == pytest.approx([0.5, -0.5], abs=0.05)


def test_bic_never_trains_on_its_held_out_images():
    plugin, benchmark = BiCPlugin(), colour_benchmark()
    strategy = naive(tiny_cnn(), plugin, train_epochs=3)
    strategy.train(benchmark.train_stream[:2])
    assert sorted(benchmark.task_images["train"][1].reads.tolist())[:3] == [1, 1, 5]
    assert (
        len(torch.cat([plugin.state.held.images, plugin.state.exemplars.images]).unique(dim=0))
        == 55
    )
    assert strategy.model.head.correction.tolist() != [1, 0]


def test_icarl_predicts_the_nearest_exemplar_mean():
    plugin = ICaRLPlugin(memory_size=16)
    strategy, images = naive(tiny_cnn(), plugin), probe_images()
    strategy.train(STREAM)
    stored, labels = plugin.state.exemplars.read()
    units = F.normalize(strategy.model.encode(stored))
    means = F.normalize(torch.stack([units[labels == label].mean(0) for label in range(8)]))
    assert_close(strategy.model(images), F.normalize(strategy.model.encode(images)) @ means.T)


def test_lwf_distils_old_logits_and_classifies_among_the_new():
    plugin = LwFPlugin(**PLAIN)
    strategy = naive(tiny_vit(), plugin)
    strategy.train(STREAM[0])
    start(strategy, STREAM[1]).training_epoch()
    strategy.optimizer.param_groups[0]["lr"] = 0.0
    strategy.training_epoch()
    logits, old = strategy.model(strategy.mb_x), [2, 5, 7]
    p, q = ((z[:, old] / 2).softmax(1) for z in (plugin.state.teacher(seen(strategy)), logits))
    expected = (
        F.cross_entropy(logits[:, [0, 6]], strategy.mb_y // 6)
        + 3 * (p * (p / q).log()).sum(1).mean()
    )
    assert_close(strategy.loss[0], expected)


def test_ewc_adds_the_gradient_of_its_penalty():
    plugin, backbone = EWCPlugin(strength=7.0, **PLAIN), tiny_vit()
    strategy = naive(backbone, plugin, train_mb_size=33)
    strategy.train(STREAM[0])
    weights = list(backbone.parameters())

    def gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])

    images, labels, _ = torch.utils.data.default_collate(list(STREAM[0].dataset))
    assert_close(
        plugin.state.importance, gradient(F.cross_entropy(strategy.model(images), labels)) ** 2
    )
    start(strategy, STREAM[1]).training_epoch()
    strategy.optimizer.param_groups[0]["lr"] = 0.0
    strategy.training_epoch()
    drift = torch.cat([weight.flatten() for weight in weights]) - plugin.state.anchor
    loss = F.cross_entropy(strategy.model(strategy.mb_x)[:, [0, 6]], strategy.mb_y // 6)
    expected = gradient(loss + 7 * (plugin.state.importance * drift**2).sum())
    assert_close(torch.cat([weight.grad.flatten() for weight in weights]), expected)


@pytest.mark.parametrize(
    "plugin", [ERACEPlugin, ERAMLPlugin, lambda **o: OCMPlugin(projection_size=8, **o)]
)
@pytest.mark.parametrize("size", [1, 3])
def test_buffers_smaller_than_a_batch_finish_in_one_pass(plugin, size):
    method, benchmark = plugin(memory_size=size), colour_benchmark()
    strategy = naive(tiny_cnn(), method)
    train_and_test(strategy, benchmark)
    assert (benchmark.train_passes, len(method.state.exemplars)) == (1, size)
    assert strategy.model(probe_images()).isfinite().all()


def test_er_ace_holds_only_what_has_streamed_and_masks_the_streams_loss():
    plugin = ERACEPlugin(replay_size=33)
    strategy = step_of_second_task(plugin)
    assert len(plugin.state.exemplars) == 33 + 10
    images, labels = plugin.state.exemplars.read(slice(33))
    stream = F.cross_entropy(strategy.model(strategy.mb_x)[:, [0, 6]], strategy.mb_y // 6)
    assert_close(strategy.loss[0], stream + F.cross_entropy(strategy.model(images), labels))


def test_the_contrastive_loss_by_hand():
    odds, same = torch.tensor([[4.0, 1, 3], [1, 1, 2]]), torch.tensor([[1, 0, 1], [0, 1, 0]]).bool()
    expected = -((math.log(4 / 8) + math.log(3 / 8)) / 2 + math.log(1 / 4)) / 2
    assert contrastive_loss(odds.log(), same).item() == pytest.approx(expected)


@pytest.mark.parametrize("plugin", [ERAMLPlugin, lambda: OCMPlugin(projection_size=8)])
def test_after_the_first_task_stream_labels_give_the_head_no_gradient(plugin):
    gradients = []
    for labels in ([0, 6] * 5, [6, 6, 0, 0, 0] * 2):
        strategy = naive(tiny_vit(), plugin())
        strategy.train(STREAM[0])
        start(strategy, STREAM[1])
        strategy.dataloader = [[probe_images()[:10], torch.tensor(labels), torch.zeros(10)]]
        strategy.training_epoch()
        gradients.append(
            (strategy.model.head.table.live.grad, strategy.model.backbone.cls_token.grad)
        )
    assert_close(gradients[0][0], gradients[1][0])
    assert not torch.allclose(gradients[0][1], gradients[1][1])
    assert all(weight.grad is None for weight in strategy.plugins[0].state.parameters())


def test_the_sixteen_views_are_distinct_permutations_with_their_own_classes():
    images = torch.arange(32.0).view(2, 1, 4, 4)
    views, classes = sixteen_views(images, torch.tensor([0, 1000]))
    assert (
        torch.equal(views[:2], images) and len(views.unique(dim=0)) == len(classes.unique()) == 32
    )
    assert torch.equal(views.flatten(1).sort().values, images.flatten(1).repeat(16, 1))
    with pytest.raises(ValueError, match="square"):
        sixteen_views(torch.zeros(1, 1, 4, 6), torch.tensor([0]))


def test_ocms_losses_equal_double_loops():
    similarity, classes = torch.randn(8, 8).double(), torch.tensor([0, 1, 0, 2] * 2)
    stream = memory = 0
    for i, row in enumerate(similarity):
        own = [j for j in range(8) if classes[j] == classes[i]]
        others = sum(row[j].exp() for j in range(8) if j != i)
        losses = -(row.exp() / others).log()
        stream += losses[(i + 4) % 8] + 2 / len(own) * sum(losses[j] for j in own if j != i)
        memory -= sum((row[j].exp() / row.exp().sum()).log() for j in own) / len(own)
    assert_close(stream_loss(similarity, classes), stream / 8)
    assert_close(memory_loss(similarity, classes), memory / 8)


def test_ocm_keeps_one_optimizer_state_across_tasks():
    backbone = tiny_cnn()
    strategy = naive(backbone, OCMPlugin(projection_size=8, replay_size=2))
    strategy.train(STREAM[:2])
    assert start(strategy, STREAM[2]).optimizer.state[backbone[0].weight]["step"] == 4 + 3


def test_task_models_never_change_an_old_tasks_logits():
    strategy, images = naive(tiny_cnn(), TaskModelsPlugin()), probe_images()
    initial = deepcopy(strategy.model[0].weight)
    strategy.train(STREAM[0])
    before = strategy.model(images)[:, [2, 5, 7]]
    strategy.train(STREAM[1:3])
    assert_close(strategy.model(images)[:, [2, 5, 7]], before)
    assert torch.equal(start(strategy, STREAM[3]).model.backbone[0].weight, initial)


def test_gaussian_equals_bayes_rule_under_any_grouping():
    backbone, images = tiny_vit(width=4), probe_images()
    everything = [sample for task in STREAM for sample in task.dataset]
    densities = []
    for label in range(8):
        own = torch.stack([x for x, y, _ in everything if y == label])
        features = backbone(2 * own - 1).double()
        covariance = features.T.cov() + 1e-4 * torch.eye(4)
        covariance = (covariance + covariance.trace() / 4 * torch.eye(4)) / 2
        normal = torch.distributions.MultivariateNormal(features.mean(0), covariance)
        densities.append(normal.log_prob(backbone(2 * images - 1).double()))
    for stream in (STREAM, colour_benchmark([[7, 6, 5, 4], [3, 2, 1, 0]]).train_stream):
        strategy = naive(backbone, GaussianPlugin())
        strategy.train(stream)
        assert_close(
            strategy.model(images).exp(),
            torch.stack(densities, 1).softmax(1).float(),
            atol=1e-3,
            rtol=0,
        )


def test_ocm_trains_batch_norms_through_a_last_batch_of_one():
    strategy = naive(tiny_cnn(), OCMPlugin(replay_size=8, projection_size=8))
    strategy.train(colour_benchmark([[3], [1, 2], [0]]).train_stream)
    assert strategy.model.backbone[1].running_mean.any()
    assert all(tensor.isfinite().all() for tensor in strategy.model.state_dict().values())
