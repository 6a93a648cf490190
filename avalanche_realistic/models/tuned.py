"""A frozen backbone that is tuned once, through a small addition, and then fixed for good."""

from typing import Any

from torch import Tensor, nn

from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import CosineHead


class TunedClassifier(Classifier):
    """While ``tuning_head`` is set, it stands in for the real head and ``tuning`` learns."""

    tuning: nn.Module
    tuned: bool

    def __init__(self, backbone: nn.Module, head: Any, tuning: nn.Module) -> None:
        super().__init__(backbone, head)
        self.declare("parameter", tuning=tuning)
        self.note(tuned=False)
        self.tuning_head: CosineHead | None = None

    def start_tuning(self, classes: list[int]) -> None:
        self.tuning_head = CosineHead(self.backbone.num_features).to(next(self.parameters()))
        self.tuning_head.open(classes)

    def stop_tuning(self) -> None:
        self.tuning_head, self.tuned = None, True

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        if self.tuning_head is None:
            return super().logits(images, memo)
        view = self.prepare(images)
        return self.tuning_head(self.by_rows(lambda rows: self.encode(view[rows]), view, memo))

    def encode(self, prepared: Tensor) -> Tensor:
        return self.tuning(self.backbone, prepared)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.backbone, self.tuning]
