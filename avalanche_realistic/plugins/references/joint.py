"""The upper bound: training on all the data so far."""

from copy import deepcopy
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from torch import nn
from torch.utils.data import DataLoader

from avalanche_realistic.benchmarks.experiences import (
    classes_of,
    is_last,
    place_of,
    sibling,
    whole_experience,
)
from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.core.stream import Streams
from avalanche_realistic.plugins.references.finetune import FinetunePlugin
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy


class _RestartingClassifier(Classifier[LinearHead]):
    def start_task(self, classes: list[int]) -> None:
        old = self.head
        self.head = LinearHead(old.width, train_old=True, bound=0.0).to(old.table.fixed)
        self.head.start_task(old.classes + classes)


class _Start(Stateful):
    initial: nn.Module


class JointPlugin(FinetunePlugin):
    """Joint training on all the data so far, which is the usual upper bound.

    After each task t arrives, the network is trained anew from its initial weights, with a head
    that starts at zero::

        loss = CE(x, y),  for (x, y) from the tasks 1 to t

    It stores the network, a copy of the initial weights, and all past images, so it is no continual
    learner. All of that counts as memory.

    :param only_last: Train once, at the stream's last experience. Earlier scores mean nothing.

    >>> plugin = JointPlugin(only_last=True)
    """

    suits_replay = suits_alignment = False
    state_class = _Start
    state: _Start

    def __init__(self, *, only_last: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        if self.masks_other_tasks:
            raise ValueError("JointPlugin trains on all classes at once, so it cannot be masked.")
        self.only_last = only_last
        self.datasets: dict[int, AvalancheDataset] = {}  # by task
        self.is_plain_training, self.streams = False, Streams()
        self._waits = False

    def planned_bytes(self, plan: Plan) -> int:
        initial = 0 if self.only_last else plan.copy
        network = 0 if self.freeze_backbone else plan.trained + initial
        return plan.head + network + sum(plan.samples) * plan.exemplar

    def build(self, backbone: nn.Module) -> Classifier[LinearHead]:
        head = LinearHead(feature_width(backbone), train_old=True)
        model = _RestartingClassifier(backbone, head, frozen=self.freeze_backbone)
        if not (self.only_last or self.freeze_backbone):
            self.state.declare("model", initial=deepcopy(backbone))
        return model

    def begin(self, strategy: Strategy) -> None:
        self.resume(strategy)
        if hasattr(self.state, "initial"):
            self.model.backbone.load_state_dict(self.state.initial.state_dict())

    def resume(self, strategy: Strategy) -> None:
        whole = whole_experience(strategy.experience)
        self.datasets[self.task.number], self._waits = (
            whole.dataset,
            self.only_last and not is_last(whole),
        )
        for number, record in enumerate(self.stream.tasks.records):
            if number in self.datasets:
                continue
            found = sibling(whole, record["position"])  # a checkpoint holds no images
            is_itself = record["position"] == place_of(whole).position and record["count"] == 1
            if found is None or is_itself or record["classes"] not in ([], classes_of(found)):
                raise ValueError(
                    f"JointPlugin needs the images of task {number + 1} again. A checkpoint holds "
                    "none, and this experience's stream lacks them. Train on all tasks anew."
                )
            self.datasets[number] = found.dataset

    def takes_steps(self) -> bool:
        return self.task.ends and not self._waits

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_training_exp(strategy, **kwargs)
        data = concat_datasets([self.datasets[task] for task in sorted(self.datasets)]).train()
        # Avalanche's loader would balance the task labels, repeating the samples of small tasks.
        options = {"num_workers": self.training.workers, "collate_fn": data.collate_fn}
        strategy.adapted_dataset = data
        strategy.dataloader = DataLoader(data, strategy.train_mb_size, True, **options)
