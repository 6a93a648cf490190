"""LUCIR: a cosine head, distillation of features, and a margin between old and new classes."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.heads import CosineHead, by_class_id, cosines
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.plugins.replay.herding import HerdingPlugin, HerdingState
from avalanche_realistic.strategy import Strategy


def margin_ranking(
    scores: Tensor, labels: Tensor, new: list[int], count: int, margin: float
) -> Tensor:
    """Return the hinge loss that ranks each old sample's class above its nearest new classes.

    :param scores: Cosines, by class id.
    """
    columns = indices(new, scores)
    is_old = (labels[:, None] != columns).all(1)
    rivals = scores[:, columns].topk(min(count, len(new))).values
    shortfall = (margin - scores.gather(1, labels[:, None]) + rivals).relu().mean(1)
    return (shortfall * is_old).sum() / is_old.sum().clamp(min=1)


class _ImprintingState(HerdingState):
    blank: set[int]  # the new classes whose rows have not been imprinted yet

    def __init__(self) -> None:
        super().__init__()
        self.declare("bookkeeping", lifetime="task", blank=set())


class LUCIRPlugin(HerdingPlugin):
    """LUCIR: learning a unified classifier incrementally via rebalancing (Hou et al., CVPR 2019).

    It classifies by cosine, so that new classes cannot win by having longer weight vectors.
    Features f are held near those of the previous network, f_old, and each stored image's own class
    must beat the nearest new classes by a margin::

        loss = CE + λ (1 − cos(f, f_old)) + Σ max(0, margin − cos_own + cos_new)

    The head's new rows start at their class's mean feature (online, that of its first batch), and
    old rows never move. With ``initialization="paper"`` the first task's rows are random, and the
    cosines' scale starts at 1 instead of 8.

    It stores the network, the previous backbone as a teacher, and the images.

    Paper:
    https://openaccess.thecvf.com/content_CVPR_2019/html/Hou_Learning_a_Unified_Classifier_Incrementally_via_Rebalancing_CVPR_2019_paper.html

    :param feature_weight: The weight λ of the feature loss is this times √(old classes / new
        classes).
    :param margin: By how much an exemplar's own cosine must beat that of a new class.
    :param rivals: How many new classes each exemplar is ranked against.

    >>> plugin = LUCIRPlugin(per_class=20)
    """

    teacher_has_head = False
    state_class = _ImprintingState
    state: _ImprintingState

    def __init__(
        self, *, feature_weight: float = 5.0, margin: float = 0.5, rivals: int = 2, **shared: Any
    ) -> None:
        super().__init__(**shared)
        require_at_least(0, feature_weight=feature_weight, margin=margin)
        require_at_least(1, rivals=rivals)
        self.feature_weight, self.margin, self.rivals = feature_weight, margin, rivals

    def make_head(self, width: int) -> CosineHead:
        return CosineHead(width)

    @property
    def feature_loss_weight(self) -> float:
        """The paper's λ, which grows with the ratio of old classes to new ones."""
        return self.feature_weight * (len(self.old_classes) / len(self.classes)) ** 0.5

    @torch.no_grad()
    def _imprint(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        head, (features, labels) = self.model.head, self.features_of(batches)
        rows, fixed = head.table(), len(head.table.fixed)
        known = labels.new_tensor(self.old_classes or self.classes)
        length = rows[head.rows_of(known)].norm(dim=1).mean()
        for label in self.state.blank & set(labels.tolist()):
            mean = F.normalize(features[labels == label]).mean(0)
            head.table.live[head.classes.index(label) - fixed] = length * F.normalize(mean, dim=0)
            self.state.blank.remove(label)

    def begin(self, strategy: Strategy) -> None:
        super().begin(strategy)
        imprints = self.old_classes or not self.model.paper_start
        self.state.blank = set(self.task.new_classes) if imprints else set()
        if self.state.blank and not self.online:
            self._imprint(self.batches(strategy))

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_forward(strategy)
        if self.state.blank and self.state.blank & set(strategy.mb_y.tolist()):
            self._imprint([(self.step_images(strategy), strategy.mb_y)])

    def penalty(self, strategy: Strategy) -> Tensor | None:
        if not self.old_classes:
            return None
        head, features = self.model.head, self.output.features
        drift = 1 - F.cosine_similarity(features, self.state.teacher(self.output.view)).mean()
        scores = by_class_id(cosines(features, head.table()), head.classes)
        ranking = margin_ranking(scores, strategy.mb_y, self.classes, self.rivals, self.margin)
        return self.feature_loss_weight * drift + ranking
