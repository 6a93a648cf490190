"""Elastic Weight Consolidation, with Avalanche's estimate of the importances."""

from typing import Any

import torch
from avalanche.training import plugins as upstream
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from avalanche_realistic.benchmarks.experiences import whole_experience
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead, only_classes
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy


class _Anchors(Stateful):
    anchor: Tensor
    importance: Tensor
    squares: Tensor | float  # in an online run, the sum of the squared gradients of so many steps
    steps: int

    def __init__(self) -> None:
        super().__init__()
        self.declare("model", anchor=torch.zeros(0), importance=torch.zeros(0))
        self.declare("model", lifetime="task", squares=0.0, steps=0)


class EWCPlugin(MethodPlugin[Classifier[LinearHead]]):
    """EWC: elastic weight consolidation, in LibContinual's form (Kirkpatrick et al., PNAS 2017).

    Each weight θ_i of the backbone is pulled towards its value θ*_i after the last task, in
    proportion to its importance F_i, the diagonal of the Fisher information::

        loss = CE(current classes) + strength · Σ_i F_i (θ_i − θ*_i)²

    The tasks' importances are averaged, weighted by their numbers of classes. The pull is capped at
    what one step can follow without overshooting. The head's rows for old classes never move.

    It stores the network, and one old value and one importance for each weight.

    Paper: https://arxiv.org/abs/1612.00796

    :param strength: The weight of the penalty.
    :param online: Read each sample once, by taking the importances from the training steps.

    >>> plugin = EWCPlugin(strength=100.0)
    """

    paper_transforms = Transforms(pad=4, flip=True)
    state_class = _Anchors
    state: _Anchors

    def __init__(self, *, strength: float = 500.0, online: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(0, strength=strength)
        self.strength, self.online = strength, online

    def planned_bytes(self, plan: Plan) -> int:
        return 3 * plan.trained + plan.head

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        return Classifier(backbone, LinearHead(feature_width(backbone)), frozen=False)

    def _weights(self) -> dict[str, Tensor]:
        named = self.model.backbone.named_parameters("backbone")
        return {name: weight for name, weight in named if weight.requires_grad}

    @torch.no_grad()
    def adjust_gradients(self, strategy: Strategy) -> None:
        """Add the penalty's gradient directly, which spares autograd three copies of the model."""
        weights = list(self._weights().values())
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if self.online:
            self.state.squares = self.state.squares + parameters_to_vector(gradients).square()
            self.state.steps += 1
        if self.old_classes:
            # A stiffer pull would throw a weight past its anchor in one step, and diverge.
            rate = max(group["lr"] for group in strategy.optimizer.param_groups)
            stiffness = (2 * self.strength * self.state.importance).clamp_(max=1 / max(rate, 1e-30))
            pull = (parameters_to_vector(weights) - self.state.anchor) * stiffness
            for gradient, part in zip(
                gradients, pull.split([w.numel() for w in weights]), strict=True
            ):
                gradient.add_(part.view(gradient.shape))

    def _importance(self, strategy: Strategy) -> Tensor:
        if isinstance(self.state.squares, Tensor):
            return self.state.squares / self.state.steps

        def criterion(logits: Tensor, labels: Tensor) -> Tensor:
            labels = self.stream.to_class_ids(labels, self.task.label)
            return nn.functional.cross_entropy(only_classes(logits, self.classes), labels)

        dataset = whole_experience(strategy.experience).dataset.eval()
        shuffled = dataset.subset(torch.randperm(len(dataset)).tolist())
        with self.model.evaluating():
            found = upstream.EWCPlugin(self.strength).compute_importances(
                self.model,
                criterion,
                strategy.optimizer,
                shuffled,
                strategy.device,
                strategy.train_mb_size,
            )
        return parameters_to_vector(found[name].data for name in self._weights()).to(
            self.state.importance
        )

    def finish(self, strategy: Strategy) -> None:
        importance = self._importance(strategy)
        if self.old_classes:
            old = max(len(self.old_classes), sum(map(len, self.task.earlier)))
            importance = importance.lerp(self.state.importance, old / (old + len(self.classes)))
        self.state.importance = importance
        self.state.anchor = parameters_to_vector(self._weights().values()).detach()
