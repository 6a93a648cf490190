"""Avalanche's own strategies and plugins, as runs and as rows of a report."""

import re
from pathlib import Path

import pytest
import torch
from avalanche.training import plugins as upstream
from helpers import (
    colour_benchmark,
    naive,
    result,
    save_npz,
    steady_cnn,
    tiny_cnn,
    train_and_test,
    upstream_benchmark,
)

from avalanche_realistic.cli import main
from avalanche_realistic.experiments import run as running
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.experiments.results import write_run
from avalanche_realistic.experiments.sweep import read_sweep
from avalanche_realistic.plugins import FinetunePlugin, NCMPlugin
from avalanche_realistic.plugins.core import compatibility

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MANUAL = (Path(__file__).parents[1] / "docs" / "sweeps.md").read_text()
IMAGE = 16 * 16 * 3


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(running, "draw", lambda *_: None)
    start = (
        f"run --data {save_npz('a.npz', train=10)} --backbone mlp --experiences 2 --batch-size 10"
    )
    return lambda line: main(f"{start} --method avalanche.training{line}".split())


@pytest.mark.parametrize(
    "name", [":DER", ":SCR", ":GDumb", *(f".plugins:{n}Plugin" for n in ("GDumb", "Replay", "MIR"))]
)
def test_a_baseline_remembers_and_its_buffer_is_counted(cli, name):
    assert cli(f"{name} --options.mem_size 24 --epochs 6 --out a") == 0
    assert result("a")["memory"]["by_kind"]["image"] == 24 * IMAGE
    assert result("a")["accuracy_matrix"][1][0] > 0.2 and result("a")["compute"]["training_flops"]


def test_a_baseline_without_steps_runs(cli):
    assert cli(":StreamingLDA --data digits --per-class 40,10 --out a") == 0
    assert result("a")["last_accuracy"] > 0.75


def test_a_budget_sizes_a_baselines_buffer(cli, capsys):
    sgd = "--optimizer.name SGD --optimizer.lr 0.01"
    assert cli(f":DER {sgd} --memory-budget 0.4 --out a") == 0
    assert 400_000 - 12 * IMAGE < result("a")["memory"]["total_bytes"] <= 400_000
    assert cli(f":GDumb {sgd} --memory-budget 0.4") == 2
    assert "cannot fit 0.4 MB" in capsys.readouterr().err


def test_a_task_aware_baseline_chooses_within_the_task(cli):
    assert cli(":Naive --benchmark.task_aware true --out a") == 0
    assert result("a")["last_accuracy"] == result("a")["within_task_accuracy"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (":EWC", "needs --options.ewc_lambda"),
        (":DER --options.alhpa 1", "Did you mean 'alpha'"),
        (":DER --options.alpha much", "is a number"),
        (":PackNet", "write_run"),
        (":ER_AML --options.mem_size 20", "hangs unless"),
        (":Naive --optimizer.name SGD --optimizer.lr 1e30", "diverged in task 1"),
    ],
)
def test_a_baseline_that_cannot_work_says_why(cli, capsys, line, message):
    assert cli(line) == 2 and message in capsys.readouterr().err


def test_the_manuals_sweeps_are_valid():
    sizes = []
    for text in re.findall(r"```yaml\n(.*?)```", MANUAL, re.S):
        Path("s.yaml").write_text(text)
        sizes.append(read_sweep("s.yaml", Path("o")).size)
    assert sizes == [3 * (3 + 3), 12 + 1, 5]


def test_runs_from_python_stand_beside_those_of_the_command_line():
    exec(re.findall(r"```python\n(.*?)```", MANUAL, re.S)[0], {})
    assert main("run --method ncm --backbone mlp --data digits --per-class 20,10".split()) == 0
    (study,), problems, _ = collect(Path("runs"))
    assert {group.name: len(group.results) for group in study.groups} == {"ncm": 1, "Replay": 2}
    assert not problems and result("runs/replay-0")["memory"]["by_kind"]["image"] > 0
    assert main(["report", "runs"]) == 0


def test_a_run_on_avalanches_own_benchmark_is_known_by_its_data_and_arguments():
    def write(seed, tasks, lr=0.01, prepare=lambda x: x):
        benchmark = upstream_benchmark("nc", tasks, prepare)
        strategy = naive(tiny_cnn(), NCMPlugin(), lr=lr)
        with pytest.raises(ValueError, match="no accuracy"):
            write_run(strategy, benchmark, "early", label="mine", seed=seed)
        accuracy = train_and_test(strategy, benchmark).mean_accuracy(1)
        written = write_run(strategy, benchmark, f"runs/{seed}", label="mine", seed=seed)
        assert written["last_accuracy"] == accuracy
        with pytest.raises(ValueError, match="holds a run"):
            write_run(strategy, benchmark, f"runs/{seed}", label="mine", seed=seed)

    tasks = [[0, 1, 2, 3], [4, 5, 6, 7]]
    write(0, tasks), write(1, tasks[::-1]), write(2, tasks, lr=0.5)
    write(3, tasks, prepare=lambda x: 1 - x)
    studies = collect(Path("runs")).studies
    assert [sorted(len(group.results) for group in s.groups) for s in studies] == [[1, 2], [1]]


ARGUMENTS = {
    "AGEMPlugin": (20, 10),
    "EWCPlugin": (1e3,),
    "GEMPlugin": (20, 0.5),
    "LwFPlugin": (2, 2),
    "MASPlugin": (10,),
    "MIRPlugin": (10, 40, 20),
    "RWalkPlugin": (1, 0.9, 2),
}


def weights_after_two_tasks(*plugins):
    backbone = steady_cnn()
    strategy = naive(backbone, FinetunePlugin(), *plugins, train_epochs=3)
    strategy.train(colour_benchmark(train=10).train_stream[:2])
    return torch.nn.utils.parameters_to_vector(backbone.parameters())


@pytest.mark.parametrize("name", compatibility._BESIDE_FINETUNING)
def test_each_plugin_that_may_go_beside_fine_tuning_has_an_effect(name):
    weights = weights_after_two_tasks(getattr(upstream, name)(*ARGUMENTS[name]))
    assert weights.isfinite().all() and (weights - weights_after_two_tasks()).norm() > 0.1


def test_a_plugin_that_would_do_nothing_beside_fine_tuning_is_refused():
    with pytest.raises(ValueError, match="SynapticIntelligencePlugin does not work"):
        weights_after_two_tasks(upstream.SynapticIntelligencePlugin(100))
