"""SSIAT: one adapter for all tasks, with old class means moved along as the features drift."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import require_vit
from avalanche_realistic.models.classifier import Classifier, Output, PassContext
from avalanche_realistic.models.heads import CosineHead
from avalanche_realistic.models.tuning import ADAPTER_TRANSFORMS, AdapterTuning, adapter_bytes
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.plugins.addons.alignment import ageing_factors
from avalanche_realistic.plugins.aligned.base import AlignedPlugin, AlignedState, cosine_head
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import GrowingModules, Stateful
from avalanche_realistic.strategy import Strategy

_BANDWIDTH, _LEAST_WEIGHT = 4.0, 1e-5


class SemanticShift(Stateful):
    """Estimates how far each old mean μ has moved: Σ k_n (b_n − a_n) / Σ k_n.

    a_n and b_n are an image's features before and after the task, and
    k_n = exp(−‖a_n − μ‖² / 32) + 10⁻⁵.
    """

    sums: list[Tensor]  # of k, k a, k b and b
    count: int

    def __init__(self) -> None:
        super().__init__()
        self.declare("feature", lifetime="task", sums=[], count=0)

    def add(self, means: Tensor, before: Tensor, after: Tensor) -> None:
        """Add a batch of features from before and after the task to the estimate."""
        means, before, after = to_float64(means), to_float64(before), to_float64(after)
        weights = (-torch.cdist(means, before).square() / (2 * _BANDWIDTH**2)).exp() + _LEAST_WEIGHT
        parts = [weights.sum(1, keepdim=True), weights @ before, weights @ after, after.sum(0)]
        self.sums = list(map(torch.add, self.sums, parts)) if self.sums else parts
        self.count += len(after)

    def estimate(self, paired: bool = True) -> Tensor:
        """Return the shift of each mean.

        Unpaired, it is the expectation when the b_n are shuffled.
        """
        weights, before, after, unweighted = self.sums
        return (after / weights if paired else unweighted / self.count) - before / weights


class SSIATClassifier(Classifier[CosineHead]):
    """A frozen ViT with one set of adapters."""

    tuning: AdapterTuning

    def __init__(self, backbone: nn.Module, rank: int, scale: float) -> None:
        super().__init__(backbone, cosine_head(backbone, scale))
        self.declare("parameter", tuning=AdapterTuning(self.encoder, rank))

    def encode(self, view: Tensor) -> Tensor:
        return self.tuning(self.encoder, view)

    def run(self, images: Tensor, context: PassContext) -> Output:
        view = self.prepare(images)
        features = self.by_rows(lambda rows: self.encode(view[rows]), view, context)
        return Output(self.classify(features), features, view)


class _DriftState(AlignedState):
    shift: SemanticShift
    previous: GrowingModules[AdapterTuning]  # during a task, the adapters as they were before it


class SSIATPlugin(AlignedPlugin[SSIATClassifier]):
    """SSIAT: semantically-shifted incremental adapter tuning (Tan et al., CVPR 2024).

    One set of adapters learns through all tasks, with nothing to hold it back. After a task, each
    old class mean μ is moved as the task's images near it have moved::

        μ ← μ + Σ k_n (b_n − a_n) / Σ k_n

    Here a_n and b_n are image n's features before and after the task, and k_n is a Gaussian kernel
    of the distance from a_n to μ. The cosine head is then refitted on features drawn from all
    classes' Gaussians.

    It stores the adapters, the head, and a Gaussian for each class.

    Paper: https://arxiv.org/abs/2403.19979

    :param adapter_rank: The width of the adapters' bottleneck.
    :param scale: The factor that turns cosines into logits.
    :param margin: The margin that training subtracts from the true class's cosine.
    :param later_epochs: The most epochs of each task after the first. By default, the strategy's.
    :param paired: Compare each image with itself, as in the paper. The authors' code shuffles the
        images between the two passes, and ``False`` gives the expected result of that.

    >>> plugin = SSIATPlugin(later_epochs=10)
    """

    paper_transforms = ADAPTER_TRANSFORMS
    jitter = 1e-3
    state_class = _DriftState
    state: _DriftState

    def __init__(
        self,
        *,
        adapter_rank: int = 64,
        scale: float = 20.0,
        margin: float = 0.0,
        later_epochs: int | None = None,
        paired: bool = True,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_at_least(1, adapter_rank=adapter_rank, later_epochs=later_epochs)
        require_at_least(1e-6, scale=scale)
        require_at_least(0, margin=margin)
        self.adapter_rank, self.scale, self.margin = adapter_rank, scale, margin
        self.later_epochs, self.paired = later_epochs, paired
        self._strategys_epochs: int | None = None

    def check_backbone(self, backbone: nn.Module) -> None:
        require_vit(backbone, "SSIAT")

    def planned_bytes(self, plan: Plan) -> int:
        adapters = adapter_bytes(plan.encoder, self.adapter_rank)
        return super().planned_bytes(plan) + adapters + 4 * plan.classes * plan.width

    def make_model(self, backbone: nn.Module) -> SSIATClassifier:
        model = SSIATClassifier(backbone, self.adapter_rank, self.scale)
        previous = GrowingModules(partial(AdapterTuning, model.encoder, self.adapter_rank))
        self.state.declare("model", previous=previous)
        self.state.declare("feature", shift=SemanticShift())
        return model

    def begin(self, strategy: Strategy) -> None:
        if self.task.number and not self.state.previous:
            self.state.previous.grow().load_state_dict(self.model.tuning.state_dict())
        self.state.previous.requires_grad_(False).eval()

    def resume(self, strategy: Strategy) -> None:
        super().resume(strategy)
        self.begin(strategy)

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_training_exp(strategy)
        if self.later_epochs and self.task.number:
            # They are still held if the last experience was interrupted.
            self._strategys_epochs = self._strategys_epochs or strategy.train_epochs
            strategy.train_epochs = min(self._strategys_epochs, self.later_epochs)

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        strategy.train_epochs = self._strategys_epochs or strategy.train_epochs
        self._strategys_epochs = None
        super().after_training_exp(strategy)

    def after_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().after_forward(strategy)
        if self.margin:
            is_true = F.one_hot(strategy.mb_y, strategy.mb_output.shape[1])
            strategy.mb_output = strategy.mb_output - self.scale * self.margin * is_true

    def measure(self, images: Tensor, labels: Tensor, context: PassContext) -> None:
        state, after = self.state, self.model.cached_features(images, context)
        state.gaussians.add(after, labels)
        for previous in state.previous:
            before = self.model.cached_features(images, context, previous.eval())
            state.shift.add(state.gaussians.means, before, after)

    def settle(self) -> None:
        gaussians, old_counts = self.state.gaussians, list(self.state.gaussians.counts)
        super().settle()
        if self.state.shift.count:
            # A returning class moves only by the share of its samples that are from earlier tasks.
            counts = zip(old_counts, gaussians.counts, strict=False)
            shares = constant([old / max(now, 1) for old, now in counts], gaussians.means)
            shift = self.state.shift.estimate(self.paired).to(shares)
            gaussians.means[: len(shift)] += shares[:, None] * shift
        self.state.previous.clear()

    def align(self, strategy: Strategy) -> None:
        ageing = ageing_factors(self.state.gaussians.classes, self.tasks)
        self.refit(strategy, self.model.head, ageing=ageing)
