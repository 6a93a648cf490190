"""The module that a method makes of the user's backbone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import extract, freeze_own_head
from avalanche_realistic.models.execution import execution_of, in_pieces
from avalanche_realistic.models.preprocess import Preprocessor
from avalanche_realistic.state.cache import FeatureCache, fingerprint
from avalanche_realistic.state.declarations import Stateful

T = TypeVar("T")


class Memo:
    """Work that a model may reuse during one pass in which its weights stand still.

    A plugin lends it to the model for each call of that pass. Any other call starts from
    nothing, so no value can outlive the weights that it came from.

    :ivar task: In a task-aware pass, the images' task, by its place in the order of training.
    :ivar shared: Whether every process makes the same calls, so that they can share the work.
    :ivar last: What the latest call leaves for the plugin's loss, such as its features.
    """

    def __init__(
        self, cache: FeatureCache | None = None, task: int | None = None, shared: bool = False
    ) -> None:
        self.cache, self.task, self.shared = cache, task, shared
        self.last: dict[str, Any] = {}
        self._values: dict[str, Any] = {}

    def once(self, name: str, compute: Callable[[], T]) -> T:
        if name not in self._values:
            self._values[name] = compute()
        return self._values[name]


class Classifier(Stateful):
    """Images in, logits by class id out. The user's model is ``backbone``.

    :param frozen: Whether the backbone stays as it is, normalisation statistics included.
    """

    prepare: Preprocessor
    scores_unseen = False  # whether the logits of classes not yet learned mean anything
    as_pretrained = False  # whether Google's ViTs get normalised pixels, unlike in the papers

    def __init__(self, backbone: nn.Module, head: Any, frozen: bool = True) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.head, self.frozen = head, frozen
        self.memo: Memo | None = None
        if frozen:
            backbone.requires_grad_(False).zero_grad()
            return
        freeze_own_head(backbone)
        weights = list(backbone.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            raise ValueError(
                "This method trains the backbone, but found no trainable weight in it. Another "
                "method may have frozen it: call model.requires_grad_(True)."
            )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, for the length of a block."""
        training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(training)

    def forward(self, images: Tensor) -> Tensor:
        memo, self.memo = self.memo or Memo(), None
        return self.logits(images, memo)

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        return self.head(self.features(images, memo))

    def features(self, images: Tensor, memo: Memo) -> Tensor:
        """What the head reads."""
        if self.frozen and not (self.prepare.augments or images.requires_grad):
            return self.frozen_features(images, memo)
        view = self.prepare(images)
        features = self.by_rows(lambda rows: self.encode(view[rows]), view, memo, pieces=False)
        memo.last = {"view": view, "features": features}
        return features

    def encode(self, prepared: Tensor) -> Tensor:
        """The backbone's features of prepared images."""
        return extract(self.backbone, prepared)

    def encoder_parts(self) -> list[nn.Module]:
        """The modules that :meth:`encode` depends on."""
        return [self.backbone]

    def frozen_features(self, images: Tensor, memo: Memo) -> Tensor:
        """:meth:`encode` of the unaugmented images, from the cache if the memo has one."""
        return self.cached_features(self.prepare.own(images), memo)

    @torch.no_grad()
    def cached_features(self, images: Tensor, memo: Memo) -> Tensor:
        """The same, for images that have been through the user's own function already."""

        def compute(batch: Tensor) -> Tensor:
            def encode(rows: slice) -> Tensor:
                return self.encode(self.prepare.standard(batch[rows], augment=False))

            return self.by_rows(encode, batch, Memo())

        def fetch(rows: slice) -> Tensor:
            if memo.cache is None:
                return compute(images[rows])
            prepare, precision = self.prepare, execution_of(self.backbone).precision
            recipe = prepare.spec, prepare.transforms.for_testing(), prepare.raw, precision
            weights = memo.once("weights", lambda: fingerprint(*self.encoder_parts(), extra=recipe))
            return memo.cache.fetch(weights, images[rows], compute)

        return self.by_rows(fetch, images, memo, pieces=False)

    def by_rows(
        self, compute: Callable[[slice], Tensor], batch: Tensor, memo: Memo, pieces: bool = True
    ) -> Tensor:
        """``compute`` over a batch, in the shares of the processes.

        :param pieces: Whether rows are independent, so that a CPU may take a few at a time.
        """
        size = len(batch)
        if memo.shared and parallel.processes() > 1:
            return parallel.sharded(compute, size, self.backbone)
        side = (self.prepare.spec.size or batch.shape)[-1]
        return in_pieces(compute, batch, side) if pieces else compute(slice(0, size))
