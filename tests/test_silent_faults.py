"""Inputs off the usual path give the right number, or an error that names the cause."""

import gc
import math

import pytest
import torch
from avalanche.benchmarks import nc_benchmark, ni_benchmark, tensors_benchmark
from cases import build
from helpers import colour_benchmark, naive, probe_images, tiny_vit, upstream_benchmark
from torch.testing import assert_close

from avalanche_realistic.messages import Diverged
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins import NCMPlugin, load_state, save_state
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.testing.colours import colour_datasets

WHERE = "eval_phase/test_stream"


def test_a_metric_that_cannot_be_computed_is_nan_and_not_an_old_value():
    strategy, benchmark = build("finetune", train_epochs=1)[0], colour_benchmark()
    for train, test in zip(benchmark.train_stream[:2], benchmark.test_stream, strict=False):
        strategy.train(train)
        found = strategy.eval(test)
    assert math.isnan(found[f"last_accuracy/{WHERE}"])
    assert math.isnan(found[f"last_accuracy/{WHERE}/Exp000"])
    assert not math.isnan(found[f"last_accuracy/{WHERE}/Exp001"])


def test_metrics_and_the_clock_are_saved_with_the_state():
    unbroken, resumed = (build("finetune", train_epochs=2)[0] for _ in range(2))
    benchmark, found = colour_benchmark(), []
    for task in range(2):
        unbroken.train(benchmark.train_stream[task])
        unbroken.eval(benchmark.test_stream[: task + 1])
    save_state(unbroken, "state")
    load_state(resumed, "state")
    for strategy in (unbroken, resumed):
        torch.manual_seed(1)
        strategy.train(benchmark.train_stream[2])
        values = strategy.eval(benchmark.test_stream[:3])
        found.append([values[f"{name}/{WHERE}"] for name in ("average_accuracy", "forgetting")])
    assert found[0] == found[1] and vars(resumed.clock) == vars(unbroken.clock)


def test_one_test_set_for_all_experiences_gets_its_present_accuracy():
    train, test = colour_datasets()
    strategy, (images, labels) = build("finetune", train_epochs=1)[0], test.tensors
    for experience in (benchmark := ni_benchmark(train, test, 3, seed=0)).train_stream:
        strategy.train(experience)
        expected = (strategy.model(images).argmax(1) == labels).float().mean().item()
        assert strategy.eval(benchmark.test_stream)[f"last_accuracy/{WHERE}"] == expected


@pytest.mark.parametrize("method", ["finetune", "er_ace"])
def test_divergence_ends_the_run_and_names_its_task_and_cause(method):
    def optimizer(model, _):
        return torch.optim.SGD(model.parameters(), 1e30)

    with pytest.raises(Diverged, match=r"task 1.*learning rate"):
        build(method, optimizer=optimizer)[0].train(colour_benchmark().train_stream)


def test_features_that_are_not_finite_blame_the_backbone():
    (backbone := tiny_vit()).norm.weight.data[0] = torch.nan
    with pytest.raises(Diverged, match="broken weights"):
        naive(backbone, NCMPlugin()).train(colour_benchmark().train_stream)


@pytest.mark.parametrize("method", ["ncm", "coda_prompt", "ocm", "icarl"])
@pytest.mark.parametrize("kind", [torch.uint8, torch.int64, torch.float32])
def test_pixels_up_to_255_give_the_result_of_pixels_up_to_1(method, kind):
    def logits(prepare):
        strategy = build(method, train_epochs=1)[0]
        strategy.train(
            upstream_benchmark("nc", [[0, 1], [2, 3, 4, 5, 6, 7]], prepare).train_stream[0]
        )
        return strategy.model(prepare(probe_images()))

    assert_close(
        logits(lambda x: (255 * x).round().to(kind)), logits(torch.clone), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("method", ["ncm", "finetune"])
def test_one_nan_pixel_is_named(method):
    def spoil(images):
        images[-1, 0, 0, 0] = torch.nan
        return images

    with pytest.raises(ValueError, match="NaN") as error:
        build(method, train_epochs=1)[0].train(upstream_benchmark("nc", prepare=spoil).train_stream)
    assert "learning rate" not in str(error.value)


@pytest.mark.parametrize(("train", "test"), [(1, 255), (255, 1)])
def test_test_images_in_another_range_are_refused(train, test):
    sets = (
        colour_datasets(prepare=lambda x: train * x)[0],
        colour_datasets(prepare=lambda x: test * x)[1],
    )
    benchmark = nc_benchmark(*sets, 2, task_labels=False)
    (strategy := naive(tiny_vit(), NCMPlugin())).train(benchmark.train_stream)
    with pytest.raises(ValueError, match="255"):
        strategy.eval(benchmark.test_stream)


def test_a_failed_evaluation_never_resets_the_random_generator_later():
    (strategy := naive(tiny_vit(), NCMPlugin())).train(colour_benchmark().train_stream)
    with pytest.raises(ValueError, match="255"):
        strategy.eval(upstream_benchmark("nc", prepare=lambda x: 255 * x).test_stream)
    state = torch.manual_seed(5).get_state()
    del strategy
    gc.collect()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_huge_class_id_and_a_folder_for_a_checkpoint_get_messages(tmp_path):
    data = [(probe_images()[:2], torch.tensor([0, 10**9]))]
    with pytest.raises(ValueError, match="Number them from 0"):
        naive(tiny_vit(), NCMPlugin()).train(
            tensors_benchmark(data, data, task_labels=[0]).train_stream
        )
    with pytest.raises(OSError, match=r"state\.safetensors"):
        load_state(naive(tiny_vit(), NCMPlugin()), tmp_path)


class Mirrored(Classifier):
    def encode(self, view):
        return super().encode(view).flip(1)


class MirroredNCM(NCMPlugin):
    def build(self, backbone):
        return Mirrored(backbone, MeanHead(32))


def hooked(model):
    factors = [-1.0]
    model.blocks[0].register_forward_hook(lambda _, __, tokens: factors[0] * tokens)


def with_a_function(model):
    model.blocks[0].mlp.forward = torch.sin


def with_an_attribute(model):
    model.blocks[0].norm1.eps = 1.0


@pytest.mark.parametrize("change", [hooked, with_a_function, with_an_attribute, None])
def test_the_cache_never_serves_another_encoders_features(change, tmp_path):
    def sums(folder, changed):
        backbone = tiny_vit()
        if changed and change:
            change(backbone)
        kind = MirroredNCM if changed and not change else NCMPlugin
        (strategy := naive(backbone, kind(cache=folder))).train(colour_benchmark().train_stream[0])
        return strategy.model.head.sums

    plain, changed = sums(None, False), sums(None, True)
    assert not torch.allclose(plain, changed)
    for is_changed in (True, False, True):
        assert_close(sums(tmp_path, is_changed), changed if is_changed else plain)


def test_the_disk_cache_drops_what_was_used_least_recently(tmp_path):
    def misses(*batches):
        cache = FeatureCache(tmp_path, limit_mb=0.5)
        for batch in batches:
            images = torch.arange(10.0 * batch, 10 * batch + 10)[:, None]
            cache.fetch(b"encoder", images, lambda rows: rows.expand(-1, 5000))
        assert cache.nbytes <= 500_000
        return cache.misses

    assert [misses(0, 1), misses(0), misses(2), misses(0, 2), misses(1)] == [20, 0, 10, 0, 10]
