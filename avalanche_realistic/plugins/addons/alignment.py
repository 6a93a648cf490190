"""Classifier alignment: refitting the head on features drawn from a Gaussian of each class."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.ops.devices import constant
from avalanche_realistic.plugins.core.addon import AddonPlugin
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.gaussians import (
    ClassGaussians,
    Covariance,
    check_covariance,
    covariance_sizes,
    gaussian_bytes,
)
from avalanche_realistic.strategy import Strategy

_MOMENTUM = 0.9
_OLDEST = 0.9  # ageing draws the means of old classes towards this share of their length
_TEMPERATURE = 0.1  # of the normalised logits


def normalised(scores: Tensor, membership: Tensor) -> Tensor:
    """z / (τν), where ν is the mean over the tasks of the norm of each task's logits.

    :param membership: Classes x tasks, with a 1 for the task that introduced each class.
    """
    norms = (scores.square() @ membership).clamp(min=1e-24).sqrt() + 1e-7
    return scores / (_TEMPERATURE * norms.mean(1, keepdim=True))


def ageing_factor(task: int, tasks: int) -> float:
    """κ = 0.9 + 0.1 (i + 1) / T for a class of task i, counted from 0, when T tasks are over."""
    return _OLDEST + (1 - _OLDEST) * (task + 1) / tasks


def ageing_factors(classes: Sequence[int], tasks: Sequence[list[int]]) -> list[float]:
    """Return the :func:`ageing_factor` of each class, by the latest of the tasks that had it."""
    latest = {label: number for number, labels in enumerate(tasks) for label in labels}
    return [ageing_factor(latest.get(label, 0), len(tasks)) for label in classes]


def _membership(classes: Sequence[int], tasks: Sequence[list[int]]) -> Tensor:
    first = {label: number for number, labels in reversed([*enumerate(tasks)]) for label in labels}
    owners = torch.tensor([first.get(label, 0) for label in classes])
    return F.one_hot(owners.unique(return_inverse=True)[1])


def align_head(
    head: LinearHead,
    gaussians: ClassGaussians,
    tasks: Sequence[list[int]],
    *,
    epochs: int,
    lr: float,
    draws: int,
    ageing: Sequence[float] | None = None,
    normalise_logits: bool = False,
    weight_decay: float = 5e-4,
    period: int | None = None,
) -> None:
    """Train all rows of the head on features from N(κ_c μ_c, Σ_c), with SGD on a cosine schedule.

    Each epoch has ``draws`` fresh features of every class, in as many steps as there are classes.
    The draws have a generator of their own, so training's are not disturbed.

    :param tasks: The classes of each task so far.
    :param ageing: The factor κ of each of the Gaussians' classes. By default it is 1.
    :param normalise_logits: Take the cross-entropy of the :func:`normalised` scores.
    :param period: The epochs in which the rate falls to zero, if they are not all.
    """
    means = gaussians.means * constant(ageing or [1], gaussians.means)[:, None]
    rows = head.rows_of(constant(gaussians.classes, means.long())).repeat_interleave(draws)
    membership = _membership(head.classes, tasks).to(means)
    generator = torch.Generator(means.device).manual_seed(len(tasks))
    head.end_task()
    optimizer = torch.optim.SGD(head.parameters(), lr, _MOMENTUM, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, period or epochs)
    features = means.new_empty(len(means), draws, means.shape[1])
    with torch.enable_grad():
        for _ in range(epochs):
            for row, deviations in enumerate(gaussians.deviations(draws, generator)):
                torch.add(means[row], deviations, out=features[row])
            order = torch.randperm(len(rows), generator=generator, device=means.device)
            for batch in order.split(draws):
                scores = head.scores(features.flatten(0, 1).index_select(0, batch))
                scores = normalised(scores, membership) if normalise_logits else scores
                optimizer.zero_grad()
                F.cross_entropy(scores, rows[batch]).backward()
                optimizer.step()
            schedule.step()
    head.zero_grad()


class AlignedCopy:
    """Looks after a model's ``aligned_head``, which predicts in place of the head that trains."""

    def __init__(self, model: Classifier) -> None:
        self.model = model
        model.declare("parameter", aligned_head=deepcopy(model.head).requires_grad_(False))
        self.withdraw()

    def withdraw(self) -> None:
        """Let the head itself predict, as it must while a task is trained."""
        cast(LinearHead, self.model.aligned_head).classes = []

    @contextmanager
    def refitting(self) -> Iterator[LinearHead]:
        """Make the copy equal to the head, and let it learn for the length of a block."""
        copy = cast(LinearHead, self.model.aligned_head)
        copy.load_state_dict(self.model.head.state_dict())
        yield copy.requires_grad_()
        copy.requires_grad_(False)


def _is_users(function: Callable[..., object]) -> bool:
    return not function.__module__.startswith("avalanche_realistic.")


class AlignmentPlugin(AddonPlugin):
    """SLCA's classifier alignment, as an add-on to another method (Zhang et al., ICCV 2023).

    A head that learns one task at a time never compares classes of different tasks. This add-on
    fits a Gaussian to each class's features. After every task but the first, it trains a copy of
    the head by cross-entropy on features that are drawn for all classes c::

        f ~ N(μ_c, Σ_c)

    The copy makes the predictions, and training goes on from the original head. It suits methods
    whose features drift little, such as prompts and LoRA. List it beside the method in ``plugins``.

    It stores the Gaussians and the copy of the head.

    Paper: https://arxiv.org/abs/2303.05118

    :param covariance: ``"full"`` is the paper's. Our variants for small budgets keep the
        ``"diagonal"``, or that and a number of principal directions.
    :param epochs: The number of epochs for which the head is refitted.
    :param lr: The learning rate of the refitting.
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
        covariance: Covariance = "full",
        epochs: int = 5,
        lr: float = 0.01,
        draws: int = 256,
        ageing: bool = True,
        normalise_logits: bool = True,
        online: bool = False,
    ) -> None:
        super().__init__()
        check_covariance(covariance)
        require_at_least(1, epochs=epochs, draws=draws)
        require_at_least(0, lr=lr)
        self.covariance, self.epochs, self.lr, self.draws = covariance, epochs, lr, draws
        self.ageing, self.normalise_logits, self.online = ageing, normalise_logits, online

    def sizes(self, plan: Plan) -> list[Covariance]:
        return covariance_sizes(plan.width)

    def planned_bytes(self, plan: Plan) -> int:
        return plan.classes * gaussian_bytes(plan.width, self.covariance) + plan.head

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
        self.gaussians = ClassGaussians(head.width, covariance=self.covariance)
        self.state.declare("feature", gaussians=self.gaussians)
        self._copy = AlignedCopy(method.model)

    def begin(self, strategy: Strategy) -> None:
        self._copy.withdraw()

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
        if not method.task.number:
            return
        tasks = [*filter(None, method.task.earlier), method.classes]
        with self._copy.refitting() as head:
            align_head(
                head,
                self.gaussians,
                tasks,
                epochs=self.epochs,
                lr=self.lr,
                draws=self.draws,
                ageing=ageing_factors(self.gaussians.classes, tasks) if self.ageing else None,
                normalise_logits=self.normalise_logits,
            )
