import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_vit

from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.ops import linear
from avalanche_realistic.ops.flops import FlopCounter


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rows", [(200,), (3, 50), (150, 1)])
def test_the_convolution_equals_a_float64_linear_layer(rows, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    parts = [torch.randn(s, requires_grad=True) for s in ((*rows, 260), (140, 130), (140,))]
    x, weight, bias = parts[0][..., ::2], *parts[1:]
    fast, plain = (
        linear.linear(x, weight, bias),
        F.linear(x.double(), weight.double(), bias.double()),
    )
    pull = torch.randn_like(fast)
    results = [
        (y.float(), *torch.autograd.grad((y * pull).sum(), parts, retain_graph=True))
        for y in (fast, plain)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_sum_of_outer_products_equals_a_float64_product(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(linear, "blas_is_slow", lambda: True)
    left, right = torch.randn(200, 140)[:, :70], torch.randn(200, 130)
    expected = (left.double().T @ right.double()).float()
    torch.testing.assert_close(linear.outer_sum(left, right), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_vit_gives_the_same_features_gradients_and_flops(checkpointing, monkeypatch):
    def run(slow_blas):
        monkeypatch.setattr(linear, "blas_is_slow", lambda: slow_blas)
        model = tiny_vit(width=128, depth=2)
        backbone = as_backbone(model, Execution(checkpointing=checkpointing))
        with FlopCounter() as flops:
            features = backbone.features(torch.rand(30, 3, 16, 16))
            features[:, 0].mean().backward()
        return features, [weight.grad for weight in model.parameters()], flops.total

    *fast, fast_flops = run(True)
    *plain, plain_flops = run(False)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert fast_flops == plain_flops
