"""Learning without Forgetting, with Avalanche's distillation loss."""

from typing import Any

from avalanche.training.regularization import LearningWithoutForgetting
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.models.teacher import Teacher
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy


class _Teaching(Stateful):
    teacher: Teacher


class LwFPlugin(MethodPlugin[Classifier[LinearHead]]):
    """LwF: learning without forgetting (Li and Hoiem, 2016).

    A teacher, which is the network as the last task left it, labels the new task's images with its
    softened probabilities of the old classes. The network learns the new classes while it keeps
    matching those, which is called knowledge distillation::

        loss = CE(current classes) + alpha · distillation(old classes)

    The distillation loss is Avalanche's. The teacher is ours, since Avalanche's stays in training
    mode.

    It stores the network and the teacher, and no image.

    Paper: https://arxiv.org/abs/1606.09282

    :param alpha: The weight of the distillation.
    :param temperature: The temperature that softens the logits in the distillation.

    >>> plugin = LwFPlugin(alpha=1.0)
    """

    paper_transforms = Transforms(pad=4, flip=True)
    state_class = _Teaching
    state: _Teaching

    def __init__(self, *, alpha: float = 3.0, temperature: float = 2.0, **shared: Any) -> None:
        super().__init__(**shared)
        require_at_least(0, alpha=alpha)
        require_at_least(1e-6, temperature=temperature)
        self.alpha, self.temperature = alpha, temperature

    def planned_bytes(self, plan: Plan) -> int:
        return plan.trained + plan.copy + 2 * plan.head

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        model = Classifier(
            backbone, LinearHead(feature_width(backbone), train_old=True), frozen=False
        )
        self.state.declare("model", teacher=Teacher(backbone, model.head, self.execution))
        return model

    def penalty(self, strategy: Strategy) -> Tensor | None:
        if not self.old_classes:
            return None
        upstream = LearningWithoutForgetting(self.alpha, self.temperature)
        upstream.prev_model = self.state.teacher
        upstream.prev_classes_by_task[0] = set(self.old_classes)
        return upstream(self.output.view, self.output.logits, self.model)

    def finish(self, strategy: Strategy) -> None:
        self.state.teacher.copy(self.model)
