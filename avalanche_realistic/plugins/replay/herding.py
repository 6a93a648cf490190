"""What iCaRL, BiC, LUCIR and WA share: herded exemplars mixed into the data, and a teacher."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn

from avalanche_realistic.benchmarks.experiences import whole_experience
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, PassContext
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.models.teacher import Teacher, distillation
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.ops.herding import herd
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.replay.mixed_loader import MixedLoader
from avalanche_realistic.state.declarations import GrowingModules, Stateful
from avalanche_realistic.state.exemplars import Exemplars
from avalanche_realistic.strategy import Strategy


class HerdingState(Stateful):
    """The exemplars and the teacher.

    :ivar arrivals: In an online run, a reservoir for each class of the current task.
    :ivar order: The order in which the online pieces of a task share out the exemplars.
    """

    exemplars: Exemplars
    teacher: Teacher
    arrivals: GrowingModules[Exemplars]
    order: list[int]

    def __init__(self) -> None:
        super().__init__()
        self.declare("image", exemplars=Exemplars(), arrivals=GrowingModules(Exemplars))
        self.declare("bookkeeping", lifetime="task", order=[])


class HerdingPlugin(MethodPlugin[Classifier[LinearHead]]):
    """Trains the whole network on the new data and the exemplars together.

    A class that returns shares its exemplars equally between the tasks that it was in.

    :param memory_size: The number of images to store, shared equally between the classes seen.
    :param per_class: Store so many of each class instead, however many classes come.
    :param online: Read each sample once. Each class then keeps a uniform sample of the stream,
        since herding would have to read it again.
    """

    paper_transforms = Transforms(pad=4, flip=True)
    masks_other_tasks = suits_replay = suits_alignment = False
    state_class: type[HerdingState] = HerdingState
    state: HerdingState
    teacher_has_head = True

    def __init__(
        self,
        *,
        memory_size: int = 2000,
        per_class: int | None = None,
        online: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_at_least(1, memory_size=memory_size, per_class=per_class)
        self.memory_size, self.per_class, self.online = memory_size, per_class, online

    def make_head(self, width: int) -> LinearHead:
        """Return the head that training goes through."""
        return LinearHead(width, train_old=True)

    def make_model(self, backbone: nn.Module, head: LinearHead) -> Classifier[LinearHead]:
        """Return the classifier around that head."""
        return Classifier(backbone, head, frozen=False)

    least_per_class = 1
    size_option = "memory_size"

    def sizes(self, plan: Plan) -> range:
        return range(
            self.least_per_class * plan.classes, max(sum(plan.samples), 2 * plan.classes) + 1
        )

    def planned_bytes(self, plan: Plan) -> int:
        stored = self.per_class * plan.classes if self.per_class else self.memory_size
        heads = 3 * plan.head + 16  # the model's, the teacher's, and class means or a correction
        return plan.trained + plan.copy + heads + stored * plan.exemplar

    def resize(self, size: float | str) -> None:
        self.memory_size, self.per_class = int(size), None

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        head = self.make_head(feature_width(backbone))
        model = self.make_model(backbone, head)
        teacher = Teacher(backbone, head if self.teacher_has_head else None, self.execution)
        self.state.declare("model", teacher=teacher)
        return model

    @property
    def quota(self) -> int:
        """The exemplars that each class gets."""
        return self.per_class or self.memory_size // len(self.model.head.classes)

    @property
    def old_share(self) -> float:
        """The share of all classes that the current task has no image of."""
        return len(self.task.absent_classes) / len(self.model.head.classes)

    @property
    def samples_the_stream(self) -> bool:
        """Whether exemplars are drawn as the images stream past, and not herded afterwards."""
        return self.online

    def begin(self, strategy: Strategy) -> None:
        if not self.quota:
            raise ValueError(
                f"memory_size={self.memory_size} leaves no exemplar for each of "
                f"{len(self.model.head.classes)} classes. Raise it."
            )
        self.state.arrivals.clear()
        if self.samples_the_stream:  # make room now, so that the budget holds during the task
            self.state.exemplars.trim(self.quota)
            for _ in self.classes:
                self.state.arrivals.grow()

    def without_held_out(self, dataset: AvalancheDataset) -> AvalancheDataset:
        """Return the part of the current experience that may be trained on."""
        return dataset

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_training_exp(strategy, **kwargs)
        task, rows = self.task, torch.arange(len(self.state.exemplars))
        if task.pieces > 1:  # all pieces together replay each exemplar once
            self.state.order = self.state.order or torch.randperm(len(rows)).tolist()
            start, stop = (len(rows) * p // task.pieces for p in (task.piece, task.piece + 1))
            rows = rows[self.state.order[start:stop]]
        dataset = self.without_held_out(strategy.adapted_dataset)
        strategy.dataloader = MixedLoader(self, dataset, rows, strategy.train_mb_size)

    def after_update(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        loader = strategy.dataloader
        if self.state.arrivals and self.is_first_pass(strategy) and isinstance(loader, MixedLoader):
            images, raw = self.step_images(strategy), self.model.prepare.raw
            for label in sorted(set(loader.new_labels)):
                own = indices([i for i, c in enumerate(loader.new_labels) if c == label], images)
                reservoir = self.state.arrivals[self.classes.index(label)]
                reservoir.offer(images[own], strategy.mb_y[own], raw, self.quota)

    def distil(self, classes: list[int], temperature: float) -> Tensor:
        """Return the current step's distillation loss over those classes."""
        teacher = self.state.teacher(self.output.view)
        return distillation(self.output.logits, teacher, classes, temperature)

    @torch.no_grad()
    def features_of(self, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the present features of unaugmented batches, and their labels."""
        with self.model.evaluating():
            rows = [(self.model.frozen_features(x, PassContext()), y) for x, y in batches]
        return torch.cat([x for x, _ in rows]), torch.cat([y for _, y in rows])

    def store(
        self, buffer: Exemplars, batches: Iterable[tuple[Tensor, Tensor]], quota: int
    ) -> None:
        """Merge the current task's chosen images into a buffer, and cut each class to the quota."""
        if chosen := list(batches):
            visits = Counter(label for classes in self.task.earlier for label in classes)
            images, labels = map(torch.cat, zip(*chosen, strict=True))
            buffer.merge(images, labels, self.model.prepare.raw, visits)
        buffer.trim(quota)

    def _herded(self, strategy: Strategy) -> Iterable[tuple[Tensor, Tensor]]:
        dataset = self.without_held_out(whole_experience(strategy.experience).dataset).eval()
        features, labels = self.features_of(self.batches(strategy, dataset))
        groups = ((labels == label).nonzero()[:, 0].cpu() for label in self.classes)
        rows = torch.cat([own[herd(features[own], self.quota)] for own in groups])
        return self.batches(strategy, dataset.subset(rows.tolist()))

    def finish(self, strategy: Strategy) -> None:
        if not self.task.repeated:
            arrived = (reservoir.read() for reservoir in self.state.arrivals if len(reservoir))
            chosen = arrived if self.samples_the_stream else self._herded(strategy)
            self.store(self.state.exemplars, chosen, self.quota)
        self.state.arrivals.clear()
        self.state.teacher.copy(self.model)
