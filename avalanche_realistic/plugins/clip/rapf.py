"""RAPF: a linear adapter on frozen CLIP features, with feature replay and parameter fusion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Output, PassContext
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.ops.precision import to_float64
from avalanche_realistic.plugins.clip.text_classifier import TextClassifier
from avalanche_realistic.plugins.clip.zero_shot import TextPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.state.gaussians import ClassGaussians, draw_features, gaussian_bytes
from avalanche_realistic.strategy import Strategy

_MARGIN = 0.1  # of the hinge loss, in cosine
_DRAWS, _PAIR_DRAWS = 10, 20  # for each replayed class and for each hard pair, times beta


def separation_loss(features: Tensor, directions: Tensor) -> Tensor:
    """Return the hinge loss max(0, m + cos(f, t_new) − cos(f, t_old)) over the hard pairs.

    :param features: Pairs x draws x width: adapted features f of each pair's old class.
    :param directions: For each pair, t_new − t_old, the difference of its unit text features.
    """
    return (_MARGIN + F.normalize(features, dim=2) @ directions[:, :, None]).relu().mean()


def fuse(before: Tensor, after: Tensor, bias: float) -> Tensor:
    """Merge a task's change into the old matrix, damping the small parts of that change.

    In the old matrix's singular basis, each entry of the change is kept in proportion to its size,
    and by at least the share ``bias``.
    """
    old = to_float64(before)
    basis = torch.linalg.svd(old).U
    change = basis.T @ (to_float64(after) - old)
    if not change.any():
        return before
    kept = (change.abs() / change.abs().max() + bias).clamp(max=1)
    return (old + basis @ (kept * change)).to(before)


def shrink(covariance: Tensor) -> Tensor:
    """Shrink a covariance matrix, as FeCAM does.

    The mean diagonal entry is added to the diagonal, and the mean of the other entries to those.
    """
    side, diagonal = len(covariance), covariance.trace()
    off = (covariance.sum() - diagonal) / max(side * (side - 1), 1)
    return covariance + off + (diagonal / side - off) * torch.eye(side).to(covariance)


class AdaptedClassifier(TextClassifier):
    """CLIP, with one trained matrix on its frozen image features."""

    adapter: nn.Linear

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__(backbone)
        width = feature_width(backbone)
        self.declare("parameter", adapter=nn.Linear(width, width, bias=False))

    def run(self, images: Tensor, context: PassContext) -> Output:
        if self.prepare.augments or images.requires_grad:
            frozen = self.encode(self.prepare(images))
        else:
            frozen = self.frozen_features(images, context)
        features = self.adapter(frozen)
        return Output(self.classify(features), features, images, frozen)


class _Replay(Stateful):
    """The old classes' Gaussians, and what a task draws from them. Rows index the Gaussians."""

    gaussians: ClassGaussians
    weight_before: Tensor | None
    factors: dict[int, Tensor] | None
    order: list[int]
    pair_rows: list[int]
    pair_directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.declare("model", lifetime="task", weight_before=None)
        self.declare("feature", lifetime="task", pair_directions=None)
        self.declare("bookkeeping", lifetime="task", order=[], pair_rows=[])
        self.declare("cache", factors=None)


class RAPFPlugin(TextPlugin[AdaptedClassifier]):
    """RAPF: adaptive representation adjustment and parameter fusion (Huang et al., ECCV 2024).

    It trains one matrix on CLIP's frozen image features. Features f of old classes are replayed
    from Gaussians, and a hinge loss pushes them away from new classes with similar names::

        max(0, m + cos(f, t_new) − cos(f, t_old))

    Here t_new and t_old are the two classes' text features, and m is a margin. After each task, the
    matrix is fused with its old value, which keeps the large changes and damps the small ones.

    It stores the matrix, and each class's mean and triangular covariance factor. Those are gathered
    during the first epoch.

    Paper: https://arxiv.org/abs/2407.14143

    :param beta: Each step draws 10β features of a replayed class, and 20β for a hard pair.
    :param classes_per_step: The old classes that a step replays. By default enough to reach all of
        them in an epoch, and at least 2.
    :param pair_distance: An old and a new class are a hard pair if their unit text features are
        closer than this.
    :param fusion_bias: The least share of each change that fusion keeps.
    :param shrinkage: Widen the Gaussians by covariance shrinkage, as the ImageNet-R recipe does.

    >>> plugin = RAPFPlugin(pair_distance=0.65, shrinkage=True)
    """

    paper_template = "a good photo of a {}."
    masks_other_tasks = suits_replay = False
    state_class = _Replay
    state: _Replay

    def __init__(
        self,
        *,
        beta: float = 2.0,
        classes_per_step: int | None = None,
        pair_distance: float = 0.55,
        fusion_bias: float = 0.6,
        shrinkage: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_at_least(0.1, beta=beta)
        require_at_least(1, classes_per_step=classes_per_step)
        require_at_least(0, pair_distance=pair_distance, fusion_bias=fusion_bias)
        self.beta, self.classes_per_step, self.shrinkage = beta, classes_per_step, shrinkage
        self.pair_distance, self.fusion_bias = pair_distance, fusion_bias

    def planned_bytes(self, plan: Plan) -> int:
        return 4 * plan.width**2 + plan.classes * gaussian_bytes(plan.width)

    def build(self, backbone: nn.Module) -> AdaptedClassifier:
        self.state.declare("feature", gaussians=ClassGaussians(feature_width(backbone)))
        model = AdaptedClassifier(backbone)
        if self.initialization == "auto":  # it then starts as zero-shot CLIP
            nn.init.eye_(model.adapter.weight)
        return model

    def _old_rows(self) -> list[int]:
        old = set(self.old_classes)
        return [row for row, label in enumerate(self.state.gaussians.classes) if label in old]

    def begin(self, strategy: Strategy) -> None:
        model, state, rows = self.model, self.state, self._old_rows()
        if not rows or state.weight_before is not None:
            return
        old = [state.gaussians.classes[row] for row in rows]
        old_text, new_text = (
            model.text_features()[model.head.places(c)] for c in (old, self.task.new_classes)
        )
        olds, news = (torch.cdist(old_text, new_text) < self.pair_distance).nonzero().T
        state.pair_rows = [rows[place] for place in olds.tolist()]
        state.pair_directions = new_text[news] - old_text[olds]
        state.weight_before = model.adapter.weight.detach().clone()
        self.log(strategy, "hard_pairs", len(olds))

    resume = begin

    def before_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if (rows := self._old_rows()) and (self.task.piece == 0 or not self.state.order):
            self.state.order = [rows[place] for place in torch.randperm(len(rows)).tolist()]

    def draw(self, rows: list[int], count: int) -> Tensor:
        """Draw ``count`` features from each of those rows' Gaussians, as rows x count x width."""
        gaussians = self.state.gaussians

        def factor(row: int) -> Tensor:
            if not self.shrinkage:
                return gaussians.factor(row)
            return torch.linalg.cholesky(shrink(gaussians.covariance(row))).to(gaussians.means)

        if self.state.factors is None:
            self.state.factors = {row: factor(row) for row in self._old_rows()}
        means, factors = [gaussians.means[r] for r in rows], [self.state.factors[r] for r in rows]
        return draw_features(means, factors, count)

    def _replayed_rows(self, strategy: Strategy) -> list[int]:
        """The old classes take turns, so that an epoch reaches all of them."""
        order, steps = self.state.order, len(strategy.dataloader)
        count = self.classes_per_step or max(2, -(-len(order) // (steps * self.task.pieces)))
        start = (self.task.piece * steps + strategy.clock.train_epoch_iterations) * count
        return [order[turn % len(order)] for turn in range(start, start + count)]

    def loss(self, strategy: Strategy) -> Tensor:
        """Return the cross-entropy of real and drawn features, plus :func:`separation_loss`."""
        model, state, frozen = self.model, self.state, self.output.frozen_features
        if self.is_first_pass(strategy) and frozen is not None:
            state.gaussians.add(frozen, strategy.mb_y)
        if not self.old_classes:
            return super().loss(strategy)
        rows, count = self._replayed_rows(strategy), int(_DRAWS * self.beta)
        logits = model.classify(model.adapter(self.draw(rows, count).flatten(0, 1)))
        labels = constant([state.gaussians.classes[row] for row in rows], strategy.mb_y)
        replay = F.cross_entropy(logits, labels.repeat_interleave(count))
        share = len(logits) / (len(logits) + len(strategy.mb_y))
        loss = super().loss(strategy) + share * (replay - strategy.loss)
        if state.pair_rows:
            near = model.adapter(self.draw(state.pair_rows, int(_PAIR_DRAWS * self.beta)))
            loss = loss + separation_loss(near, state.pair_directions)
        return loss

    @torch.no_grad()
    def finish(self, strategy: Strategy) -> None:
        self.state.gaussians.settle()
        self.state.clear_caches()
        if self.state.weight_before is not None:
            weight = self.model.adapter.weight
            weight.copy_(fuse(self.state.weight_before, weight, self.fusion_bias))
