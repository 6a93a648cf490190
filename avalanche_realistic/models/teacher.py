"""The model as the last task left it, and distillation from it."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.execution import Execution, in_chunks
from avalanche_realistic.models.heads import Head
from avalanche_realistic.ops.devices import indices


class Teacher(nn.Module):
    """A fixed copy of a backbone and, if one is given, of a head. It reads prepared images."""

    def __init__(self, backbone: nn.Module, head: Head | None, execution: Execution) -> None:
        super().__init__()
        self.backbone, self.head = deepcopy(backbone), deepcopy(head)
        self.encoder = as_backbone(self.backbone, execution)
        self.eval()

    def copy(self, model: Classifier) -> None:
        """Take the model's present weights."""
        self.backbone.load_state_dict(model.backbone.state_dict())
        if self.head is not None:
            self.head.load_state_dict(model.head.state_dict())

    @torch.no_grad()
    def features(self, view: Tensor) -> Tensor:
        """Return the features of prepared images."""
        if self.training:  # norms then read the whole batch
            return self.encoder.features(view)
        return in_chunks(lambda rows: self.encoder.features(view[rows]), view, view.shape[-1])

    @torch.no_grad()
    def forward(self, view: Tensor) -> Tensor:
        features = self.features(view)
        return features if self.head is None else self.head(features)


def distillation(logits: Tensor, teacher: Tensor, classes: list[int], temperature: float) -> Tensor:
    """Return the cross-entropy from the teacher's softened probabilities to the student's.

    Both are taken over ``classes`` alone.
    """
    columns = indices(classes, logits)
    targets = (teacher[:, columns] / temperature).softmax(1)
    return F.cross_entropy(logits[:, columns] / temperature, targets)
