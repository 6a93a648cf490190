"""The upper bound: training on all the data so far."""

from copy import deepcopy
from typing import Any

from avalanche.benchmarks.utils import concat_datasets
from torch import nn
from torch.utils.data import DataLoader

from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.plugins.references.finetune import FinetunePlugin


class JointPlugin(FinetunePlugin):
    """Trains anew, from the initial weights, on every experience so far.

    The head starts at zero, as when a ViT is fine-tuned. It is no continual learner: all past
    images and a copy of the initial weights are charged.

    :param only_last: Train once, at the stream's last experience. Earlier scores mean nothing.

    >>> plugin = JointPlugin(only_last=True)
    """

    def __init__(self, *, only_last: bool = False, **shared: Any) -> None:
        super().__init__(**shared)
        if self.masks_other_tasks:
            raise ValueError("JointPlugin trains on all classes at once, so it cannot be masked.")
        self.only_last = only_last
        self.datasets: dict[int, Any] = {}
        self._waits = False

    def planned_bytes(self, plan: Plan) -> int:
        initial = 0 if self.only_last or self.freeze_backbone else plan.copy
        return super().planned_bytes(plan) + initial + sum(plan.samples) * plan.exemplar

    def build(self, backbone: nn.Module) -> Classifier:
        model = super().build(backbone)
        if not (self.only_last or self.freeze_backbone):
            self.state.declare("model", initial=deepcopy(backbone))
        return model

    def begin(self, strategy: Any) -> None:
        experience = strategy.experience.logging()
        stream, task = experience.origin_stream, experience.current_experience
        self.datasets[task] = experience.dataset
        for earlier in set(self.state.trained) - set(self.datasets):  # after a checkpoint
            self.datasets[earlier] = stream.benchmark.streams[stream.name][earlier].dataset
        self._waits = self.only_last and task != stream[len(stream) - 1].current_experience

        if hasattr(self.state, "initial"):
            self.model.backbone.load_state_dict(self.state.initial.state_dict())
        old = self.model.head
        self.model.head = LinearHead(old.width, train_old=True, bound=0.0).to(old.table.fixed)
        self.model.head.open(old.classes + self.classes)
        datasets = [self.datasets[task] for task in sorted(self.datasets)]
        strategy.adapted_dataset = concat_datasets(datasets).train()

    def takes_steps(self) -> bool:
        return not self._waits

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        # Avalanche's loader would balance the task labels, repeating the samples of small tasks.
        data = strategy.adapted_dataset
        strategy.dataloader = DataLoader(
            data,
            strategy.train_mb_size,
            True,
            num_workers=self._workers,
            collate_fn=data.collate_fn,
        )
