"""What RanPAC, APER and LayUP share: a small addition to the backbone, tuned on the first task."""

from functools import partial

from torch import Tensor, nn

from avalanche_realistic.models.classifier import Classifier, HeadT, Output, PassContext
from avalanche_realistic.models.heads import CosineHead
from avalanche_realistic.plugins.frozen.base import FrozenPlugin
from avalanche_realistic.state.declarations import GrowingModules
from avalanche_realistic.strategy import Strategy


class TunedClassifier(Classifier[HeadT]):
    """A frozen backbone with a small addition that is tuned once, and then fixed for good.

    While the addition learns, a temporary cosine head stands in for the real one.

    :param scale: The factor of the temporary head's cosines. By default it is learned, from 1.
    """

    tuning: nn.Module
    temporary: GrowingModules[CosineHead]

    def __init__(
        self, backbone: nn.Module, head: HeadT, tuning: nn.Module, scale: float | None = None
    ) -> None:
        super().__init__(backbone, head)
        temporary = GrowingModules(partial(CosineHead, self.encoder.width, scale=scale))
        self.declare("parameter", tuning=tuning, temporary=temporary)

    def encode(self, view: Tensor) -> Tensor:
        return self.tuning(self.encoder, view)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.backbone, self.tuning]

    def run(self, images: Tensor, context: PassContext) -> Output:
        if not self.temporary:
            return super().run(images, context)
        view = self.prepare(images)
        features = self.by_rows(lambda rows: self.tuning(self.encoder, view[rows]), view, context)
        return Output(self.temporary[0](features), features, view)


class FirstTaskPlugin(FrozenPlugin[Classifier[HeadT]]):
    """Takes gradient steps on the first task if its model is a :class:`TunedClassifier`.

    That task is then read once more for its statistics.
    """

    def make_head(self, width: int) -> HeadT:
        """Return a head that has learned nothing, for a backbone of that width."""
        raise NotImplementedError

    def takes_steps(self) -> bool:
        return isinstance(self.model, TunedClassifier) and self.task.number == 0

    def begin(self, strategy: Strategy) -> None:
        if isinstance(self.model, TunedClassifier) and self.takes_steps():
            self.model.temporary.grow().start_task(self.classes)

    def resume(self, strategy: Strategy) -> None:
        model = self.model
        if isinstance(model, TunedClassifier) and self.takes_steps() and not model.temporary:
            model.head = self.make_head(model.encoder.width)  # more tuning outdates its sums
            model.head.start_task(self.classes)
            self.begin(strategy)

    def observe(self, strategy: Strategy) -> None:
        if not self.takes_steps():
            super().observe(strategy)

    def learn_first_task(self, strategy: Strategy) -> None:
        """Gather the first task's statistics, now that the tuning is over."""
        for features, labels in self.features(strategy):
            self.learn(features, labels)

    def finish(self, strategy: Strategy) -> None:
        if isinstance(self.model, TunedClassifier) and self.takes_steps():
            self.model.temporary.clear()
            self.learn_first_task(strategy)
