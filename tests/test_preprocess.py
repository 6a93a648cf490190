import pytest
import torch
import torchvision.transforms.v2 as T
from helpers import naive, probe_images, tiny_vit, upstream_benchmark
from torch.testing import assert_close

from avalanche_realistic.models.backbones.base import InputSpec
from avalanche_realistic.models.nets import Dropout
from avalanche_realistic.models.preprocess import Preprocessor, Transforms
from avalanche_realistic.ops.images import draw_boxes, resize, resized_crops
from avalanche_realistic.plugins import NCMPlugin

SPEC = InputSpec((16, 16), 3, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [8, 50])
def test_batched_crops_equal_torchvisions(mode, side):
    images = torch.rand(6, 3, 24, 30).double()
    boxes = draw_boxes(6, (24, 30), (0.05, 1.0), images.device)
    expected = [
        T.functional.resized_crop(x, *map(int, box), [side, side], T.InterpolationMode(mode))
        for x, box in zip(images, boxes, strict=True)
    ]
    assert_close(resized_crops(images, boxes, (side, side), mode), torch.stack(expected))


def test_boxes_are_distributed_as_torchvisions():
    crop = T.RandomResizedCrop(8, (0.08, 1.0))
    drawn = (crop.make_params([torch.zeros(3, 32, 48)]) for _ in range(3000))
    theirs = torch.tensor([[p[k] for k in ("top", "left", "height", "width")] for p in drawn])
    ours = draw_boxes(3000, (32, 48), (0.08, 1.0), torch.device("cpu"))
    assert_close(ours.mean(0), theirs.float().mean(0), atol=0.7, rtol=0)
    assert_close(ours.std(0), theirs.float().std(0), atol=0.7, rtol=0)


def test_resizing_with_a_centre_crop_equals_torchvisions():
    images = torch.rand(2, 3, 30, 45)
    expected = T.CenterCrop(224)(T.Resize(256)(images))
    assert_close(resize(images, (224, 224), "bilinear", 0.875), expected)


def test_augmentation_is_drawn_for_each_image_and_in_training_only():
    prepare = Preprocessor(SPEC, Transforms(scale=(0.3, 1.0), flip=True), "raw")
    copies = torch.rand(1, 3, 16, 16).expand(20, -1, -1, -1)
    assert len(prepare(copies).unique(dim=0)) > 15
    assert_close(prepare.eval()(copies), (copies - 0.5) / 0.25)


def test_the_first_training_batch_decides_for_good():
    raw, normalised = probe_images(), probe_images() * 4 - 2
    for first, expected in ((raw, normalised), (normalised, raw)):
        prepare = Preprocessor(SPEC, Transforms(), "auto")
        prepare.observe(first)
        prepare.observe(raw if first is normalised else normalised)
        restored = Preprocessor(SPEC, Transforms(), "auto")
        restored.load_state_dict(prepare.state_dict())
        assert_close(restored(raw), expected)


def test_normalised_benchmarks_are_never_normalised_twice():
    sums = []
    for prepare in (lambda x: x, lambda x: x * 4 - 2):
        backbone = tiny_vit()
        backbone.pretrained_cfg |= {"mean": SPEC.mean, "std": SPEC.std}
        strategy = naive(backbone, NCMPlugin())
        strategy.train(upstream_benchmark("nc", prepare=prepare).train_stream)
        sums.append(strategy.model.head.sums)
    assert_close(*sums, atol=1e-4, rtol=1e-4)


def test_grey_and_uint8_images_are_converted():
    prepare = Preprocessor(SPEC, Transforms(), "raw")
    assert_close(
        prepare(torch.full((1, 1, 8, 8), 255, dtype=torch.uint8)), torch.full((1, 3, 16, 16), 2.0)
    )


def test_the_fast_dropout_drops_its_share_and_keeps_the_mean():
    ones = torch.ones(50, 7, 31, 31).contiguous(memory_format=torch.channels_last)
    dropped = Dropout(0.2)(ones)
    assert dropped.unique().tolist() == [0, 1.25]
    assert_close(dropped.mean((0, 2, 3)), torch.ones(7), atol=0.01, rtol=0)
