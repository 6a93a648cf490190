"""The module that a method makes of the user's backbone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import Backbone, as_backbone
from avalanche_realistic.models.execution import in_chunks
from avalanche_realistic.models.heads import QUICK_SCALE, Head, LinearHead
from avalanche_realistic.models.passes import Output, PassContext, context_of
from avalanche_realistic.models.patching import norms_for
from avalanche_realistic.models.pixels import LARGEST_NORMALISED, PixelRange
from avalanche_realistic.models.preprocess import Preprocessor
from avalanche_realistic.ops.flops import counted_once
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.state.fingerprint import fingerprint

__all__ = ["Classifier", "Output", "PassContext"]
HeadT = TypeVar("HeadT", bound=Head)


def _is_partly_training(module: nn.Module | None) -> bool:
    return module is not None and (
        module.training or any(map(_is_partly_training, module._modules.values()))
    )


class Classifier(Stateful, Generic[HeadT]):
    """A method's model, which turns images into logits that are indexed by class id.

    A pass has three steps: ``prepare``, :meth:`encode` and :meth:`classify`. Most methods need to
    override at most the last two.

    :param backbone: The user's network.
    :param head: The module that maps features to logits, and grows with the classes.
    :param frozen: Whether the backbone stays as it is, normalisation statistics included.
    :ivar encoder: The :class:`Backbone` interface to the user's network.
    :ivar aligned_head: A copy of the head that was refitted after the task, and predicts for it.
    :ivar paper_start: Whether new heads and adapters start as in the method's paper.
    """

    prepare: Preprocessor
    aligned_head: Head | None
    paper_start: bool
    _stays_on: torch.device | None = None
    scores_unseen = False  # whether the logits of classes not yet learned mean anything

    def __init__(self, backbone: nn.Module, head: HeadT, frozen: bool = True) -> None:
        super().__init__()
        self.backbone, self.head, self.frozen = backbone, head, frozen
        self.encoder: Backbone = as_backbone(backbone)
        self.aligned_head = None
        self.declare("bookkeeping", paper_start=True)
        for unused in [backbone] if frozen else self.encoder.own_heads:
            unused.requires_grad_(False).zero_grad()
        weights = list(backbone.parameters())
        if weights and not frozen and not any(weight.requires_grad for weight in weights):
            raise ValueError(
                "This method trains the backbone, but found no trainable weight in it. Another "
                "method may have frozen it: call model.requires_grad_(True)."
            )

    def encode(self, view: Tensor) -> Tensor:
        """Return the features of images that ``prepare`` has resized and normalised."""
        return self.encoder.features(view)

    def classify(self, features: Tensor) -> Tensor:
        """Return the logits of these features, with one column for each class id."""
        if self.aligned_head is not None and self.aligned_head.classes and not self.training:
            return self.aligned_head(features)
        return self.head(features)

    def run(self, images: Tensor, context: PassContext) -> Output:
        """Carry out the whole pass, on images that ``prepare.as_floats`` has converted."""
        if self._encoding_is_fixed(images, context):
            features = self.frozen_features(images, context)
            return Output(self.classify(features), features, images)
        view = self.prepare(images)
        features = self.by_rows(lambda rows: self.encode(view[rows]), view, context, chunks=False)
        return Output(self.classify(features), features, view)

    def start_task(self, classes: list[int]) -> None:
        """Grow the model for a task of these classes.

        This reads no data, so a memory budget can call it to find the model's final size.
        """
        if type(self.head) is LinearHead:  # a random head takes thousands of steps to wash out
            self.head.starts_at_zero = self.frozen and not self.paper_start
        scale = getattr(self.head, "scale", None)
        if isinstance(scale, nn.Parameter) and not (self.paper_start or self.head.classes):
            nn.init.constant_(scale, QUICK_SCALE)  # logits within ±1 give almost no gradient
        self.head.start_task(classes)

    def train_old_classes(self) -> None:
        """Let old classes learn in later tasks too, because their images will be replayed."""
        if isinstance(self.head, LinearHead):
            self.head.train_old = True

    def train(self, mode: bool = True) -> Self:
        if not self.frozen:
            return super().train(mode)
        self.training = mode
        for child in self.children():
            if child is not self.backbone:
                child.train(mode)
        if _is_partly_training(self.backbone):  # looking is several times faster than setting
            self.backbone.eval()
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in evaluation mode for the length of a ``with`` block."""
        training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(training)

    @contextmanager
    def staying_on(self, device: torch.device) -> Iterator[None]:
        """Move to the device, and for the length of a block skip further moves to it.

        Avalanche moves the model before each test experience, which visits every weight.
        """
        self.to(device)
        self._stays_on = device
        try:
            yield
        finally:
            self._stays_on = None

    def to(self, *args: Any, **kwargs: Any) -> Self:
        if self._stays_on is not None and args == (self._stays_on,) and not kwargs:
            return self
        self._stays_on = None
        return super().to(*args, **kwargs)

    def forward(self, images: Tensor) -> Tensor:
        if (context := context_of(images, self)) is None:
            context = PassContext()
            self._check_direct_input(images)
        with norms_for(self, images):
            output = self.run(self.prepare.as_floats(images), context)
        return output.as_tensor() if self.training else output.logits

    def _check_direct_input(self, images: Tensor) -> None:
        """Callers may pass noise on purpose, so only pixels up to 255 for [0, 1] are refused."""
        if self.training or images.is_meta or torch.compiler.is_compiling() or not len(images):
            return
        if (found := PixelRange.of(images)).high > LARGEST_NORMALISED:
            self.prepare.check(found, 0)

    def by_rows(
        self,
        compute: Callable[[slice], Tensor],
        batch: Tensor,
        context: PassContext,
        chunks: bool = True,
    ) -> Tensor:
        """Apply ``compute`` to slices of a batch, of which each process takes its share.

        :param chunks: Whether rows are independent, so that a CPU may take a few at a time.
        """
        if context.shared and parallel.processes() > 1:
            return parallel.sharded(compute, len(batch), self.backbone)
        side = (self.prepare.spec.size or batch.shape)[-1]
        return in_chunks(compute, batch, side) if chunks else compute(slice(None))

    def encoder_parts(self) -> list[nn.Module]:
        """Return the modules that :meth:`encode` depends on.

        Features are cached only if the class that defines ``encode`` defines this too.
        """
        return [self.encoder.image_encoder]

    def _can_cache(self) -> bool:
        definer = next(kind for kind in type(self).__mro__ if "encode" in vars(kind))
        return self.frozen and "encoder_parts" in vars(definer) and "encode" not in vars(self)

    def _encoding_is_fixed(self, images: Tensor, context: PassContext) -> bool:
        def only_head_learns() -> bool:
            heads = {*self.head.parameters(), *(self.aligned_head or self.head).parameters()}
            return all(weight in heads for weight in self.parameters() if weight.requires_grad)

        if self.prepare.augments or images.requires_grad or not self._can_cache():
            return False
        return not torch.is_grad_enabled() or context.once("only head learns", only_head_learns)

    def frozen_features(self, images: Tensor, context: PassContext) -> Tensor:
        """Return unaugmented images' features without gradients, from the cache if possible."""
        return self.cached_features(self.prepare.apply_custom(images), context)

    @torch.no_grad()
    def cached_features(
        self, images: Tensor, context: PassContext, tuning: nn.Module | None = None
    ) -> Tensor:
        """Return :meth:`frozen_features` of images that are past the user's ``preprocess``.

        :param tuning: A module to use in place of :meth:`encode`. It is called with the
            :class:`Backbone` and the prepared images.
        """
        encode = self.encode if tuning is None else partial(tuning, self.encoder)

        def compute(batch: Tensor) -> Tensor:
            def of_rows(rows: slice) -> Tensor:
                return encode(self.prepare.standard(batch[rows], augment=False))

            with counted_once(context.once("flops", dict), (id(tuning), batch.shape)):
                return self.by_rows(of_rows, batch, PassContext())

        def fetch(rows: slice) -> Tensor:
            find_key = partial(self._cache_key, images, context, compute, tuning)
            key = context.once(f"encoder key {id(tuning)}", find_key)
            if context.cache is None or key is None:
                return compute(images[rows])
            return context.cache.fetch(key, images[rows], compute)

        return self.by_rows(fetch, images, context, chunks=False)

    def _cache_key(
        self,
        images: Tensor,
        context: PassContext,
        compute: Callable[[Tensor], Tensor],
        tuning: nn.Module | None,
    ) -> bytes | None:
        if context.cache is None or not (self._can_cache() if tuning is None else self.frozen):
            return None
        parts = self.encoder_parts() if tuning is None else [self.encoder.image_encoder, tuning]
        prepare = self.prepare
        if self.training and any(w.requires_grad for part in parts for w in part.parameters()):
            return None

        def probe() -> Tensor:
            with _disable_current_modes():  # a FLOP counter must not see what only a cache costs
                noise = np.random.RandomState(0).rand(1, *images.shape[1:])
                return compute(torch.from_numpy(noise).to(images))

        pixels = prepare.spec.size, prepare.spec.channels, prepare.transforms.for_testing()
        normalisation = [list(values or ()) for values in (prepare.mean, prepare.std)]
        encode = type(self).encode
        recipe = pixels, normalisation, prepare.raw, self.encoder.execution.precision
        seen = fingerprint(*parts, extra=(recipe, encode.__module__, encode.__qualname__))
        is_users = not encode.__module__.startswith("avalanche_realistic.")
        return context.cache.encoder_key(
            seen._replace(has_users_code=seen.has_users_code or is_users), probe
        )
