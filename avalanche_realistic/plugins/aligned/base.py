"""What SLCA, SSIAT, MOS and TUNA share: class Gaussians, and aligning a head on them."""

from typing import Any, TypeVar

from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width, require_vit
from avalanche_realistic.models.classifier import PassContext
from avalanche_realistic.models.heads import CosineHead, LinearHead
from avalanche_realistic.models.tuning import ADAPTER_TRANSFORMS, adapter_bytes
from avalanche_realistic.plugins.adapters.sets import AdapterSets
from avalanche_realistic.plugins.addons.alignment import align_head
from avalanche_realistic.plugins.core.measuring import MeasuringPlugin
from avalanche_realistic.plugins.core.method import ModelT
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.state.gaussians import (
    ClassGaussians,
    Covariance,
    check_covariance,
    covariance_sizes,
    gaussian_bytes,
)
from avalanche_realistic.strategy import Strategy

HEAD_BOUND = 0.02 * 3**0.5  # uniform weights within this have the papers' deviation of 0.02
_DRAWS_PER_IMAGE = 5  # MOS and TUNA draw five batches' worth of features for each class
SetsT = TypeVar("SetsT", bound=AdapterSets)


def cosine_head(backbone: nn.Module, scale: float) -> CosineHead:
    """Return the head of SSIAT and TUNA."""
    head = CosineHead(feature_width(backbone), scale=scale)
    head.bound = HEAD_BOUND
    return head


class AlignedState(Stateful):
    """A Gaussian of each class's features."""

    gaussians: ClassGaussians


class AlignedPlugin(MeasuringPlugin[ModelT]):
    """Stores a Gaussian of each class, and calls :meth:`align` after every task but the first.

    :param covariance: ``"full"`` is the paper's. Our variants for small budgets keep the
        ``"diagonal"``, or that and a number of principal directions.
    :param alignment_epochs: The number of epochs for which the head is refitted on features drawn
        from the Gaussians, which is called alignment. With 0 there is none.
    :param alignment_lr: The learning rate of the alignment.
    :param alignment_decay: The weight decay of the alignment.
    :param draws: The features drawn for each class in an epoch of alignment, which is also its
        batch size. ``None`` stands for five times the strategy's batch size.
    :cvar jitter: What is added to the diagonal of each covariance.
    """

    size_option = "covariance"
    state_class: type[AlignedState] = AlignedState
    state: AlignedState
    jitter = 1e-4

    def __init__(
        self,
        *,
        covariance: Covariance = "full",
        alignment_epochs: int = 5,
        alignment_lr: float = 0.01,
        alignment_decay: float = 5e-4,
        draws: int | None = 256,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        check_covariance(covariance)
        require_at_least(0, alignment_epochs=alignment_epochs, alignment_lr=alignment_lr)
        require_at_least(0, alignment_decay=alignment_decay)
        require_at_least(1, draws=draws)
        self.covariance, self.alignment_epochs, self.draws = covariance, alignment_epochs, draws
        self.alignment_lr, self.alignment_decay = alignment_lr, alignment_decay

    def sizes(self, plan: Plan) -> list[Covariance]:
        return covariance_sizes(plan.width)

    def planned_bytes(self, plan: Plan) -> int:
        return plan.classes * gaussian_bytes(plan.width, self.covariance)

    def make_model(self, backbone: nn.Module) -> ModelT:
        """Return the method's model, built around the user's network."""
        raise NotImplementedError

    def build(self, backbone: nn.Module) -> ModelT:
        self.cache = FeatureCache()  # no other run has these weights, so the disk is no use
        gaussians = ClassGaussians(feature_width(backbone), self.jitter, self.covariance)
        self.state.declare("feature", gaussians=gaussians)
        return self.make_model(backbone)

    def resume(self, strategy: Strategy) -> None:
        self.state.gaussians.forget(self.task.new_classes)  # more steps outdate them

    def measure(self, images: Tensor, labels: Tensor, context: PassContext) -> None:
        self.state.gaussians.add(self.model.cached_features(images, context), labels)

    def settle(self) -> None:
        """Bring the Gaussians up to date, once the task has been measured."""
        self.state.gaussians.settle()

    @property
    def tasks(self) -> list[list[int]]:
        """The classes of each task so far."""
        return [*filter(None, self.task.earlier), self.classes]

    def align(self, strategy: Strategy) -> None:
        """Refit the head that predicts."""
        self.refit(strategy, self.model.head)

    def refit(
        self,
        strategy: Strategy,
        head: LinearHead,
        *,
        ageing: list[float] | None = None,
        normalise_logits: bool = False,
        period: int | None = None,
    ) -> None:
        """Call :func:`align_head` with the Gaussians and the plugin's settings."""
        align_head(
            head,
            self.state.gaussians,
            self.tasks,
            epochs=self.alignment_epochs,
            lr=self.alignment_lr,
            weight_decay=self.alignment_decay,
            draws=self.draws or _DRAWS_PER_IMAGE * strategy.train_mb_size,
            ageing=ageing,
            normalise_logits=normalise_logits,
            period=period,
        )

    def finish(self, strategy: Strategy) -> None:
        super().finish(strategy)
        self.settle()
        if self.task.number and self.alignment_epochs:
            self.align(strategy)


class AlignedSetsPlugin(AlignedPlugin[SetsT]):
    """Aligns one head over a set of adapters for each task, with the settings of MOS and TUNA.

    :param adapter_rank: The width of the adapters' bottleneck.
    """

    paper_transforms = ADAPTER_TRANSFORMS
    suits_replay = False

    def __init__(
        self,
        *,
        adapter_rank: int = 16,
        alignment_epochs: int = 30,
        alignment_lr: float = 0.005,
        draws: int | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(
            alignment_epochs=alignment_epochs, alignment_lr=alignment_lr, draws=draws, **shared
        )
        require_at_least(1, adapter_rank=adapter_rank)
        self.adapter_rank = adapter_rank

    def check_backbone(self, backbone: nn.Module) -> None:
        require_vit(backbone, type(self).__name__)

    def set_bytes(self, plan: Plan) -> int:
        """Return the size of one set of adapters."""
        return adapter_bytes(plan.encoder, self.adapter_rank)

    def resume(self, strategy: Strategy) -> None:
        super().resume(strategy)
        self.model.train_newest_set()
