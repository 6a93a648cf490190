"""MOS: adapters for each task, merged while they learn, and retrieved by self-refinement."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Output, PassContext
from avalanche_realistic.models.heads import LinearHead, MeanHead
from avalanche_realistic.models.tuning import AdapterTuning
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.plugins.adapters.sets import AdapterSets
from avalanche_realistic.plugins.aligned.base import AlignedSetsPlugin, AlignedState
from avalanche_realistic.plugins.core.optimizers import step_slowly
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.strategy import Strategy

_ROUNDS = 4  # the most sets that self-refinement tries
_TEMPERATURE = 0.8  # of the separation loss
_HEAD_RATE = 0.1  # the head's share of the learning rate


def separation_loss(old_means: Tensor, features: Tensor) -> Tensor:
    """Return a loss that keeps the features apart from each other and from the old means.

    It is the cross-entropy of V Vᵀ / 0.8, where V stacks both, and each row's target is itself.
    """
    rows = torch.cat([old_means, features])
    return F.cross_entropy(
        rows @ rows.T / _TEMPERATURE, torch.arange(len(rows), device=rows.device)
    )


@torch.no_grad()
def pull(module: nn.Module, target: nn.Module, share: float) -> None:
    """Move a module's parameters that share of the way to the target's."""
    for own, other in zip(module.parameters(), target.parameters(), strict=True):
        own.lerp_(other, share)


class MOSClassifier(AdapterSets[LinearHead]):
    """Finds each image's set by its own predictions.

    :ivar router: The class means under the first set, which make the first guess.
    :ivar set_of_class: By class id, the set of the latest task that had the class.
    """

    router: MeanHead
    set_of_class: list[int]

    def __init__(self, backbone: nn.Module, rank: int) -> None:
        super().__init__(backbone, LinearHead(width := feature_width(backbone)), rank)
        self.declare("feature", router=MeanHead(width))
        self.declare("bookkeeping", set_of_class=[])

    def start_task(self, classes: list[int]) -> None:
        super().start_task(classes)
        self.router.start_task(classes)
        known = dict(enumerate(self.set_of_class)) | dict.fromkeys(classes, len(self.sets) - 1)
        self.set_of_class = [known.get(label, 0) for label in range(max(known) + 1)]

    def predict(self, images: Tensor, context: PassContext) -> Output:
        lazily = not torch.compiler.is_compiling()  # a traced graph cannot choose what to skip
        ready = [
            self.features_under(s, images, context) for s in self.sets[: 1 if lazily else None]
        ]
        first, sets = ready[0], len(self.sets)
        table = F.pad(torch.stack(ready), (0, 0, 0, 0, 0, sets - len(ready)))
        known = torch.zeros(sets, images.shape[0], dtype=torch.bool, device=images.device)
        known[0] = True
        logits = guess = self.router(first)
        for _ in range(_ROUNDS):  # an image whose set stays the same has nothing left to compute
            chosen = indices(self.set_of_class, first)[logits.argmax(1)]
            for number in chosen.unique().tolist() if lazily else ():
                if (rows := (chosen == number) & ~known[number]).any():
                    found = self.features_under(self.sets[number], images[rows], context)
                    table[number, rows], known[number, rows] = found, True
            features = table[chosen, torch.arange(images.shape[0], device=images.device)]
            logits = self.head(features)
        return Output(self.mean_prediction(logits, sets * guess), features, images)


class _MergingState(AlignedState):
    mean: AdapterTuning  # of the sets that the finished tasks have trained
    merged: int  # how many those are


class MOSPlugin(AlignedSetsPlugin[MOSClassifier]):
    """MOS: model surgery (Sun et al., AAAI 2025).

    Each task trains a set of adapters θ, which every step pulls towards the mean Ā of the earlier
    tasks' sets::

        θ ← (1 − momentum) θ + momentum Ā

    At test time, the first task's adapters guess a class. The adapters of that class's task guess
    again, and so on until the task stays the same.

    It stores each task's adapters and their mean, the aligned head, and for each class a Gaussian
    and its mean under the first task's adapters.

    Paper: https://arxiv.org/abs/2412.09441

    :param momentum: The share of the way to Ā that one pull covers.
    :param separation: The weight of the loss that keeps features away from each other and from the
        old classes' means.
    :param merging: ``"paper"`` pulls once in each step. The authors' code also pulls before each
        block of every pass, even at test time, which soon replaces each set with its Ā. ``"code"``
        trains like that, and predicts with those Ā, so that testing changes nothing.

    >>> plugin = MOSPlugin(merging="code")
    """

    state_class = _MergingState
    state: _MergingState

    def __init__(
        self,
        *,
        momentum: float = 0.1,
        separation: float = 0.1,
        merging: Literal["paper", "code"] = "paper",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_one_of("merging", merging, ("paper", "code"))
        require_at_least(0, separation=separation)
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum is a share from 0 to 1, not {momentum}.")
        self.momentum, self.separation, self.merging = momentum, separation, merging

    def planned_bytes(self, plan: Plan) -> int:
        adapters, means = (plan.tasks + 1) * self.set_bytes(plan), 4 * plan.classes * plan.width
        return super().planned_bytes(plan) + adapters + means + plan.head

    def make_model(self, backbone: nn.Module) -> MOSClassifier:
        model = MOSClassifier(backbone, self.adapter_rank)
        self.state.declare("model", mean=model.sets.make().requires_grad_(False))
        self.state.declare("bookkeeping", merged=0)
        return model

    def resume(self, strategy: Strategy) -> None:
        super().resume(strategy)
        if self.state.merged > self.task.number:  # the task was finished, and is trained again
            router = self.model.router
            router.sums[router.rows_of(indices(self.task.new_classes, router.sums))] = 0

    def _pull(self, times: list[int]) -> None:
        """Pull each block's adapter so many times."""
        blocks = zip(self.model.sets[-1].adapters, self.state.mean.adapters, times, strict=True)
        for adapter, mean, count in blocks if self.task.number else ():
            pull(adapter, mean, 1 - (1 - self.momentum) ** count)

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_forward(strategy)
        if self.merging == "code":  # the pulls that come before each block runs
            self._pull([block + 1 for block in range(self.model.encoder.depth)])

    def adjust_gradients(self, strategy: Strategy) -> None:
        if self.merging == "code":  # and those that come after it
            self._pull(list(reversed(range(self.model.encoder.depth))))

    def penalty(self, strategy: Strategy) -> Tensor:
        return self.separation * separation_loss(self.state.gaussians.means, self.output.features)

    def before_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        step_slowly(strategy.optimizer, self.model.head.parameters(), _HEAD_RATE)

    def after_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self._pull([1] * self.model.encoder.depth)
        super().after_update(strategy)

    def measure(self, images: Tensor, labels: Tensor, context: PassContext) -> None:
        model = self.model
        self.state.gaussians.add(features := model.cached_features(images, context), labels)
        if self.task.number:
            features = model.features_under(model.sets[0], images, context)
        model.router.learn(features, labels)

    def finish(self, strategy: Strategy) -> None:
        state, newest, number = self.state, self.model.sets[-1], self.task.number
        earlier = {name: value.clone() for name, value in state.mean.state_dict().items()}
        if state.merged == number or not number:  # a task that is trained again counts once
            pull(state.mean, newest, 1 / (number + 1))
        state.merged = number + 1
        if self.merging == "code" and number:
            newest.load_state_dict(earlier)
        super().finish(strategy)
