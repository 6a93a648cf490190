from copy import deepcopy

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import colour_benchmark, naive, probe_images, start, tiny_vit
from torch.testing import assert_close

from avalanche_realistic.models.classifier import PassContext
from avalanche_realistic.plugins import InfLoRAPlugin, SDLoRAPlugin, Transforms
from avalanche_realistic.plugins.adapters.inflora import free_directions
from avalanche_realistic.state.subspace import Subspace

WIDE = {"transforms": Transforms(mean=(0,) * 3, std=(1,) * 3), "initialization": "paper"}
STREAM = colour_benchmark().train_stream


def features(model, training=False):
    return (
        model.train(training)
        .run(probe_images().to(model.backbone.cls_token), PassContext())
        .features
    )


def after(tasks, plugin):
    """A float64 strategy, with weight decay, that has trained so many tasks."""
    backbone = tiny_vit().double()
    backbone.patch_embed.register_forward_pre_hook(lambda _, args: args[0].double())
    strategy = naive(backbone, plugin, optimizer=torch.optim.AdamW(backbone.parameters(), 0.02))
    for task in range(tasks):
        strategy.train(STREAM[task])
    return strategy


@pytest.mark.parametrize("plugin", [InfLoRAPlugin, lambda: SDLoRAPlugin(rank=[4, 2])])
def test_peft_alone_loads_the_exported_adapter(plugin, tmp_path):
    strategy = naive(tiny_vit(), plugin())
    strategy.train(STREAM)
    strategy.plugins[0].save_adapter(tmp_path / "adapter")
    loaded, images = (
        peft.PeftModel.from_pretrained(tiny_vit(), tmp_path / "adapter"),
        probe_images(),
    )
    expected = strategy.model.run(images, PassContext()).features
    prepared = strategy.model.prepare(images)
    assert_close(loaded(prepared), expected, atol=1e-4, rtol=0)
    assert (tiny_vit()(prepared) - expected).abs().max() > 0.1


@pytest.mark.parametrize("online", [False, True])
def test_inflora_updates_avoid_old_inputs_and_leave_the_queries(online):
    plugin = InfLoRAPlugin(rank=3, online=online, **WIDE)
    strategy = after(1, plugin)
    old = [space.basis.clone() for space in plugin.state.subspaces]
    strategy.train(STREAM[1])
    for basis, space, (down, up) in zip(
        old, plugin.state.subspaces, strategy.model.factors(), strict=True
    ):
        update = up[:, 3:] @ down[3:]
        assert_close(down[3:] @ down[3:].T, torch.eye(3).double() / 3)
        assert (update @ basis).abs().max() < 1e-10 < update.abs().max()
        assert not update[:32].any() and 0 < basis.shape[1] <= space.rank


def test_inflora_uses_peft_layers_and_opening_or_closing_a_task_changes_no_feature():
    strategy = after(1, InfLoRAPlugin(**WIDE))
    model, before = strategy.model, features(strategy.model)
    start(strategy, STREAM[1])
    assert all(isinstance(layer, peft.tuners.lora.LoraLayer) for layer in model.live)
    assert_close(features(model, training=True), before)
    strategy.training_epoch()
    factored = features(model, training=True)
    model.end_task()
    assert_close(features(model), factored)
    assert not torch.allclose(factored, before)


def test_infloras_moment_is_that_of_the_tokens_in_any_batches():
    model, images = start(after(0, InfLoRAPlugin(**WIDE)), STREAM[0]).model, probe_images().double()
    backbone = model.backbone
    x = backbone.blocks[1].norm1(
        backbone.blocks[0](backbone._pos_embed(backbone.patch_embed(images)))
    )
    for batches in ([images], images.flip(0).split(3)):
        assert_close(model.input_moments(batches)[1], torch.einsum("bti,btj->ij", x, x))


def test_inflora_takes_singular_vectors_of_the_projected_moment_and_zeros_past_its_rank():
    space, tokens = Subspace(8).double(), torch.randn(4, 8).double()
    space.protect(torch.linalg.qr(torch.randn(8, 2).double()).Q)
    moment = tokens.T @ tokens
    expected = torch.linalg.svd(space.free_part(moment).T).U[:, :2]
    down = free_directions(space, moment, 6)
    assert_close(3 * down[:2].T @ down[:2], expected @ expected.T)
    assert down.any(1).tolist() == [True] * 4 + [False] * 2


def test_sd_lora_starts_as_the_stock_model():
    model = start(after(0, SDLoRAPlugin(**WIDE)), STREAM[0]).model
    assert_close(features(model, training=True), model.backbone(probe_images().double()))


def test_sd_lora_equals_a_sum_of_normalised_branches_in_value_and_gradient():
    model = after(3, SDLoRAPlugin(rank=[4, 3, 2], **WIDE)).model
    assert model.ranks == [4, 3, 2]
    weights = {}
    for block, qkv in enumerate(model.encoder.qkv_layers):
        parts = [0, torch.zeros(32, 32), 0]
        branches = zip(model.down().split(model.ranks), model.up().split(model.ranks), strict=True)
        for task, (down, up) in enumerate(branches):
            for slot in (0, 1):
                a, b = down[:, block, slot], up[:, block, slot].T
                parts[2 * slot] += (
                    model.magnitudes[task] * b @ a / (1 if task == 2 else a.norm() * b.norm())
                )
        weights[f"blocks.{block}.attn.qkv.weight"] = qkv.weight + torch.cat(parts)
    expected = torch.func.functional_call(model.backbone, weights, probe_images().double())
    assert_close(features(model), expected)
    found, learning = (
        features(model, training=True),
        [model.magnitudes, model.down.live, model.up.live],
    )
    assert_close(*(torch.autograd.grad(f[:, 0].sum(), learning) for f in (found, expected)))
    model.down.fixed[:4] *= 3
    model.up.fixed[4:] *= 0.1
    assert_close(features(model), expected)


def test_sd_lora_resets_magnitudes_fixes_old_factors_and_starts_with_the_right_gradients():
    strategy = after(1, SDLoRAPlugin(magnitude=0.8, **WIDE))
    model = strategy.model
    old = deepcopy([model.down.live.data, model.up.live.data])
    start(strategy, STREAM[1])
    assert model.magnitudes.tolist() == [0.8, 0.8]
    F.mse_loss(features(model, training=True), torch.randn(16, 32).double()).backward()
    assert (model.magnitudes.grad != 0).tolist() == [True, False]
    assert model.up.live.grad.any() and not model.down.live.grad.any()
    strategy.training_epoch()
    assert_close([model.down.fixed, model.up.fixed], old, rtol=0, atol=0)
