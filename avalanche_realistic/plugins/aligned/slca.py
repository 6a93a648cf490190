"""SLCA: a slowly fine-tuned backbone, with classifier alignment."""

from typing import Any

from torch import nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.addons.alignment import AlignedCopy, ageing_factors
from avalanche_realistic.plugins.aligned.base import HEAD_BOUND, AlignedPlugin
from avalanche_realistic.plugins.core.optimizers import step_slowly
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.strategy import Strategy


class SLCAPlugin(AlignedPlugin[Classifier[LinearHead]]):
    """SLCA: slow learner with classifier alignment (Zhang et al., ICCV 2023).

    The whole backbone learns, but at a hundredth of the head's learning rate, so its features drift
    little. After each task, a copy of the head is trained with normalised logits on features that
    are drawn for all classes c::

        f ~ N(κ_c μ_c, Σ_c)

    The factor κ shrinks the means of older classes by up to a tenth. The copy makes the
    predictions.

    It stores the backbone, both heads, and a Gaussian for each class.

    Paper: https://arxiv.org/abs/2303.05118

    :param backbone_rate: The backbone's learning rate, as a share of the optimizer's highest. A
        parameter group that is slower already keeps its own rate.

    >>> plugin = SLCAPlugin(covariance=32)
    """

    paper_transforms = Transforms(scale=(0.08, 1.0), crop_interpolation="bicubic", flip=True)

    def __init__(self, *, backbone_rate: float = 0.01, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(0, backbone_rate=backbone_rate)
        if backbone_rate > 1:
            raise ValueError(f"backbone_rate is a share from 0 to 1, not {backbone_rate}.")
        self.backbone_rate = backbone_rate

    def planned_bytes(self, plan: Plan) -> int:
        return super().planned_bytes(plan) + plan.trained + 2 * plan.head

    def make_model(self, backbone: nn.Module) -> Classifier[LinearHead]:
        bound = HEAD_BOUND if self.initialization == "paper" else 0.0
        head = LinearHead(feature_width(backbone), bound=bound)
        self._copy = AlignedCopy(model := Classifier(backbone, head, frozen=False))
        return model

    def begin(self, strategy: Strategy) -> None:
        self._copy.withdraw()

    def resume(self, strategy: Strategy) -> None:
        super().resume(strategy)
        self._copy.withdraw()

    def before_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        step_slowly(strategy.optimizer, self.model.backbone.parameters(), self.backbone_rate)

    def align(self, strategy: Strategy) -> None:
        ageing = ageing_factors(self.state.gaussians.classes, self.tasks)
        with self._copy.refitting() as head:
            self.refit(strategy, head, ageing=ageing, normalise_logits=True)
