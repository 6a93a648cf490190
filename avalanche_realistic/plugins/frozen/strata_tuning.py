"""The low-rank adapter of Strata, and how it learns from images that it sees only once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import Backbone, require_vit
from avalanche_realistic.models.patching import overriding
from avalanche_realistic.state.declarations import Stateful

STEP_IMAGES = 8
# Three copies of the adapter in float32 (live, average, squares) and two in float16 (following,
# and the one that predicts).
BYTES_PER_WEIGHT = 16
LOGIT_SCALE = 16.0
SQUARES_DECAY = 0.99  # RMSprop's, for each step
SLOWING_IMAGES = 4000  # the learning rate falls as 1 / √(1 + images / this)
AVERAGING = 4  # the average weighs a step by about its number to the power of this, less 1
PROTOTYPE_IMAGES = 32  # a prototype follows about so many of its class's latest images
RECENT_IMAGES = 256  # a class's weight in the loss falls by the factor e in so many images
FORGOTTEN = 1e-3  # below this weight, a class's prototype is too old to learn from


def tuned_layers(backbone: nn.Module) -> list[nn.Linear]:
    """Return each block's projection to queries, keys and values, and its MLP's first layer."""
    vit = require_vit(backbone, "StrataPlugin with adapt")
    layers: list[nn.Linear] = []
    for qkv, block in zip(vit.qkv_layers, vit.module.blocks, strict=True):
        for layer in (*qkv.layers, next(block.mlp.children(), block.mlp)):
            if type(layer) is not nn.Linear:
                raise ValueError(
                    f"StrataPlugin adapts plain Linear layers, but found a {type(layer).__name__}. "
                    "Merge any earlier adapter into the weights first, or pass adapt='none'."
                )
            layers.append(layer)
    return layers


class LowRankLayout:
    """Reads one flat vector as a LoRA (Hu et al., arXiv:2106.09685) on the tuned layers.

    The backbone's weights are never written to.

    :ivar size: The length of that vector.
    """

    def __init__(self, backbone: nn.Module, rank: int) -> None:
        self.layers, self.rank = tuned_layers(backbone), rank
        self.sizes = [rank * n for m in self.layers for n in (m.in_features, m.out_features)]
        self.size = sum(self.sizes)

    def factors(self, adapter: Tensor) -> Iterator[tuple[nn.Linear, Tensor, Tensor]]:
        """Return each layer, with A and B such that ``B.T @ A`` is the update to its weight."""
        flat = adapter.to(self.layers[0].weight.dtype)
        parts = [part.view(self.rank, -1) for part in flat.split(self.sizes)]
        return zip(self.layers, parts[::2], parts[1::2], strict=True)

    def initial(self) -> Tensor:
        """Return an adapter that changes nothing: A is random, and B is zero."""
        adapter = torch.zeros(self.size)
        for down in adapter.split(self.sizes)[::2]:
            down.normal_(std=(3 * len(down) / self.rank) ** -0.5)
        return adapter

    @torch.no_grad()
    def merge(self, adapter: Tensor) -> list[Tensor]:
        """Return a copy of each layer's weight with its update added."""
        return [torch.addmm(m.weight, up.T, down) for m, down, up in self.factors(adapter)]

    @contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Let the layers use the result of :meth:`merge`, for the length of a block."""
        with ExitStack() as stack:
            for layer, weight in zip(self.layers, weights, strict=True):
                stack.enter_context(overriding(layer._parameters, weight=weight))
            yield

    @contextmanager
    def learning(self, adapter: Tensor) -> Iterator[None]:
        """Let the layers add their updates unmerged, so that no full weight needs a gradient."""
        with ExitStack() as stack:
            for factors in self.factors(adapter):
                forward = partial(_with_update, *factors)
                stack.enter_context(overriding(vars(factors[0]), forward=forward))
            yield


def _with_update(layer: nn.Linear, down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    output = F.linear(x, layer.weight, layer.bias)
    return torch.addmm(output.flatten(0, -2), F.linear(x, down).flatten(0, -2), up).view_as(output)


def prototype_loss(features: Tensor, rows: Tensor, prototypes: Tensor, recent: Tensor) -> Tensor:
    """Cross-entropy on cosines to the prototypes, with the recent classes as the prior.

    The prior does the work of a task's mask without knowing of tasks: classes that have not come
    for long drop out. It also corrects for unequal class sizes (Menon et al., arXiv:2007.07314).

    :param features: They have unit length.
    :param rows: For each sample, the row of its class. A class without recent images adds no loss.
    :param recent: For each class, its count of images, in which older ones count less.
    """
    logits = LOGIT_SCALE * features @ F.normalize(prototypes).T + recent.clamp(min=1e-30).log()
    return (F.cross_entropy(logits, rows, reduction="none") * (recent[rows] > FORGOTTEN)).mean()


class AdapterLearner(Stateful):
    """Trains an adapter by RMSprop, and keeps a running average of it.

    :ivar live: The adapter that takes the steps.
    :ivar squares: RMSprop's running mean of its squared gradients.
    :ivar average: The average of ``live`` over the steps, which is steadier and more accurate.
    :ivar following: An earlier ``average``, with ``strength`` times its update: the adapter that is
        to predict next.
    :ivar prototypes: For each class, a fading sum of the live adapter's features.
    :ivar recent: For each class, a fading count of its images.
    :ivar images: How many images it has learned from.
    """

    live: Tensor
    squares: Tensor
    average: Tensor
    following: Tensor
    prototypes: Tensor
    recent: Tensor
    images: int
    strength: float

    def __init__(self, start: Tensor, width: int, lr: float, strength: float) -> None:
        super().__init__()
        self.lr = lr
        live = start.to(torch.get_default_dtype(), copy=True)
        self.declare("parameter", live=live, squares=torch.zeros_like(live), average=live.clone())
        self.declare("parameter", following=start.clone())
        self.declare("feature", prototypes=torch.zeros(0, width), recent=torch.zeros(0))
        self.declare("bookkeeping", images=0, strength=strength)

    @property
    def is_learning(self) -> bool:
        """Whether :meth:`stop` has not been called."""
        return len(self.live) > 0

    @property
    def is_done(self) -> bool:
        """Whether the last adapter has been handed over, and nothing is held any more."""
        return not len(self.following)

    def hand_over(self) -> Tensor:
        """Return ``following``, and put the present average, weakened, in its place."""
        weakened = self.average * self.strength**0.5  # the update is a product of two factors
        adapter, self.following = self.following, weakened.to(self.following)
        if not self.is_learning and torch.equal(adapter, self.following):
            self._free("following", "average")
        return adapter

    def stop(self) -> None:
        """Free all that only further steps would need."""
        self._free("live", "squares", "prototypes", "recent")

    def _free(self, *names: str) -> None:
        for name in names:
            setattr(self, name, getattr(self, name)[:0].clone())

    def make_room(self, classes: int) -> None:
        """Grow to so many classes, as long as it is learning."""
        if self.is_learning and (new := classes - len(self.recent)):
            self.prototypes = F.pad(self.prototypes, (0, 0, 0, new))
            self.recent = F.pad(self.recent, (0, new))

    def step(self, backbone: Backbone, layout: LowRankLayout, view: Tensor, rows: Tensor) -> None:
        """Learn from a few prepared images, given the head's row of each one's class."""
        members = F.one_hot(rows, len(self.recent)).T.to(self.recent)
        counts = members.sum(1)
        live = self.live.detach().requires_grad_()
        with torch.enable_grad(), layout.learning(live):
            features = F.normalize(backbone.features(view))
            loss = prototype_loss(features, rows, self.prototypes, self.recent)
            (gradient,) = torch.autograd.grad(loss, live)
        self._descend(gradient, len(rows))
        self.recent.mul_(math.exp(-len(rows) / RECENT_IMAGES)).add_(counts)
        self.prototypes.mul_((1 - 1 / PROTOTYPE_IMAGES) ** counts[:, None])
        self.prototypes.addmm_(members, features.detach())

    def _descend(self, gradient: Tensor, images: int) -> None:
        """A step on fewer images counts as that share of a step, so pieces may be of any size."""
        self.images += images
        share, steps = images / STEP_IMAGES, self.images / STEP_IMAGES
        self.squares.lerp_(share * gradient.square(), 1 - SQUARES_DECAY**share)
        size = (self.squares / (1 - SQUARES_DECAY**steps)).sqrt() + 1e-8
        lr = self.lr / math.sqrt(1 + self.images / SLOWING_IMAGES)
        self.live.addcdiv_(gradient, size, value=-lr * share)
        self.average.lerp_(self.live, min(1, AVERAGING * share / steps))
