from copy import deepcopy

import pytest
import timm
import torch
from helpers import (
    colour_benchmark,
    colour_source,
    meta_vit_base,
    naive,
    probe_images,
    tiny_vit,
    train_and_test,
)
from torch.testing import assert_close

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.tuning import AdapterTuning, ScaleShiftTuning
from avalanche_realistic.plugins import RanPACPlugin


def test_the_additions_have_the_papers_sizes():
    backbone = as_backbone(meta_vit_base())
    tunings = AdapterTuning(backbone, 64), ScaleShiftTuning(backbone)
    assert [sum(p.numel() for p in t.parameters()) for t in tunings] == [1_189_632, 205_824]


def test_an_adapter_starts_as_nothing_and_reads_the_residual_stream():
    backbone, images = tiny_vit().double().eval(), probe_images().double()
    tuning = AdapterTuning(as_backbone(backbone), 4).double().eval()
    assert_close(tuning(as_backbone(backbone), images), backbone(images), rtol=0, atol=1e-12)
    x = backbone._pos_embed(backbone.patch_embed(images))
    for block, adapter in zip(backbone.blocks, tuning.adapters, strict=True):
        torch.nn.init.normal_(adapter.up.weight)
        u = x + block.attn(block.norm1(x))
        x = u + block.mlp(block.norm2(u)) + 0.1 * adapter.up(adapter.down(u).relu())
    assert_close(tuning(as_backbone(backbone), images), backbone.norm(x)[:, 0])


@pytest.mark.parametrize("tuning", ["adapter", "ssf"])
def test_only_the_first_task_tunes_and_the_users_model_is_left_alone(tuning):
    backbone, benchmark, images = tiny_vit().eval(), colour_benchmark(), probe_images()
    plain, plugin = backbone(images), RanPACPlugin(tuning=tuning, projection_size=50)
    strategy = naive(backbone, plugin)
    plugin.attach(strategy)
    initial = deepcopy(list(strategy.model.tuning.parameters()))
    strategy.train(benchmark.train_stream[0])
    tuned, steps = (
        deepcopy(list(strategy.model.tuning.parameters())),
        strategy.clock.train_iterations,
    )
    assert not any(torch.equal(a, b) for a, b in zip(initial, tuned, strict=True))
    strategy.train(benchmark.train_stream[1:])
    assert_close(list(strategy.model.tuning.parameters()), tuned, rtol=0, atol=0)
    assert strategy.clock.train_iterations == steps == 4
    assert torch.equal(backbone(images), plain)


@pytest.mark.parametrize("size", [60, 600])
def test_frozen_with_a_fixed_ridge_both_settings_predict_alike(size):
    sources, outputs = [colour_source("a", classes=4), colour_source("b", size=12)], []
    for setting in ("cross_domain", "category_randomized"):
        strategy = naive(tiny_vit(), RanPACPlugin(online=True, ridge=10.0, projection_size=size))
        train_and_test(strategy, make_benchmark(sources, setting))
        outputs.append(strategy.model(probe_images()))
    assert_close(*outputs, rtol=0, atol=2e-3)
    assert torch.equal(outputs[0].argmax(1), outputs[1].argmax(1))


@pytest.mark.parametrize(("online", "searched_rows"), [(False, 0), (True, 22)])
def test_bytes_equal_the_formula(online, searched_rows):
    strategy = naive(tiny_vit(), RanPACPlugin(tuning="none", projection_size=100, online=online))
    train_and_test(strategy, colour_benchmark())
    gram, projection, sums = 2 * 100 * 101, 4 * 32 * 100, 4 * 100 * 8
    assert measure_memory(strategy).total_bytes == gram + projection + sums + 4 * 32 * searched_rows


def test_a_cnn_works_without_tuning_and_is_refused_with_it():
    backbone, benchmark = timm.create_model("test_resnet"), colour_benchmark()
    backbone.pretrained_cfg["input_size"] = (3, 32, 32)
    with pytest.raises(ValueError, match="tuning='none'.*found ResNet"):
        naive(backbone, RanPACPlugin(tuning="adapter")).train(benchmark.train_stream[0])
    before = deepcopy(backbone.state_dict())
    strategy = naive(backbone, RanPACPlugin(tuning="none", projection_size=200))
    assert train_and_test(strategy, benchmark).mean_accuracy(3) > 0.9
    assert_close(backbone.state_dict(), before, rtol=0, atol=0)


def test_tuning_is_refused_online():
    with pytest.raises(ValueError, match="not online"):
        RanPACPlugin(tuning="adapter", online=True)
