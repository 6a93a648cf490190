"""Write a small method, and audit it for leaks, rereading and hidden state.

    python examples/own_method.py

The method keeps each class's mean feature, and predicts the nearest. docs/adding-a-method.md goes
on to methods that take gradient steps.
"""

import torch
from avalanche.logging import BaseLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import audit, continual_metrics
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import MeanHead
from avalanche_realistic.plugins import MethodPlugin


class PrototypePlugin(MethodPlugin):
    """Classifies by the nearest class mean of a frozen backbone's features."""

    def build(self, backbone):
        return Classifier(backbone, MeanHead(feature_width(backbone)))

    def takes_steps(self):
        return False

    @torch.no_grad()
    def finish(self, strategy):
        for images, labels in self.batches(strategy):
            self.model.head.learn(self.model.encode(self.model.prepare(images)), labels)


def main():
    """Print the audit's findings, and return them with the trained strategy."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 256), nn.ReLU())  # random features
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        train_mb_size=10,
        eval_mb_size=10,
        plugins=[PrototypePlugin()],
        evaluator=EvaluationPlugin(*continual_metrics(), loggers=[BaseLogger()]),  # silent
    )
    findings = audit(strategy, make_benchmark("digits", per_class=(20, 10)))
    for check, passed, evidence in findings:
        print(f"{check:15} {'pass' if passed else 'FAIL'}  {evidence}")
    return findings, strategy


if __name__ == "__main__":
    main()
