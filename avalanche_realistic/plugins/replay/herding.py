"""What iCaRL, BiC, LUCIR and WA share: herded exemplars mixed into the data, and a teacher."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.benchmarks.batches import Batches
from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.models.teacher import Teacher, distillation
from avalanche_realistic.ops.devices import indices
from avalanche_realistic.ops.herding import herd
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.exemplars import Exemplars


class MixedLoader:
    """Batches drawn from a dataset and exemplars as if they were one set.

    Avalanche's ``ReplayPlugin`` fills half of each batch from memory, which is another method.

    :ivar new_labels: On the host, those of the dataset's samples, which lead the latest batch.
    """

    def __init__(self, dataset: Any, exemplars: Exemplars, batch_size: int, workers: int) -> None:
        self.dataset, self.exemplars = dataset, exemplars
        self.batch_size, self.workers = batch_size, workers
        self.new_labels: list[int] = []

    def __len__(self) -> int:
        return -(-(len(self.dataset) + len(self.exemplars)) // self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        size, device = len(self.dataset), self.exemplars.labels.device
        batches = torch.randperm(size + len(self.exemplars)).split(self.batch_size)
        fresh = [rows[rows < size].tolist() for rows in batches]
        sampler = list(filter(None, fresh))
        stream = iter(
            Batches(self.dataset, device, batch_sampler=sampler, num_workers=self.workers)
        )
        for rows, new in zip(batches, fresh, strict=True):
            parts: list[Any] = [next(stream)[:2]] if new else []
            self.new_labels = parts[0][1].tolist() if new else []
            if len(new) < len(rows):
                parts.append(self.exemplars.read(rows[rows >= size] - size))
            images = torch.cat([x / 255 if x.dtype == torch.uint8 else x for x, _ in parts])
            labels = torch.cat([y.to(device, non_blocking=True) for _, y in parts])
            yield [images, labels, torch.zeros_like(labels)]


class RehearsalPlugin(MethodPlugin):
    """Trains the whole network on the new data and the exemplars together.

    :param memory_size: The images to store, shared equally between the classes seen.
    :param per_class: Store so many of each class instead, however many classes come.
    :param online: Read each sample once. Each class then keeps a uniform sample of the stream,
        since herding would have to read it again.
    """

    paper_transforms = Transforms(pad=4, flip=True)
    masks_other_tasks = False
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
        self._arrivals: dict[int, Exemplars] = {}

    def make_head(self, width: int) -> Any:
        return LinearHead(width, train_old=True)

    def make_model(self, backbone: nn.Module, head: Any) -> Classifier:
        return Classifier(backbone, head, frozen=False)

    in_progress: tuple[str, ...] = ("_arrivals",)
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

    def resize(self, size: int) -> None:
        self.memory_size, self.per_class = size, None

    def build(self, backbone: nn.Module) -> Classifier:
        head = self.make_head(feature_width(backbone))
        model = self.make_model(backbone, head)
        self.state.declare("image", exemplars=Exemplars())
        self.state.declare(
            "model", teacher=Teacher(backbone, head if self.teacher_has_head else None)
        )
        return model

    @property
    def quota(self) -> int:
        """The exemplars that each class gets."""
        return self.per_class or self.memory_size // len(self.model.head.classes)

    @property
    def old_share(self) -> float:
        return len(self.old_classes) / len(self.model.head.classes)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        if not self.quota:
            raise ValueError(
                f"memory_size={self.memory_size} leaves no exemplar for each of "
                f"{len(self.model.head.classes)} classes. Raise it."
            )
        if self.online:  # make room now, so that the budget holds while the task streams
            self.state.exemplars.trim(self.quota)
            self._arrivals = {label: Exemplars().to(strategy.device) for label in self.classes}

    def training_set(self, strategy: Any) -> Any:
        return strategy.adapted_dataset

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.dataloader = MixedLoader(
            self.training_set(strategy), self.state.exemplars, strategy.train_mb_size, self._workers
        )

    def after_update(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        if self.online and strategy.clock.train_exp_epochs == 0:
            new, raw = strategy.dataloader.new_labels, self.model.prepare.raw
            for label in sorted(set(new)):
                own = indices([i for i, other in enumerate(new) if other == label], strategy.mb_y)
                self._arrivals[label].offer(strategy.mb_x[own], strategy.mb_y[own], raw, self.quota)

    def distil(self, strategy: Any, temperature: float) -> Tensor:
        teacher = self.state.teacher(self.memo.last["view"])
        return distillation(strategy.mb_output, teacher, self.old_classes, temperature)

    @torch.no_grad()
    def features_of(self, batches: Any) -> tuple[Tensor, Tensor]:
        """The present features of unaugmented batches, and their labels."""
        with self.model.evaluating():
            rows = [(self.model.frozen_features(x, Memo()), y) for x, y in batches]
        return torch.cat([x for x, _ in rows]), torch.cat([y for _, y in rows])

    def store_exemplars(self, strategy: Any) -> None:
        if self.online:
            chosen: Any = [kept.read() for kept in self._arrivals.values() if len(kept)]
        else:
            dataset = self.training_set(strategy).eval()
            features, labels = self.features_of(self.batches(strategy, dataset))
            groups = ((labels == label).nonzero()[:, 0].cpu() for label in self.classes)
            rows = torch.cat([own[herd(features[own], self.quota)] for own in groups])
            chosen = self.batches(strategy, dataset.subset(rows.tolist()))
        images, labels = map(torch.cat, zip(*chosen, strict=True))
        self.state.exemplars.add(images, labels, self.model.prepare.raw)
        self.state.exemplars.trim(self.quota)
        self._arrivals = {}

    def finish(self, strategy: Any) -> None:
        self.store_exemplars(strategy)
        self.state.teacher.copy(self.model)
