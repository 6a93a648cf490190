import sqlite3
from copy import deepcopy

import pytest
import torch
from cases import every_device
from helpers import colour_benchmark, naive, probe_images, tiny_vit, train_and_test
from torch import nn
from torch.testing import assert_close

from avalanche_realistic.plugins import NCMPlugin, Transforms
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.state.fingerprint import condensed, fingerprint

IMAGES = 8 * (11 + 4)


def misses(folder, backbone=None, benchmark=None, **options):
    plugin = NCMPlugin(cache=folder, **options)
    train_and_test(naive(backbone or tiny_vit(), plugin), benchmark or colour_benchmark())
    return plugin.cache.misses


def test_each_image_is_encoded_once_across_runs_and_task_orders(tmp_path):
    assert misses(tmp_path) == IMAGES
    assert misses(tmp_path, benchmark=colour_benchmark([[1, 0, 3, 2], [7, 6, 5, 4]])) == 0


def test_other_weights_or_preprocessing_find_nothing(tmp_path):
    misses(tmp_path)
    assert misses(tmp_path, tiny_vit(seed=1)) == IMAGES
    assert misses(tmp_path, transforms=Transforms(crop=0.5)) == IMAGES
    assert misses(tmp_path, preprocess=lambda x: 1 - x) == IMAGES


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.blocks[1].mlp.fc1.bias.data[3:4].add_(1e-6),
        lambda m: setattr(m.norm, "eps", 1e-3),
        lambda m: setattr(m, "global_pool", "avg"),
        lambda m: setattr(m.blocks[0].mlp, "act", nn.ReLU()),
        lambda m: m.norm.register_forward_hook(lambda *args: args[2] * 2),
        lambda m: m.double(),
    ],
)
def test_any_change_to_the_model_changes_its_fingerprint(change):
    model = tiny_vit()
    other = deepcopy(model)
    assert fingerprint(other) == fingerprint(model)
    change(other)
    assert fingerprint(other) != fingerprint(model)


def test_weights_edited_between_evaluations_are_noticed():
    backbone, benchmark = tiny_vit(), colour_benchmark()
    strategy = naive(backbone, NCMPlugin())
    assert train_and_test(strategy, benchmark).mean_accuracy(3) == 1
    backbone.norm.weight.data.neg_()
    assert strategy.eval(benchmark.test_stream)["last_accuracy/eval_phase/test_stream"] == 0


def features(images):
    return images.mean((2, 3))


def test_work_before_an_interruption_is_kept(tmp_path):
    images, cache = probe_images(), FeatureCache(tmp_path)
    cache.fetch(b"w", images[:10], features)
    with pytest.raises(ZeroDivisionError):
        cache.fetch(b"w", images, lambda _: 1 / 0)
    later = FeatureCache(tmp_path)
    assert torch.equal(later.fetch(b"w", images, features), features(images))
    assert (later.hits, later.misses) == (10, 6)


def test_damaged_entries_and_files_are_computed_again(tmp_path):
    images, cache = probe_images(), FeatureCache(tmp_path)
    cache.fetch(b"w", images, features)
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE features SET value = zeroblob(12)")
    assert_close(cache.fetch(b"w", images, features), features(images))
    cache.path.write_bytes(b"junk" * 1000)
    with pytest.warns(UserWarning, match="Deleting that file is safe"):
        assert_close(FeatureCache(tmp_path).fetch(b"w", images, features), features(images))


@every_device
def test_condensed_weights_show_every_small_change(device):
    weights = torch.randn(8, 512, device=device)
    hashed = condensed(weights)
    assert hashed.shape == (4,) and torch.equal(hashed, condensed(weights.clone()))
    for _ in range(100):
        pair = torch.randperm(1024)[:2]
        nudged, negated, swapped = (weights.flatten().clone() for _ in range(3))
        nudged[pair[0]] = nudged[pair[0]].nextafter(nudged.new_tensor(9))
        negated[pair] *= -1
        swapped[pair] = swapped[pair.flip(0)]
        for changed in (nudged, negated, swapped):
            assert (condensed(changed) != hashed).tolist() == [True, False, False, False]
