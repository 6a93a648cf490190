import re

import pytest
import torch
from avalanche.models import SimpleMLP
from cases import CASES, Case, every_method
from helpers import colour_benchmark, naive, result, tiny_clip, tiny_vit, train_and_test
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from avalanche_realistic.cli import main
from avalanche_realistic.evaluation import ComputeBudgetPlugin, MemoryBudgetPlugin
from avalanche_realistic.experiments.assemble import plugin_class
from avalanche_realistic.ops.flops import FlopCounter, counted_once
from avalanche_realistic.plugins import (
    CodaPromptPlugin,
    NCMPlugin,
    RAPFPlugin,
    Transforms,
    fit_to_budget,
)

# Their bases grow only as far as the data asks, so the budget is a limit and not a size.
DATA_DEPENDENT = ("gpm", "trgp", "api")
LARGEST = {"aper": 32}  # the tiny ViT's width; a covariance ends at "full"


@every_method
@pytest.mark.parametrize("online", [False, True])
def test_a_method_fits_three_budgets_or_names_its_minimum(method, online):
    case, kind, benchmark = (
        CASES.get(method, Case()),
        plugin_class(method),
        colour_benchmark(train=15),
    )
    if online and not hasattr(kind(), "online"):
        pytest.skip("The method has one form.")
    options = case.options | ({"online": True} if online else {})
    with pytest.raises(ValueError, match="cannot fit -1 MB") as error:
        fit_to_budget(kind(**options), case.backbone(), benchmark, -1)
    least = float(re.search(r"at least (\S+) MB", str(error.value))[1]) * 1.00001
    step = {"coda_prompt": 0.08, "fecam": 0.008}.get(method, 0.03)  # their steps of size differ
    for budget in (least, least + step, least + 2 * step) if kind.size_option else [least]:
        plugin, backbone, memory = kind(**options), case.backbone(), MemoryBudgetPlugin(budget)
        size = fit_to_budget(plugin, backbone, benchmark, budget)
        naive(backbone, plugin, memory, train_mb_size=45).train(benchmark.train_stream)
        if size == LARGEST.get(method, "full") or method == "layup":  # which has three sizes here
            continue
        if method not in DATA_DEPENDENT and (budget > least or not kind.size_option):
            assert max(report.total_mb for report in memory.history) >= 0.8 * budget


def test_the_command_line_sizes_a_method_and_records_it(command):
    assert main([*command, *"--method ranpac --online --memory-budget 0.1 --out a".split()]) == 0
    found = result("a")
    assert (
        80_000 < found["memory"]["total_bytes"] <= 100_000
        and found["sized"]["projection_size"] > 100
    )


def test_our_counter_agrees_with_pytorchs_also_on_fused_attention():
    model, images = tiny_vit(), torch.rand(2, 3, 16, 16)
    with FlopCounterMode(display=False) as theirs, sdpa_kernel(SDPBackend.MATH):
        model(images)
    with FlopCounter() as ours:
        model(images)
    assert ours.total == theirs.get_total_flops() > 0


def counted(model, *plugins, limit=None, **options):
    compute = ComputeBudgetPlugin(limit)
    strategy = naive(model, compute, *plugins, **options)
    train_and_test(strategy, colour_benchmark())
    return compute, strategy


@pytest.mark.parametrize("eval_every", [-1, 1])
def test_flops_of_an_mlp_by_hand(eval_every):
    compute, _ = counted(SimpleMLP(8, 768, 4), train_epochs=3, eval_every=eval_every)
    assert compute.inference_flops == 2 * (768 * 4 + 4 * 8)
    assert compute.training_flops == 3 * 88 * 2 * (2 * 768 * 4 + 3 * 4 * 8)


@pytest.mark.parametrize(
    ("backbone", "plugin"),
    [(tiny_vit, NCMPlugin), (tiny_vit, CodaPromptPlugin), (tiny_clip, RAPFPlugin)],
)
def test_cache_hits_never_lower_the_flops(tmp_path, backbone, plugin):
    methods = [plugin(cache=tmp_path, transforms=Transforms()) for _ in range(3)]
    methods[2].cache = None
    cold, warm, uncached = (counted(backbone(), m, train_epochs=2)[0] for m in methods)
    assert methods[1].cache.misses == 0
    assert cold.training_flops == warm.training_flops == uncached.training_flops > 0
    assert cold.inference_flops == warm.inference_flops == uncached.inference_flops > 0


def test_marked_work_is_watched_once_for_each_key_and_always_counted():
    known, watched = {}, []
    with FlopCounter() as counter:
        for rows in (2, 2, 3, 2):
            with counted_once(known, rows):
                before = counter.total
                torch.ones(rows, 5) @ torch.ones(5, 7)
                watched.append(counter.total - before)
    assert watched == [140, 0, 210, 0] and counter.total == 3 * 140 + 210


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("inflora", {}),
        ("ranpac", {}),
        ("ssiat", {}),
        ("strata", {"adapt": "always", "budget_mb": 0.1}),
    ],
)
def test_watching_repeated_passes_once_changes_no_count(monkeypatch, method, options):
    def counts():
        torch.manual_seed(0)
        case = CASES.get(method, Case())
        compute, _ = counted(case.backbone(), plugin_class(method)(**case.options | options))
        return compute.training_flops, compute.inference_flops

    found = counts()
    monkeypatch.setattr("avalanche_realistic.ops.flops._get_current_dispatch_mode", lambda: None)
    assert found == counts() and min(found) > 0


@pytest.mark.parametrize("epochs", [1, 5])
def test_a_compute_budget_stops_each_experience_and_skips_none(epochs):
    step = 10 * 2 * (2 * 768 * 4 + 3 * 4 * 8)
    strategy = naive(SimpleMLP(8, 768, 4), ComputeBudgetPlugin(1.05 * step), train_epochs=epochs)
    strategy.train(colour_benchmark().train_stream)
    assert strategy.clock.train_iterations == 4 * 2


def test_a_budget_holds_on_a_blurry_stream_under_adam(command):
    flags = "--method er --setting blurry --online --memory-budget 0.05 --out a"
    assert main([*command, *flags.split(), "--optimizer", "{name: Adam, lr: 0.001}"]) == 0
    assert 45_000 < result("a")["memory"]["total_bytes"] <= 50_000
