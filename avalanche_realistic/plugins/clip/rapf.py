"""RAPF: a linear adapter on frozen CLIP features, with feature replay and parameter fusion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.ops.precision import wide
from avalanche_realistic.plugins.clip.text_classifier import TextClassifier
from avalanche_realistic.plugins.clip.zero_shot import TextPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.gaussians import ClassGaussians, gaussian_bytes


def fuse(before: Tensor, after: Tensor, bias: float) -> Tensor:
    """Keep the large changes, and ``bias`` or more of the small, in the old weights' own basis."""
    old = wide(before)
    basis = torch.linalg.svd(old).U
    change = basis.T @ (wide(after) - old)
    if not change.any():
        return before
    kept = (change.abs() / change.abs().max() + bias).clamp(max=1)
    return (old + basis @ (kept * change)).to(before)


def shrink(covariance: Tensor) -> Tensor:
    """Add the mean diagonal entry to the diagonal, and the mean of the others to the others."""
    side, diagonal = len(covariance), covariance.trace()
    off = (covariance.sum() - diagonal) / max(side * (side - 1), 1)
    return covariance + off + (diagonal / side - off) * torch.eye(side).to(covariance)


class AdaptedClassifier(TextClassifier):
    adapter: nn.Linear

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        width = feature_width(backbone)
        self.declare("parameter", adapter=nn.Linear(width, width, bias=False))

    def features(self, images: Tensor, memo: Memo) -> Tensor:
        memo.last["features"] = super().features(images, memo)
        return self.adapter(memo.last["features"])


class RAPFPlugin(TextPlugin):
    """RAPF (Huang et al., ECCV 2024, arXiv:2407.14143).

    Trains one matrix on frozen CLIP image features. Old classes are replayed from Gaussians, and
    pushed away from new classes whose names are near. After each task the matrix is fused with
    its old value. Stores the matrix, and each class's mean and triangular factor, which are
    gathered during the first epoch.

    :param beta: Each step draws 10β features of a replayed class, and 20β for a hard pair.
    :param classes_per_step: The old classes that a step replays. By default enough to reach all
        of them in an epoch, and at least 2.
    :param pair_distance: An old and a new class are a hard pair if their unit text features are
        closer than this.
    :param fusion_bias: The least share of each change that fusion keeps.
    :param shrinkage: Widen the Gaussians, as the ImageNet-R recipe does.

    >>> plugin = RAPFPlugin(pair_distance=0.65, shrinkage=True)
    """

    paper_template = "a good photo of a {}."
    masks_other_tasks = False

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
        self._task: dict[str, Any] = {}  # what the current task needs, dropped when it ends

    def planned_bytes(self, plan: Plan) -> int:
        return 4 * plan.width**2 + plan.classes * gaussian_bytes(plan.width)

    def build(self, backbone: nn.Module) -> Classifier:
        self.state.declare("feature", gaussians=ClassGaussians(feature_width(backbone)))
        return AdaptedClassifier(backbone)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        gaussians, self._task = self.state.gaussians, {}
        if not gaussians.classes:
            return
        rows = range(len(gaussians.classes))
        if self.shrinkage:
            factors = [torch.linalg.cholesky(shrink(gaussians.covariance(row))) for row in rows]
        else:
            factors = [gaussians.factor(row) for row in rows]
        new = [label for label in self.classes if label not in gaussians.classes]
        old_text, new_text = (
            self.model.text_features()[self.model.head.places(c)] for c in (gaussians.classes, new)
        )
        old_rows, new_rows = (torch.cdist(old_text, new_text) < self.pair_distance).nonzero().T
        self._task = {
            "weight": self.model.adapter.weight.detach().clone(),
            "factors": [factor.to(gaussians.means) for factor in factors],
            "pair rows": old_rows.tolist(),
            "pair directions": new_text[new_rows] - old_text[old_rows],
        }
        self.log(strategy, "hard_pairs", len(old_rows))

    def before_training_epoch(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self._task:
            count = len(self.state.gaussians.classes)
            self._task["order"] = torch.randperm(count).tolist()
            enough = max(2, -(-count // len(strategy.dataloader)))
            self._task["per step"] = self.classes_per_step or enough

    def draw(self, rows: list[int], count: int) -> Tensor:
        """Rows x count x width features, from those rows' Gaussians."""
        means, factors = self.state.gaussians.means, self._task["factors"]
        noise = torch.randn(
            len(rows), count, means.shape[1], device=means.device, dtype=means.dtype
        )
        pairs = zip(rows, noise, strict=True)
        return torch.stack([torch.addmm(means[row], z, factors[row].T) for row, z in pairs])

    def penalty(self, strategy: Any) -> Tensor | None:
        model, task, gaussians = self.model, self._task, self.state.gaussians
        if strategy.clock.train_exp_epochs == 0:
            gaussians.add(self.memo.last["features"], strategy.mb_y)
        if not task:
            return None
        start = strategy.clock.train_epoch_iterations * task["per step"]
        rows = [
            task["order"][i % len(task["order"])] for i in range(start, start + task["per step"])
        ]
        drawn = self.draw(rows, int(10 * self.beta))
        labels = constant([gaussians.classes[row] for row in rows], strategy.mb_y)
        logits = model.head(
            model.similarity(model.adapter(drawn.flatten(0, 1)), model.text_features())
        )
        replay = F.cross_entropy(logits, labels.repeat_interleave(drawn.shape[1]))
        # With the strategy's own loss, this makes one mean over the real and the drawn rows.
        share = len(logits) / (len(logits) + len(strategy.mb_y))
        loss = share * (replay - F.cross_entropy(strategy.mb_output, strategy.mb_y))
        if task["pair rows"]:
            near = F.normalize(
                model.adapter(self.draw(task["pair rows"], int(20 * self.beta))), dim=2
            )
            loss = loss + (0.1 + near @ task["pair directions"][:, :, None]).relu().mean()
        return loss

    @torch.no_grad()
    def finish(self, strategy: Any) -> None:
        self.state.gaussians.settle()
        if self._task:
            weight = self.model.adapter.weight
            weight.copy_(fuse(self._task["weight"], weight, self.fusion_bias))
        self._task = {}
