import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    colour_benchmark,
    meta_vit_base,
    naive,
    probe_images,
    start,
    tiny_vit,
    train_and_test,
)
from torch.testing import assert_close

from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.models.backbone import BlockEdit, as_backbone
from avalanche_realistic.plugins import (
    CodaPromptPlugin,
    DualPromptPlugin,
    InfLoRAPlugin,
    L2PPlugin,
    MoEAdapterPlugin,
    RAPFPlugin,
    SDLoRAPlugin,
    Transforms,
)
from avalanche_realistic.plugins.prompts.coda_prompt import component_weights, fresh_rows

PLAIN = {"transforms": Transforms(mean=(0,) * 3, std=(1,) * 3)}
ON_A_VIT = [L2PPlugin, DualPromptPlugin, CodaPromptPlugin, InfLoRAPlugin, SDLoRAPlugin]


def plain_block(block, x, prefix):
    """One image through one block, head by head, with the prefix concatenated."""
    q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, dim=1)
    half = len(prefix) // 2
    k, v = torch.cat([prefix[:half], k]), torch.cat([prefix[half:], v])
    heads = zip(*(part.chunk(block.attn.num_heads, dim=1) for part in (q, k, v)), strict=True)
    mixed = [(a @ b.T / a.shape[1] ** 0.5).softmax(1) @ c for a, b, c in heads]
    x = x + block.attn.proj(torch.cat(mixed, dim=1))
    return x + block.mlp(block.norm2(x))


@pytest.mark.parametrize("length", [0, 6])
def test_prefixes_equal_explicit_concatenation(length):
    model, images = tiny_vit().double(), probe_images(1).double()
    prefixes = torch.randn(3, len(images), length, 32).double()
    found = as_backbone(model).features(images, dict(enumerate(map(BlockEdit, prefixes))))
    for index, x in enumerate(model._pos_embed(model.patch_embed(images))):
        for block, prefix in zip(model.blocks, prefixes[:, index], strict=True):
            x = plain_block(block, x, prefix)
        assert_close(found[index], model.norm(x)[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        (L2PPlugin, 491_920),
        (DualPromptPlugin, 1_972_224 + 307_600),
        (CodaPromptPlugin, 15_360_000 + 307_600),
        (SDLoRAPlugin, 14_745_640 + 307_600),
    ],
)
def test_bytes_on_vit_base_with_100_classes_are_the_papers(plugin, expected):
    method = plugin()
    strategy = naive(meta_vit_base().to_empty(device="cpu"), method)
    method.attach(strategy)
    for task in range(10):
        method.model.start_task(list(range(10 * task, 10 * task + 10)))
    assert measure_memory(strategy).total_bytes == expected


@pytest.mark.parametrize("plugin", ON_A_VIT)
@pytest.mark.parametrize("shape", [{"depth": 1}, {"depth": 6, "width": 12, "img_size": 24}])
def test_any_width_depth_and_image_size_learns_more_than_ten_tasks(plugin, shape):
    strategy, stream = naive(tiny_vit(**shape), plugin()), colour_benchmark(train=2).train_stream
    for task in range(12):
        strategy.train(stream[task % 4])
    assert strategy.model(probe_images()).isfinite().all()
    assert len(strategy.model.head.classes) == 8


@pytest.mark.parametrize("plugin", [*ON_A_VIT, RAPFPlugin, MoEAdapterPlugin])
def test_an_unusable_model_is_refused_with_what_works(plugin):
    backbone = timm.create_model("test_resnet")
    with pytest.raises(ValueError, match=f"{plugin.__name__} needs.*found ResNet.*create_model"):
        naive(backbone, plugin()).train(colour_benchmark().train_stream[0])
    assert all(weight.requires_grad for weight in backbone.parameters())


@pytest.mark.parametrize("plugin", ON_A_VIT[:3])
def test_repeated_evaluation_reuses_queries(plugin):
    method = plugin()
    train_and_test(naive(tiny_vit(), method), colour_benchmark())
    assert (method.cache.misses, method.cache.hits) == (32, 12 + 20 + 24)


def one_step(plugin, tasks_before=0, size=10):
    """A strategy whose parameters hold the gradients of one step."""
    plugin.initialization = "paper"  # a zero head would pass no gradient on in the first step
    benchmark, strategy = colour_benchmark(), naive(tiny_vit(), plugin)
    for task in range(tasks_before):
        strategy.train(benchmark.train_stream[task])
    start(strategy, benchmark.train_stream[tasks_before])
    strategy.dataloader = [[part[:size] for part in next(iter(strategy.dataloader))]]
    strategy.training_epoch()
    return strategy


def test_l2p_trains_only_chosen_prompts_and_keys_only_through_the_pull():
    pool = one_step(L2PPlugin(pull=0.0), size=1).model.pool
    assert not pool.keys.grad.any()
    assert pool.prompts.grad.flatten(1).any(1).sum() == 5
    model = one_step(L2PPlugin(), size=1).model
    assert torch.equal(model.pool.keys.grad.any(1), model.pool.prompts.grad.flatten(1).any(1))
    gradients = [p.grad for p in model.parameters() if p.requires_grad]
    assert torch.nn.utils.get_total_norm(gradients) == pytest.approx(1, abs=1e-4)


def test_l2p_equals_a_plain_rewrite_whatever_the_keys_lengths():
    model, images = one_step(L2PPlugin(**PLAIN)).model.eval().double(), probe_images(1).double()
    backbone, pool, expected = model.backbone, model.pool, []
    for image in images[:, None]:
        best = F.cosine_similarity(backbone(image), pool.keys).argsort()[-5:]  # in rising order
        x = torch.cat(
            [pool.prompts[best].flatten(0, 1), backbone._pos_embed(backbone.patch_embed(image))[0]]
        )
        expected.append(backbone.norm(backbone.blocks(x[None]))[0, :25].mean(0))
    pool.keys.data *= torch.rand(10, 1) + 0.1
    assert_close(model(images), model.head(torch.stack(expected)))


def test_l2p_voting_is_a_marked_leak():
    plugin = L2PPlugin(batch_voting=True)
    model, images = one_step(plugin).model.eval(), probe_images()
    assert plugin.leaks == ["batch_voting"]
    assert not torch.allclose(model(images), torch.cat([model(x[None]) for x in images]), atol=1e-3)


@pytest.mark.parametrize("plugin", [DualPromptPlugin, lambda: CodaPromptPlugin(orthogonality=0.1)])
def test_old_prompts_and_head_rows_never_move_even_under_decay(plugin):
    backbone, stream = tiny_vit(), colour_benchmark().train_stream
    strategy = naive(
        backbone, plugin(), optimizer=torch.optim.AdamW(backbone.parameters(), 0.01, weight_decay=1)
    )
    strategy.train(stream[0])
    tables = [*strategy.model.pool.children(), strategy.model.head.table]
    before = [table().detach().clone() for table in tables]
    strategy.train(stream[1:])
    for table, rows in zip(tables, before, strict=True):
        assert torch.equal(table()[: len(rows)], rows) and len(table()) > len(rows)
    assert len(tables[0]()) == 4 * len(before[0]) == 4 * len(tables[0].live)


def test_dualprompt_keeps_its_two_losses_apart():
    model = one_step(DualPromptPlugin(**PLAIN), tasks_before=1).model
    pool, queries = model.pool, torch.randn(4, 32)
    assert torch.autograd.grad(model(probe_images()).sum(), pool.keys.live, allow_unused=True) == (
        None,
    )
    unused = torch.autograd.grad(
        pool.penalty(queries), [pool.general, pool.experts.live], allow_unused=True
    )
    assert unused == (None, None)
    expected = sum(1 - F.cosine_similarity(q, k, dim=0) for q in queries for k in pool.keys.live[0])
    assert_close(pool.penalty(queries), expected)


def test_dualprompt_takes_the_expert_of_the_nearest_key():
    model, images = one_step(DualPromptPlugin(**PLAIN)).model, probe_images()
    assert_close(model.train()(images), model.eval()(images))
    pool = model.pool
    pool.start_task()
    for place, block in enumerate(pool.expert_blocks):
        assert torch.equal(pool(pool.keys()[:, place]).prefixes[block], pool.experts()[:, place])


def test_coda_adds_orthonormal_rows_while_there_is_room():
    old = torch.randn(5, 8).double()  # trained rows are no longer orthogonal
    new = fresh_rows(old, 5)
    assert_close(new[:3] @ new[:3].T, torch.eye(3).double())
    assert (new[:3] @ old.T).abs().max() < 1e-12
    assert_close(new.norm(dim=1), torch.ones(5).double())


def test_coda_weights_are_cosines_and_ignore_scale():
    queries, attention, keys = (torch.randn(rows, 8).double() for rows in (4, 3, 3))
    expected = F.cosine_similarity(queries[:, None] * attention, keys, dim=2)
    assert_close(component_weights(2 * queries, 3 * attention, 0.5 * keys), expected)


def test_coda_starts_without_a_penalty_and_advances_with_the_tasks():
    strategy = start(
        naive(tiny_vit(), CodaPromptPlugin(orthogonality=1.0)), colour_benchmark().train_stream[0]
    )
    assert strategy.model.pool.penalty(None) < 1e-12
    pool = one_step(CodaPromptPlugin(), tasks_before=1).model.pool
    assert all(len(t.fixed) == 10 and t.live.grad.flatten(1).any(1).all() for t in pool.children())


def test_gradient_checkpointing_changes_no_gradient():
    model, gradients = one_step(CodaPromptPlugin(**PLAIN)).model, []
    for enabled in (False, True):
        model.backbone.set_grad_checkpointing(enabled)
        output = model(probe_images())[:, 2].sum()
        gradients.append(torch.autograd.grad(output, model.pool.components.live))
    assert_close(*gradients)
