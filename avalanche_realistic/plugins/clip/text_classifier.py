"""Classification by the nearest class prompt, on a frozen CLIP."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.backbones.base import Edits
from avalanche_realistic.models.backbones.clip import OpenClip
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.heads import UNSEEN, Head, by_class_id
from avalanche_realistic.ops.devices import constant


class TextHead(Head):
    """Holds the tokenized prompt of every class that has a name, whether learned yet or not."""

    named: list[int]
    tokens: list[list[int]]

    def __init__(self) -> None:
        super().__init__()
        self.declare("bookkeeping", named=[], tokens=[])

    def name(self, names: Mapping[int, str], tokens: Tensor) -> None:
        """Store the tokenized prompt of each named class."""
        first: dict[tuple[int, ...], int] = {}
        for label, row in zip(names, tokens.tolist(), strict=True):
            if (other := first.setdefault(tuple(row), label)) != label:
                raise ValueError(
                    f"The classes {other} ({names[other]!r}) and {label} ({names[label]!r}) have "
                    "the same tokens, so one could never be predicted. Pass distinct class_names."
                )
        self.named, self.tokens = list(names), tokens.tolist()

    def start_task(self, classes: Sequence[int]) -> None:
        if missing := sorted(set(classes) - set(self.named)):
            raise ValueError(f"class_names has no name for the classes {missing}.")
        self.add_classes(classes)

    def places(self, classes: Sequence[int]) -> list[int]:
        """Return the positions of these classes among the named ones."""
        place = {label: index for index, label in enumerate(self.named)}
        return [place[label] for label in classes]

    def forward(self, scores: Tensor) -> Tensor:
        """Logits by class id, from a score for each named class."""
        seen = set(self.classes)
        shift = constant([0.0 if label in seen else UNSEEN for label in self.named], scores)
        return by_class_id(scores + shift, self.named)


class TextClassifier(Classifier[TextHead]):
    """Plain zero-shot CLIP."""

    encoder: OpenClip
    text: Tensor | None
    scores_unseen = True

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__(backbone, TextHead())
        self.declare("cache", text=None)

    def text_features(self) -> Tensor:
        """Return the unit feature of each named class. Each prompt is encoded once."""
        if self.text is None:
            with torch.no_grad():
                self.text = self.encode_classes(self.head.named)
        return self.text

    def encode_classes(self, classes: Sequence[int], edits: Edits | None = None) -> Tensor:
        """Return the unit features of those classes' prompts."""
        tokens = torch.tensor([self.head.tokens[place] for place in self.head.places(classes)])
        parts = [self.encoder.text_features(part, edits) for part in tokens.split(256)]
        return F.normalize(torch.cat(parts))

    def similarity(self, features: Tensor, text: Tensor) -> Tensor:
        """CLIP's scaled cosines between images and texts."""
        return self.encoder.logit_scale * F.normalize(features) @ text.T

    def classify(self, features: Tensor) -> Tensor:
        return self.head(self.similarity(features, self.text_features()))
