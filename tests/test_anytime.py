"""Anytime accuracy, the accuracy of head and tail classes, and runs on untidy streams."""

import math
from pathlib import Path
from statistics import fmean

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from helpers import colour_benchmark, colour_source, result, save_npz, steady_cnn, tiny_vit
from PIL import Image
from test_wandb import read_run, records
from torch import nn

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import Benchmark, make_benchmark
from avalanche_realistic.cli import main
from avalanche_realistic.evaluation import ComputeBudgetPlugin, continual_metrics
from avalanche_realistic.evaluation.matrix import AccuracyMatrix
from avalanche_realistic.experiments import assemble
from avalanche_realistic.experiments import run as running
from avalanche_realistic.experiments.report import figures, tables
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.experiments.sweep import read_sweep

EQUAL = [[5, 2], [7, 0], [6, 3], [4, 1]]
ANYTIME = "anytime_accuracy/eval_phase/test_stream"


def build(model, *parts, every, epochs=1, stream="test"):
    return Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        plugins=list(parts),
        evaluator=EvaluationPlugin(continual_metrics(every=every, stream=stream), loggers=[]),
        train_mb_size=5,
        train_epochs=epochs,
        eval_mb_size=7,
    )


def learn(strategy, benchmark):
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        last = strategy.eval(benchmark.test_stream[: task + 1])
    return last


def points(strategy):
    return strategy.evaluator.metrics[0].anytime.curve["points"]


class PlainRewrite(SupervisedPlugin):
    """Scores the model after every step, image by image."""

    def __init__(self, benchmark):
        super().__init__()
        self.tests = [sample for task in benchmark.test_stream for sample in task.dataset]
        self.seen, self.images, self.scores = set(), 0, {}

    def after_training_iteration(self, strategy, **kwargs):
        self.seen |= set(strategy.mb_y.tolist())
        self.images += len(strategy.mb_y)
        seen, model = sorted(self.seen), strategy.model.eval()
        hits = [seen[model(x[None])[0, seen].argmax()] == y for x, y, _ in self.tests if y in seen]
        self.scores[self.images] = fmean(hits)
        model.train()


@pytest.mark.parametrize("ours", [False, True])
def test_the_curve_is_that_of_a_plain_rewrite(ours):
    benchmark = colour_benchmark(train=6, test=2)  # tasks of 18, 12, 6 and 12 images
    model, rewrite = nn.Sequential(steady_cnn(), nn.Linear(32, 8)), PlainRewrite(benchmark)
    strategy = build(model, *[plugins.FinetunePlugin()] * ours, rewrite, every=4)
    last = learn(strategy, benchmark)
    reached = [min(n for n in rewrite.scores if n >= 4 * k) for k in range(1, 13)]
    assert reached[:6] == [5, 10, 15, 18, 23, 28] and reached.count(41) == 1
    assert points(strategy) == [(n, pytest.approx(rewrite.scores[n])) for n in reached]
    assert last[ANYTIME] == pytest.approx(fmean(rewrite.scores[n] for n in reached))


METHODS = {
    "ncm": lambda: [plugins.NCMPlugin()],
    "strata": lambda: [plugins.StrataPlugin(0.1)],
    "gaussian": lambda: [plugins.GaussianPlugin()],
    "ranpac": lambda: [plugins.RanPACPlugin(projection_size=64)],
    "coda_prompt": lambda: [plugins.CodaPromptPlugin(), plugins.RehearsalPlugin(8)],
    "inflora": lambda: [plugins.InfLoRAPlugin()],
    "icarl": lambda: [plugins.ICaRLPlugin(memory_size=16)],
    "er_ace": lambda: [plugins.ERACEPlugin(memory_size=16)],
    "upstream replay": lambda: [plugins.FinetunePlugin(), ReplayPlugin(8)],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", METHODS)
def test_checkpoints_change_no_later_result_and_agree_with_the_ends_of_tasks(name):
    def run(every):
        benchmark, compute = (
            colour_benchmark(EQUAL[:2] + [[1, 3], [4, 6]], train=5),
            ComputeBudgetPlugin(),
        )
        strategy = build(tiny_vit(depth=5), *METHODS[name](), compute, every=every, epochs=2)
        last = learn(strategy, benchmark)
        weights = {k: v for k, v in strategy.model.state_dict().items() if torch.is_tensor(v)}
        return (
            strategy,
            last,
            (weights, torch.rand(1), compute.training_flops, benchmark.train_passes),
        )

    (_, plain, expected), (strategy, _, found) = run(None), run(5)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [n for n, _ in points(strategy)][1::2] == [10, 20, 30, 40] and len(points(strategy)) == 8
    at_ends = fmean(score for _, score in points(strategy)[1::2])
    assert at_ends == pytest.approx(plain["average_accuracy/eval_phase/test_stream"])


def test_a_frozen_method_is_solved_on_demand_and_encodes_each_test_image_once():
    benchmark, backbone = colour_benchmark(EQUAL, train=20), steady_cnn()
    method = plugins.NCMPlugin()
    strategy = build(backbone, method, every=5)
    learn(strategy, benchmark)
    # A stale classifier would miss all new classes, and there would be none in the first task.
    assert len(points(strategy)) == 32 and min(score for _, score in points(strategy)) > 0.9
    assert method.cache.misses == 8 * (20 + 4) and "features" not in vars(method)


def test_online_pieces_count_their_images_and_a_short_stream_has_no_value():
    benchmark = colour_benchmark(EQUAL, train=5)
    strategy = build(steady_cnn(), plugins.NCMPlugin(), every=15, stream=benchmark.test_stream)
    last = strategy.train(split_online_stream(benchmark.train_stream, 5))
    assert [n for n, _ in points(strategy)] == [15, 30] and last[ANYTIME] > 0.9
    assert ANYTIME not in learn(build(steady_cnn(), plugins.NCMPlugin(), every=41), benchmark)


def test_a_curve_with_a_missing_start_has_no_mean_and_known_tasks_are_refused():
    benchmark = colour_benchmark(EQUAL, train=5)
    (first := build(steady_cnn(), plugins.NCMPlugin(), every=None)).train(benchmark.train_stream[0])
    plugins.save_state(first, "state")
    plugins.load_state(second := build(steady_cnn(), plugins.NCMPlugin(), every=5), "state")
    assert math.isnan(second.train(benchmark.train_stream[1]).get(ANYTIME, math.nan))
    with pytest.raises(ValueError, match="not task-aware"):
        learn(build(steady_cnn(), plugins.NCMPlugin(), every=5), colour_benchmark(task_aware=True))


def test_later_domains_wait_for_their_tasks():
    sources = [colour_source(name, train=5) for name in "ab"]
    sources[1].test.labels[:] = (sources[1].test.labels + 1) % 8  # so that these are all missed
    strategy = build(steady_cnn(), plugins.NCMPlugin(), every=40)
    learn(strategy, make_benchmark(sources, "domain_incremental", class_order="natural"))
    assert [score for _, score in points(strategy)] == [1, 0.5]


@pytest.mark.parametrize("method", ["ncm", "finetune --epochs 3 --checkpoint-every 0"])
def test_a_resumed_run_has_the_same_curve(command, monkeypatch, method):
    monkeypatch.setattr(running, "draw", lambda *_: None)
    command = [*command, *f"--method {method} --batch-size 4 --evaluate-every 3 --out".split()]
    assert main([*command, "runs/whole"]) == 0
    hook = "_before_training_exp" if method == "ncm" else "_before_update"

    def stop(strategy, original=getattr(Naive, hook), **kwargs):  # noqa: B008
        clock = strategy.clock
        if clock.train_exp_counter == 2 and (method == "ncm" or clock.train_exp_epochs == 2):
            raise KeyboardInterrupt
        original(strategy, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Naive, hook, stop)
        assert main([*command, "cut"]) == 130
    assert main([*command, "cut"]) == 0
    curve = result("runs/whole")["anytime_curve"]
    assert result("cut")["anytime_curve"] == curve and len(curve) == 40 // 3
    assert result("cut")["anytime_accuracy"] == pytest.approx(fmean(score for _, score in curve))
    (study,) = collect(Path("runs")).studies
    assert tables.row(study.groups[0])["Anytime %"]
    line = figures._curves(study, figures._over_images, "", "").axes[0].lines[0]
    assert line.get_xdata().tolist() == [n for n, _ in curve]


def test_wandb_plots_it_against_images_and_an_online_run_stays_online(command):
    assert (
        main([*command, *"--method ncm --online --evaluate-every 20 --wandb p --out o".split()])
        == 0
    )
    assert [row["images"] for row in read_run("o")[0] if ANYTIME in row] == [20, 40]
    (path,) = Path("o").glob("**/offline-run-*/*.wandb")
    axes = {r.metric.name: r.metric.step_metric for r in records(path) if r.HasField("metric")}
    assert axes[ANYTIME] == "images" and result("o")["train_passes"] == 1


def test_head_and_tail_are_means_over_their_seen_classes():
    matrix = AccuracyMatrix(
        [0, 1], by_class={0: [[0, 10, 9], [1, 2, 1]], 1: [[1, 2, 0], [2, 5, 5]]}
    )
    groups = {"head": [0, 1], "middle": [2, 3], "tail": [4]}
    expected = {"head_accuracy": (0.9 + 0.25) / 2, "middle_accuracy": 1, "tail_accuracy": None}
    assert matrix.group_accuracies(groups) == expected
    del matrix.by_class[1]
    assert set(matrix.group_accuracies(groups).values()) == {None}


def test_the_hardest_stream_runs_and_is_reported(command):
    save_npz("colours.npz", train=30, classes=9)
    stream = "--setting blurry --benchmark.imbalance 0.1 --online --memory-budget 1"
    flags = f"--method strata {stream} --evaluate-every 25 --out runs/a"
    assert main([*command, *flags.split()]) == 0
    found = result("runs/a")
    thirds = [found[f"{name}_accuracy"] for name in ("head", "middle", "tail")]
    assert fmean(thirds) == pytest.approx(found["sample_weighted_accuracy"]) and min(thirds) > 0.9
    assert found["anytime_accuracy"] > 0.9 and found["train_passes"] == 1
    assert tables.row(collect(Path("runs")).studies[0].groups[0])["Tail %"]


def test_one_test_set_for_all_tasks_is_scored_after_each(command, monkeypatch):
    tasks, whole = colour_benchmark(EQUAL), colour_benchmark([list(range(8))])
    streams = {"train": tasks.task_images["train"], "test": whole.task_images["test"]}
    shared = Benchmark(streams, tasks.class_names, tasks.class_sources, content=tasks._content)
    monkeypatch.setattr(assemble, "make_tasks", lambda _: shared)
    assert main([*command, *"--method ncm --evaluate-every 22 --out runs/a".split()]) == 0
    found = result("runs/a")
    assert found["accuracy_after_task"] == [0.25, 0.5, 0.75, 1] and found["forgetting"] is None
    assert found["anytime_accuracy"] == 1  # which counts only the classes seen so far
    assert figures._matrices(collect(Path("runs")).studies[0])


def test_a_run_without_test_images_has_no_score_and_no_error(command, capsys):
    for label, colour in enumerate(("red", "blue")):
        Path("flat", colour).mkdir(parents=True)
        for size in (8, 9):
            Image.new("RGB", (size + label, 8), colour).save(f"flat/{colour}/{size}.png")
    flags = "--data flat --experiences 2 --benchmark.test_share 0 --method ncm --evaluate-every 2"
    assert main([*command, *flags.split()]) == main(["report", "runs"]) == 0
    (found,) = (result(path.parent) for path in Path("runs").glob("*/result.json"))
    assert found["last_accuracy"] is found["anytime_accuracy"] is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["DER", "GDumb"])
def test_avalanches_strategies_get_a_curve_too(command, monkeypatch, name):
    monkeypatch.setattr(running, "draw", lambda *_: None)
    command = [*command, *f"--method avalanche.training:{name} --batch-size 4 --out".split()]
    assert main([*command, "a"]) == main([*command, "b", "--evaluate-every", "4"]) == 0
    assert len(result("b")["anytime_curve"]) == 10
    assert result("a")["accuracy_matrix"] == result("b")["accuracy_matrix"]


def test_a_strategy_that_cannot_predict_during_a_task_is_refused(command, capsys):
    assert main([*command, *"--method avalanche.training:SCR --evaluate-every 4".split()]) == 2
    assert "no anytime accuracy" in capsys.readouterr().err


def test_a_streams_options_are_axes_of_a_sweep():
    Path("s.yaml").write_text(
        "methods: [ncm]\ndata: [digits]\nimbalance: [null, 0.1]\nrepeats: [0, 1]"
    )
    options = [run.benchmark for run in read_sweep("s.yaml", Path("o")).runs]
    assert len(options) == 4 and options[-1] == {"imbalance": 0.1, "repeats": 1}
    assert len(read_sweep("s.yaml", Path("o"), benchmark={"repeats": 2}).runs) == 2


@pytest.mark.parametrize(
    "make",
    [
        plugins.NCMPlugin,
        lambda: plugins.StrataPlugin(0.2),
        lambda: plugins.RanPACPlugin(online=True, ridge=10.0, projection_size=100, seed=0),
    ],
    ids=["ncm", "strata", "ranpac"],
)
def test_frozen_methods_end_the_same_on_every_ordering_of_the_same_images(make):
    probes = torch.stack([x for x, *_ in make_benchmark("digits").test_stream[0].dataset][:50])
    logits = []
    for seed, options in enumerate(
        [{}, {"n_experiences": 1}, {"n_experiences": 10}, {"setting": "blurry"}, {"repeats": 1}]
    ):
        benchmark = make_benchmark("digits", seed=seed, per_class=(12, 1), **options)
        strategy = build(tiny_vit(), make(), every=None)
        strategy.train(
            split_online_stream(benchmark.train_stream, 7) if seed == 2 else benchmark.train_stream
        )
        logits.append(strategy.model(probes))
    for other in logits[1:]:
        assert torch.equal(other.argmax(1), logits[0].argmax(1))
        torch.testing.assert_close(other, logits[0], rtol=1e-2, atol=1e-2)
