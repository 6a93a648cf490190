"""What EASE, MOS and TUNA share: one set of adapters for each task, in one frozen ViT."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from avalanche_realistic.models.classifier import Classifier, HeadT, Output, PassContext
from avalanche_realistic.models.heads import only_classes
from avalanche_realistic.models.tuning import AdapterTuning
from avalanche_realistic.state.declarations import GrowingModules


class AdapterSets(Classifier[HeadT]):
    """Trains with the newest set alone, and leaves it to :meth:`predict` to combine the sets.

    A finished set never changes, so an evaluation computes only the features that are new.

    :cvar carries_over: Whether a new set starts as a copy of the one before it.
    """

    sets: GrowingModules[AdapterTuning]
    carries_over = True

    def __init__(self, backbone: nn.Module, head: HeadT, rank: int) -> None:
        super().__init__(backbone, head)
        self.declare("parameter", sets=GrowingModules(partial(AdapterTuning, self.encoder, rank)))

    def start_task(self, classes: list[int]) -> None:
        super().start_task(classes)
        newest = self.sets.grow()
        if self.carries_over and len(self.sets) > 1:
            newest.load_state_dict(self.sets[-2].state_dict())

    def train_newest_set(self) -> None:
        """Freeze the other sets, which loading a checkpoint leaves trainable."""
        self.sets.requires_grad_(False)[-1].requires_grad_()

    def encode(self, view: Tensor) -> Tensor:
        return self.sets[-1](self.encoder, view) if self.sets else super().encode(view)

    def features_under(self, adapters: nn.Module, images: Tensor, context: PassContext) -> Tensor:
        """Return the features under one set, of images that have been through ``apply_custom``."""
        if images.requires_grad:
            return adapters(self.encoder, self.prepare.standard(images, augment=False))
        return self.cached_features(images, context, adapters)

    def predict(self, images: Tensor, context: PassContext) -> Output:
        """Return the pass in evaluation mode, of images that have been through ``apply_custom``."""
        raise NotImplementedError

    def run(self, images: Tensor, context: PassContext) -> Output:
        if self.sets and not self.training:
            return self.predict(self.prepare.apply_custom(images), context)
        view = self.prepare(images)
        features = self.by_rows(lambda rows: self.encode(view[rows]), view, context)
        return Output(self.classify(features), features, view)

    def mean_prediction(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the logarithm of the mean of two logits' softmaxes."""
        mean = torch.logaddexp(first.log_softmax(1), second.log_softmax(1)) - math.log(2)
        return only_classes(mean, self.head.classes)
