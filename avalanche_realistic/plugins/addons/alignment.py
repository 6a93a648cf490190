"""Classifier alignment: refitting the head on features drawn from a Gaussian of each class."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least, require_one_of
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.plugins.core.addon import AddonPlugin
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.gaussians import ClassGaussians, gaussian_bytes
from avalanche_realistic.strategy import Strategy

_MOMENTUM, _WEIGHT_DECAY = 0.9, 5e-4
_OLDEST = 0.9  # ageing draws the means of old classes towards this share of their length
_TEMPERATURE = 0.1  # of the normalised logits


def normalised(scores: Tensor, membership: Tensor) -> Tensor:
    """z / (τν), where ν is the mean over the tasks of the norm of each task's logits.

    :param membership: Classes x tasks, with a 1 for the task that introduced each class.
    """
    norms = (scores.square() @ membership).clamp(min=1e-24).sqrt() + 1e-7
    return scores / (_TEMPERATURE * norms.mean(1, keepdim=True))


def align_head(
    head: LinearHead,
    gaussians: ClassGaussians,
    ageing: Sequence[float],
    *,
    epochs: int,
    lr: float,
    draws: int,
    adjust: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
) -> None:
    """Train all rows of the head on features from N(κ_c μ_c, Σ_c), with SGD on a cosine schedule.

    Each epoch has ``draws`` fresh features of every class, in as many steps as there are classes.

    :param ageing: The factor κ of each of the Gaussians' classes.
    :param adjust: Changes the head's scores before the cross-entropy.
    :param seed: The draws have a generator of their own, so training's are not disturbed.
    """
    means = gaussians.means * constant(ageing, gaussians.means)[:, None]
    rows = head.rows_of(constant(gaussians.classes, means.long())).repeat_interleave(draws)
    generator = torch.Generator(means.device).manual_seed(seed)
    head.end_task()
    optimizer = torch.optim.SGD(head.parameters(), lr, _MOMENTUM, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    features = means.new_empty(len(means), draws, means.shape[1])
    with torch.enable_grad():
        for _ in range(epochs):
            for row, noise in enumerate(features.normal_(generator=generator)):
                features[row] = means[row] + gaussians.colour(row, noise)
            order = torch.randperm(len(rows), generator=generator, device=means.device)
            for batch in order.split(draws):
                scores = head.scores(features.flatten(0, 1)[batch])
                optimizer.zero_grad()
                F.cross_entropy(adjust(scores) if adjust else scores, rows[batch]).backward()
                optimizer.step()
            schedule.step()
    head.zero_grad()


def _is_users(function: Callable[..., object]) -> bool:
    return not function.__module__.startswith("avalanche_realistic.")


class AlignmentPlugin(AddonPlugin):
    """Classifier alignment (SLCA; Zhang et al., ICCV 2023, arXiv:2303.05118) as an add-on.

    A head that learns one task at a time never compares classes of different tasks. After each
    task this stores a Gaussian of each class's features, and from the second task on refits a
    copy of the head on draws from all of them. The copy predicts; training goes on from the
    original. It suits methods whose features drift little, such as prompts and LoRA. Stores the
    Gaussians and the copy.

    :param covariance: ``"full"`` is the paper's. ``"diagonal"`` is our variant for small budgets.
    :param epochs: The epochs of refitting.
    :param lr: Their learning rate.
    :param draws: The features drawn for each class in an epoch, which is also the batch size.
    :param ageing: Shrink the means of older classes, by up to a tenth.
    :param normalise_logits: Divide the logits by their norm in the loss, against overconfidence.
    :param online: Read each sample once, by taking the features from the training steps. This is
        our variant.

    >>> plugin = AlignmentPlugin(covariance="diagonal")
    """

    size_option = "covariance"

    def __init__(
        self,
        *,
        covariance: Literal["full", "diagonal"] = "full",
        epochs: int = 5,
        lr: float = 0.01,
        draws: int = 256,
        ageing: bool = True,
        normalise_logits: bool = True,
        online: bool = False,
    ) -> None:
        super().__init__()
        require_one_of("covariance", covariance, ("full", "diagonal"))
        require_at_least(1, epochs=epochs, draws=draws)
        require_at_least(0, lr=lr)
        self.covariance, self.epochs, self.lr, self.draws = covariance, epochs, lr, draws
        self.ageing, self.normalise_logits, self.online = ageing, normalise_logits, online

    def sizes(self, plan: Plan) -> list[str]:
        return ["diagonal", "full"]

    def planned_bytes(self, plan: Plan) -> int:
        one = gaussian_bytes(plan.width, diagonal=self.covariance == "diagonal")
        return plan.classes * one + plan.head

    def attach_to(self, method: MethodPlugin) -> None:
        head = method.model.head
        if not (method.suits_alignment and isinstance(head, LinearHead)):
            raise ValueError(
                f"AlignmentPlugin cannot go beside {type(method).__name__}, which does not predict "
                "with one trained linear head, or balances it by itself. Remove AlignmentPlugin."
            )
        own = [name for name in ("run", "classify") if _is_users(getattr(method.model, name))]
        if own and not {"classify", "run"} & {*getattr(method.model, own[-1]).__code__.co_names}:
            raise ValueError(
                f"AlignmentPlugin would have no effect, because {type(method.model).__name__}."
                f"{own[-1]} does not get its logits from Classifier.classify."
            )
        super().attach_to(method)
        self.gaussians = ClassGaussians(head.width, diagonal=self.covariance == "diagonal")
        self.state.declare("feature", gaussians=self.gaussians)
        method.model.declare("parameter", aligned_head=deepcopy(head).requires_grad_(False))
        self._aligned.classes = []

    @property
    def _aligned(self) -> LinearHead:
        return self.method.model.get_submodule("aligned_head")

    def begin(self, strategy: Strategy) -> None:
        self._aligned.classes = []  # while a task is trained, the head itself predicts

    resume = begin

    def penalty(self, strategy: Strategy) -> None:
        is_last_epoch = strategy.clock.train_exp_epochs + 1 == strategy.train_epochs
        if self.online and is_last_epoch and not self.method.task.repeated:
            self.gaussians.add(self.method.output.features, strategy.mb_y)

    def finish(self, strategy: Strategy) -> None:
        method, model = self.method, self.method.model
        if not (self.online or method.task.repeated):
            with torch.no_grad():
                for images, labels in method.batches(strategy):
                    self.gaussians.add(model.run(images, method.training.context).features, labels)
        self.gaussians.settle()
        if method.task.number:
            self._align([*method.task.earlier, method.classes])

    def _align(self, tasks: list[list[int]]) -> None:
        head, tasks = self._aligned, list(filter(None, tasks))
        head.load_state_dict(self.method.model.head.state_dict())
        first = {c: number for number, classes in reversed([*enumerate(tasks)]) for c in classes}
        latest = {c: number for number, classes in enumerate(tasks) for c in classes}
        recency = ((latest.get(c, 0) + 1) / len(tasks) for c in self.gaussians.classes)
        ageing = [_OLDEST + (1 - _OLDEST) * share if self.ageing else 1.0 for share in recency]
        owners = torch.tensor([first.get(c, 0) for c in head.classes]).unique(return_inverse=True)[
            1
        ]
        membership = F.one_hot(owners).to(self.gaussians.means)
        align_head(
            head.requires_grad_(),
            self.gaussians,
            ageing,
            epochs=self.epochs,
            lr=self.lr,
            draws=self.draws,
            adjust=partial(normalised, membership=membership) if self.normalise_logits else None,
            seed=len(tasks),
        )
        head.requires_grad_(False)
