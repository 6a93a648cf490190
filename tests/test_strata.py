import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from avalanche.benchmarks.scenarios.online import split_online_stream
from helpers import colour_benchmark, naive, probe_images, tiny_clip, tiny_cnn, tiny_vit
from torch import nn

from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.ops.sketch import sketch
from avalanche_realistic.plugins import StrataPlugin
from avalanche_realistic.plugins.frozen.discriminant import DiscriminantHead, width_within
from avalanche_realistic.plugins.frozen.strata_model import Strata, pooled


def plain_discriminant(features, labels, queries, shrinkage):
    x, y, q = features.double().numpy(), labels.numpy(), queries.double().numpy()
    means = np.stack([x[y == c].mean(0) for c in range(y.max() + 1)])
    scatter = sum(np.outer(row, row) for row in x - means[y])
    ridge = shrinkage * (np.trace(scatter) + x.shape[1]) / len(x)
    precision = np.linalg.inv((scatter + ridge * np.eye(x.shape[1])) / len(x))
    q, means = q - means.mean(0), means - means.mean(0)
    scores = [[row @ precision @ m / np.sqrt(m @ precision @ m) for m in means] for row in q]
    return torch.tensor(scores).log_softmax(1)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_and_chunking_equals_a_plain_fit_at_the_final_width(seed):
    torch.manual_seed(seed)
    labels = torch.cat([torch.arange(9), torch.randint(9, (200,)) ** 2 % 9])  # unbalanced
    features = torch.randn(9, 40)[labels] + torch.randn(209, 40) + 3
    order = labels.argsort() if seed % 2 else torch.randperm(209)
    head = DiscriminantHead(budget_mb=0.004, shrinkage=0.5)
    for rows in order.split(1 + 9 * seed):
        head.learn(features[rows], labels[rows])
        assert sum(buffer.nbytes for buffer in head.buffers()) <= 4000
    assert head.means.shape == (9, 29)
    expected = plain_discriminant(features[:, :29], labels, features[:20, :29], 0.5)
    torch.testing.assert_close(head(features[:20]).double(), expected, atol=1e-3, rtol=1e-4)


def test_width_by_hand():
    # 2,634 · 2,635 / 2 · 4 + 100 · (8 · 2,634 + 12) = 15,989,580; one more is 16,000,920.
    assert width_within(16, 100) == 2634
    assert width_within(15.98958, 100) == 2634
    assert width_within(15.989579, 100) == 2633


def test_one_image_of_each_class_gives_the_nearest_one():
    head, features = DiscriminantHead(1, 0.5), torch.eye(3, 10)
    head.learn(features, torch.tensor([4, 0, 2]))
    assert head(features).argmax(1).tolist() == [4, 0, 2]


def test_a_sketch_is_nested_shared_out_and_keeps_lengths():
    torch.manual_seed(0)
    groups = [torch.randn(4, 30), torch.randn(4, 9000)]
    wide = sketch(groups, (1, 3), 1500)
    assert torch.equal(sketch(groups, (1, 3), 40), wide[:, :40])
    marked = sketch([groups[0] * 0, groups[1]], (1, 3), 1500)[0] == 0
    assert (marked[:40].sum(), marked.sum()) == (10, 30)
    assert torch.equal(wide[0, marked].abs().sort().values, groups[0][0].abs().sort().values)
    assert wide.square().mean() == pytest.approx(1, abs=0.05)


def test_the_hashes_that_saved_states_depend_on():
    # Steps of 3 through 5 columns. The signs follow the parity of 40503 i² mod 65521.
    assert sketch([torch.arange(1.0, 6)[None]], (1,), 9).tolist() == [[-1, 4, -2, -5, 3]]


@pytest.mark.parametrize("shape", [(14, 14), (5, 8), (3, 3)])
def test_pooling_is_adaptive_pooling(shape):
    maps = torch.randn(2, 4, *shape)
    expected = F.adaptive_avg_pool2d(maps, 3).flatten(2).mT
    torch.testing.assert_close(pooled(maps.permute(0, 2, 3, 1), 3), expected)


def test_a_vit_gives_the_layers_that_timm_does():
    vit, images = tiny_vit(depth=6, img_size=32).eval(), torch.rand(2, 3, 32, 32)
    _, layers = vit.forward_intermediates(images, return_prefix_tokens=True)
    late = [t for grid, first in layers[3:5] for t in (first, grid.mean((2, 3))[:, None])]
    grids = [F.adaptive_avg_pool2d(grid, 3).flatten(2).mT for grid, _ in layers[1:4]]
    groups = (vit(images)[:, None], torch.cat(late, 1), torch.cat(grids, 1))
    expected = sketch([F.layer_norm(g, (32,)).flatten(1) for g in groups], (1, 2, 3), 500)
    actual = Strata(500, 3, (1, 2, 3))(as_backbone(vit), images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def resnet_clip():
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    vision = {"layers": (1, 1, 1, 1), "width": 8, "head_width": 32, "image_size": 64}
    return open_clip.CLIP(16, vision, text)


@pytest.mark.parametrize(
    ("make", "size", "first_map"),
    [
        (lambda: tiny_vit(img_size=(16, 40)), (16, 40), (2, 5, 32)),
        (lambda: tiny_vit(img_size=32, reg_tokens=4), (32, 32), (4, 4, 32)),
        (lambda: tiny_vit(class_token=False, global_pool="avg"), (16, 16), (2, 2, 32)),
        (lambda: timm.create_model("deit_tiny_distilled_patch16_224"), (224, 224), (14, 14, 192)),
        (lambda: timm.create_model("resnet10t"), (64, 64), (32, 32, 64)),
        (lambda: timm.create_model("test_convnext"), (64, 64), (16, 16, 24)),
        (lambda: timm.create_model("test_efficientnet"), (64, 64), (32, 32, 16)),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224"), (224, 224), (56, 56, 96)),
        (resnet_clip, (64, 64), (32, 32, 4)),
    ],
)
@torch.no_grad()
def test_stages_of_many_backbones(make, size, first_map):
    backbone, images, maps = make().eval(), torch.rand(1, 3, *size), []
    features = as_backbone(backbone).features(
        images, tap=lambda _, __, grid: maps.append(grid.shape)
    )
    assert torch.equal(features, as_backbone(backbone).features(images))
    assert maps[0] == (1, *first_map)
    assert len(maps) > 1
    assert not any(module._forward_hooks for module in backbone.modules())


def linear_only():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 20), nn.ReLU())


@pytest.mark.parametrize("backbone", [tiny_vit, tiny_clip, tiny_cnn, linear_only])
def test_it_learns_on_any_backbone_within_its_budget(backbone):
    strategy = naive(backbone(), StrataPlugin(0.02))
    for experience in colour_benchmark().train_stream:
        strategy.train(experience)
        assert measure_memory(strategy).total_bytes <= 20_000
    images, labels = next(iter(torch.utils.data.DataLoader(experience.dataset, 99)))[:2]
    assert torch.equal(strategy.model(images).argmax(1), labels)


def test_grouping_order_and_task_boundaries_change_nothing():
    def logits(stream):
        strategy = naive(tiny_vit(), StrataPlugin(0.02))
        strategy.train(stream)
        return strategy.model(probe_images())

    expected = logits(colour_benchmark().train_stream)
    regrouped = logits(colour_benchmark([[7, 0, 3], [1], [2, 4, 5, 6]]).train_stream)
    batches = split_online_stream(colour_benchmark().train_stream, 3, access_task_boundaries=False)
    torch.testing.assert_close(regrouped, expected, atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(logits(batches), expected, atol=1e-2, rtol=1e-3)


def test_too_small_a_budget_names_the_minimum_and_loses_nothing():
    with pytest.raises(ValueError, match=r"at least 0\.00022 MB"):
        StrataPlugin(0.0001)
    strategy = naive(tiny_vit(), StrataPlugin(0.0004))
    first, second = colour_benchmark([[0, 1], [2, 3, 4, 5, 6, 7]]).train_stream
    strategy.train(first)
    before = strategy.model(probe_images())
    with pytest.raises(ValueError, match="cannot hold 8 classes"):
        strategy.train(second)
    assert torch.equal(strategy.model.eval()(probe_images()), before)
