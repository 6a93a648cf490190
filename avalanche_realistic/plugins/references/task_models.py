"""One discriminative model for each task."""

import torch
from torch import Tensor, nn

from avalanche_realistic.models.backbone import feature_width
from avalanche_realistic.models.classifier import Classifier, Output, PassContext
from avalanche_realistic.models.heads import LinearHead, only_classes
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.stream import Streams


class TaskEnsemble(Classifier[LinearHead]):
    """The backbone is the newest task's. The others are rows of ``earlier``."""

    initial: Tensor
    earlier: Tensor
    task_classes: list[list[int]]

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__(backbone, LinearHead(feature_width(backbone)), frozen=False)
        initial = self._flat()
        self.declare("model", initial=initial, earlier=initial.new_zeros(0, len(initial)))
        self.declare("bookkeeping", task_classes=[])

    def _tensors(self) -> dict[str, Tensor]:
        named = (*self.backbone.named_parameters(), *self.backbone.named_buffers())
        return {name: tensor.detach() for name, tensor in named if tensor.is_floating_point()}

    def _flat(self) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in self._tensors().values()])

    def _shaped(self, flat: Tensor) -> dict[str, Tensor]:
        tensors = self._tensors()
        parts = zip(tensors.items(), flat.split([t.numel() for t in tensors.values()]), strict=True)
        return {name: part.view(tensor.shape) for (name, tensor), part in parts}

    def start_task(self, classes: list[int]) -> None:
        if self.task_classes:
            self.earlier = torch.cat([self.earlier, self._flat()[None]])
            self.backbone.load_state_dict(self._shaped(self.initial), strict=False)
        self.task_classes = [*self.task_classes, classes]
        super().start_task(classes)

    def run(self, images: Tensor, context: PassContext) -> Output:
        newest = super().run(images, context)
        if self.training or not len(self.earlier):
            return newest
        scores, encoder = [only_classes(newest.logits, self.task_classes[-1])], _Encoder(self)
        earlier = context.once("earlier models", lambda: list(map(self._shaped, self.earlier)))
        for shaped, classes in zip(earlier, self.task_classes, strict=False):
            weights = {f"backbone.{name}": part for name, part in shaped.items()}
            features = torch.func.functional_call(encoder, weights, newest.view)
            scores.append(only_classes(self.head(features), classes))
        return newest._replace(logits=torch.stack(scores).amax(0))


class _Encoder(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.backbone, self.forward = model.backbone, model.encode


class TaskModelsPlugin(MethodPlugin[TaskEnsemble]):
    """A separate copy of the initial network for each task.

    It cannot forget, but it never learns to tell tasks apart, so it separates those two causes of
    error. With z_t for the logits of task t's network, the highest logit of any network wins::

        argmax_c max_t z_t[c]

    It stores every network.

    Paper: it is the second reference learner in *Class Incremental Learning from First Principles:
    A Review* (Ashtekar et al., TMLR 2025).

    >>> plugin = TaskModelsPlugin()
    """

    streams = Streams(returning_classes=False)
    suits_replay = suits_alignment = False

    def build(self, backbone: nn.Module) -> TaskEnsemble:
        return TaskEnsemble(backbone)
