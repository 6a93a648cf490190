import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import ReplayPlugin
from cases import build, every_method
from helpers import colour_benchmark, naive, tiny_cnn, tiny_vit

from avalanche_realistic.cli import main
from avalanche_realistic.evaluation import audit
from avalanche_realistic.experiments.recipes import methods
from avalanche_realistic.plugins import FinetunePlugin, GPMPlugin, L2PPlugin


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
    closed_form = method in ("ncm", "gaussian", "zero_shot", "strata")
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
    ],
)
def test_each_fault_is_caught_alone_with_its_evidence(fault, check, evidence):
    faults = failed(naive(tiny_vit(), FinetunePlugin(), fault()))
    assert list(faults) == [check] and evidence in faults[check]


def test_voting_and_test_batch_statistics_are_caught():
    assert "batch mates" in failed(naive(tiny_vit(), L2PPlugin(batch_voting=True)))
    assert "batch mates" in failed(naive(tiny_cnn(), GPMPlugin(batch_statistics=True)))


def test_a_charged_buffer_periodic_evaluation_and_task_awareness_are_no_faults():
    assert "other tasks" not in failed(naive(tiny_vit(), FinetunePlugin(), ReplayPlugin(10)))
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
