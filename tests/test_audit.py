import threading

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    dataset_benchmark,
    nc_benchmark,
    ni_benchmark,
)
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier, SimpleMLP
from avalanche.training.plugins import EWCPlugin, LwFPlugin, ReplayPlugin
from cases import build, every_method
from helpers import (
    as_floats,
    colour_benchmark,
    coloured,
    naive,
    result,
    tiny_cnn,
    tiny_vit,
    upstream_benchmark,
)
from test_memory import IMAGE, with_mlp
from torch.utils.data import TensorDataset

from avalanche_realistic.cli import main
from avalanche_realistic.evaluation import MemoryBudgetPlugin, audit
from avalanche_realistic.experiments.recipes import methods
from avalanche_realistic.plugins import (
    ERACEPlugin,
    FinetunePlugin,
    GPMPlugin,
    L2PPlugin,
    fit_to_budget,
)


def failed(strategy, benchmark=None):
    findings = audit(strategy, benchmark or colour_benchmark())
    return {finding.check: finding.evidence for finding in findings if not finding.passed}


@every_method
def test_every_methods_online_form_passes(method):
    strategy, _ = build(method, changes=methods()[method].online.get("options"), train_epochs=1)
    assert failed(strategy) == {}


@every_method
def test_every_methods_defaults_pass_or_are_only_multi_pass(method):
    faults = failed(build(method, train_epochs=2)[0])
    closed_form = method in ("ncm", "gaussian", "zero_shot", "strata", "fecam", "layup")
    assert list(faults) == ([] if closed_form else ["single pass"])


class Centres(SupervisedPlugin):
    def after_eval_forward(self, strategy, **kwargs):
        strategy.mb_output = strategy.mb_output - strategy.mb_output.mean(0)


class KnowsTheTask(SupervisedPlugin):
    def after_eval_forward(self, strategy, **kwargs):
        strategy.mb_output[:, strategy.experience.classes_in_this_experience] += 5


class KnowsTheLabel(SupervisedPlugin):
    def after_eval_forward(self, strategy, **kwargs):
        strategy.mb_output[range(len(strategy.mb_y)), strategy.mb_y] += 5


class LearnsAtTest(SupervisedPlugin):
    def after_eval(self, strategy, **kwargs):
        strategy.model.backbone.norm.bias.data += 1e-6


class Rereads(SupervisedPlugin):
    def after_training_exp(self, strategy, **kwargs):
        strategy.experience.dataset[3]


class ReadsOldTasks(SupervisedPlugin):
    def after_training_exp(self, strategy, **kwargs):
        if strategy.experience.current_experience == 2:
            strategy.experience.origin_stream[0].dataset[0]


class ReadsTestImages(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        strategy.experience.benchmark.test_stream[1].dataset[0]


class Hoards(SupervisedPlugin):
    def after_update(self, strategy, **kwargs):
        self.secret = torch.zeros(25)


class CallsItBookkeeping(SupervisedPlugin):
    storage_kinds = {"notes": "bookkeeping"}

    def after_update(self, strategy, **kwargs):
        self.notes = strategy.mb_x[0].tolist()


@pytest.mark.parametrize(
    ("fault", "check", "evidence"),
    [
        (Centres, "batch mates", "logits moved by"),
        (KnowsTheTask, "labels", "logits moved by 5"),
        (KnowsTheLabel, "labels", "logits moved by 5"),
        (LearnsAtTest, "evaluation", "backbone weights"),
        (Rereads, "single pass", "task 1: 1 samples read up to 2 times"),
        (ReadsOldTasks, "other tasks", "task 3 read 1 train images of task 1"),
        (ReadsTestImages, "other tasks", "task 1 read 1 test images of task 2"),
        (Hoards, "declared state", "Hoards.secret (100 bytes)"),
        (CallsItBookkeeping, "declared state", "notes (6,144 bytes, too many for bookkeeping)"),
    ],
)
def test_each_fault_is_caught_alone_with_its_evidence(fault, check, evidence):
    faults = failed(naive(tiny_vit(), FinetunePlugin(), fault()))
    assert list(faults) == [check] and evidence in faults[check]


def test_voting_and_test_batch_statistics_are_caught():
    assert "batch mates" in failed(naive(tiny_vit(), L2PPlugin(batch_voting=True)))
    assert "batch mates" in failed(naive(tiny_cnn(), GPMPlugin(batch_statistics=True)))


def test_a_charged_buffer_periodic_evaluation_and_task_awareness_are_no_faults():
    assert failed(naive(tiny_vit(), FinetunePlugin(), ReplayPlugin(10))) == {}
    assert failed(naive(tiny_vit(), FinetunePlugin(), eval_every=1)) == {}
    assert (
        failed(naive(tiny_cnn(), GPMPlugin(online=True)), colour_benchmark(task_aware=True)) == {}
    )


def test_the_command_audits_and_online_enforces(command, capsys):
    audit_command = ["audit", *command[1:]]
    assert main([*audit_command, *"--method l2p --epochs 2".split()]) == 0
    assert "multi-pass" in capsys.readouterr().out
    assert main([*audit_command, *"--method test_audit:Hoards".split()]) == 1
    assert "Hoards.secret" in capsys.readouterr().out
    assert main([*command, *"--method test_audit:Rereads --online".split()]) == 2
    assert "not online: task 1" in capsys.readouterr().err
    assert main([*command, *"--method inflora --online --options.online false".split()]) == 2


def test_replay_from_a_charged_buffer_is_no_pass_over_the_stream(command):
    replay = "--method avalanche.training.plugins:ReplayPlugin --online --out a"
    assert main([*command, *replay.split()]) == 0
    assert result("a")["train_passes"] == 1 and result("a")["memory"]["by_kind"]["image"] > 0


class FreeReplay(ReplayPlugin):
    storage_kinds = {"storage_policy": "cache"}


def test_replay_from_an_uncharged_buffer_is_not_online(command, capsys):
    assert main([*command, *"--method test_audit:FreeReplay --online".split()]) == 2
    assert "task 2 read 10 train images of task 1" in capsys.readouterr().err


class Counts(SupervisedPlugin):
    """Its loss depends on one number, which is too small to be charged."""

    tasks = 0

    def after_training_exp(self, strategy, **kwargs):
        self.tasks += 1

    def before_backward(self, strategy, **kwargs):
        strategy.loss = strategy.loss * (1 + self.tasks)


class CountsAndDeclares(Counts):
    storage_kinds = {"tasks": "bookkeeping"}


class CountsInItsClass(Counts):
    def after_training_exp(self, strategy, **kwargs):
        type(self).tasks += 1


class CountsInItsClassAndDeclares(CountsInItsClass):
    storage_kinds = {"tasks": "bookkeeping"}


SHIFT = 0.0


class ShiftsByAGlobal(SupervisedPlugin):
    def after_training_exp(self, strategy, **kwargs):
        global SHIFT
        SHIFT += 1

    def after_eval_forward(self, strategy, **kwargs):
        strategy.mb_output[:, 0] += SHIFT


class CallsItACache(SupervisedPlugin):
    storage_kinds = {"shift": "cache"}

    def after_training_exp(self, strategy, **kwargs):
        self.shift = torch.arange(8)

    def after_eval_forward(self, strategy, **kwargs):
        strategy.mb_output += self.shift


class HoldsWhatCannotBeCopied(SupervisedPlugin):
    def __init__(self):
        self.lock, self.library, self.loss = threading.Lock(), torch, None


@pytest.mark.parametrize(
    ("plugin", "evidence"),
    [
        (Counts, "and trained further: logits moved"),
        (CountsInItsClass, "and trained further: logits moved"),
        (ShiftsByAGlobal, "declared state: logits moved by 3"),
        (CallsItACache, "AttributeError: 'CallsItACache' object has no attribute 'shift'"),
    ],
)
def test_state_that_a_checkpoint_would_lose_fails_the_rebuilding(plugin, evidence):
    faults = failed(with_mlp(plugin()))
    assert list(faults) == ["rebuilding"] and evidence in faults["rebuilding"]


@pytest.mark.parametrize(
    "plugin",
    [
        *(CountsAndDeclares, CountsInItsClassAndDeclares, HoldsWhatCannotBeCopied, LwFPlugin),
        lambda: ReplayPlugin(10),
    ],
)
def test_declared_state_and_avalanches_own_survive_the_rebuilding(plugin):
    assert failed(with_mlp(plugin())) == {}


def test_a_growing_head_and_an_optimizers_state_survive_the_rebuilding():
    model = SimpleMLP(8, 768, 4)
    model.classifier = IncrementalClassifier(4, masking=False)
    assert list(failed(naive(model, EWCPlugin(1.0)))) == ["single pass", "declared state"]


def test_a_lazy_layer_and_a_constant_from_inference_mode_are_no_faults():
    with torch.inference_mode():
        constant = torch.ones(3)

    class Uses(SupervisedPlugin):
        def before_update(self, strategy, **kwargs):
            assert constant.all()

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(8))
    assert failed(naive(model, Uses(), optimizer=torch.optim.SGD(model.parameters(), 0.01))) == {}


def test_the_twin_leaves_no_trace_in_the_users_class_or_benchmark():
    class Keeper(SupervisedPlugin):
        kept = []

        def after_training_exp(self, strategy, **kwargs):
            self.kept.append(torch.zeros(25))

    benchmark = colour_benchmark()
    assert failed(with_mlp(Keeper()), benchmark) == {"declared state": "Keeper.kept (400 bytes)"}
    assert (len(Keeper.kept), benchmark.train_passes) == (4, 1)


def colours(count, classes=range(8)):
    pixels, labels = coloured(count, seed=count)
    rows = [row for row, label in enumerate(labels) if label in classes]
    data = TensorDataset(as_floats(pixels)[rows], torch.from_numpy(labels)[rows])
    data.targets = labels[rows].tolist()
    return data


HALVES = range(4), range(4, 8)
BENCHMARKS = {
    "nc": lambda: upstream_benchmark("nc"),
    "class_incremental": lambda: upstream_benchmark("class_incremental"),
    "dataset": lambda: dataset_benchmark(*([colours(n, c) for c in HALVES] for n in (6, 4))),
    "one test set": lambda: dataset_benchmark(
        [colours(6, c) for c in HALVES], [colours(4)], complete_test_set_only=True
    ),
    "returning classes": lambda: ni_benchmark(colours(6), colours(4), 3, seed=0),
    "returning samples": lambda: benchmark_from_datasets(
        train=[as_classification_dataset(colours(6))] * 2,
        test=[as_classification_dataset(colours(n, c)) for n, c in ((4, range(8)), (4, ()))],
    ),
}
every_benchmark = pytest.mark.parametrize("make", BENCHMARKS.values(), ids=BENCHMARKS)


@every_benchmark
def test_avalanches_benchmarks_are_audited(make):
    assert failed(naive(tiny_cnn(), FinetunePlugin(), ReplayPlugin(10)), make()) == {}
    faults = failed(with_mlp(Centres(), KnowsTheLabel(), Rereads(), Counts()), make())
    assert list(faults) == ["batch mates", "labels", "single pass", "rebuilding"]


@every_benchmark
def test_avalanches_benchmarks_are_held_to_a_budget(make):
    strategy = with_mlp(ReplayPlugin(6), budget := MemoryBudgetPlugin(1))
    strategy.train(make().train_stream[:1])
    assert budget.history[0].by_kind["image"] == 6 * 4 * IMAGE
    plugin, backbone, benchmark = ERACEPlugin(), tiny_cnn(), make()
    fit_to_budget(plugin, backbone, benchmark, 0.04)
    naive(backbone, plugin, budget := MemoryBudgetPlugin(0.04)).train(benchmark.train_stream)
    assert budget.history[-1].total_mb > 0.039


def test_reads_of_the_users_own_datasets_are_seen_and_their_classes_restored():
    train, test = colours(6), colours(4)

    class Peeks(SupervisedPlugin):
        def after_training_exp(self, strategy, **kwargs):
            test[7]

    faults = failed(with_mlp(Peeks()), nc_benchmark(train, test, 2, False, shuffle=False))
    assert list(faults) == ["other tasks"]
    assert "task 1 read 1 test images of task 2" in faults["other tasks"]
    assert type(train) is type(test) is TensorDataset


def test_task_labels_make_a_benchmark_task_aware():
    def benchmark(task_labels):
        return nc_benchmark(colours(6), colours(4), 2, task_labels)

    assert failed(with_mlp(KnowsTheTask()), benchmark(True)) == {}
    assert list(failed(with_mlp(KnowsTheTask()), benchmark(False))) == ["labels"]


def test_an_audit_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match="two or more tasks"):
        audit(with_mlp(), nc_benchmark(colours(6), colours(4), 1, False))
    with pytest.raises(ValueError, match="train_stream and a test_stream"):
        audit(with_mlp(), colour_benchmark().train_stream)
    (trained := with_mlp()).train(colour_benchmark().train_stream[0])
    with pytest.raises(ValueError, match="trained already"):
        audit(trained, colour_benchmark())
