"""Classification by the nearest class prompt, on a frozen CLIP."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_realistic.models.backbones import clip
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import Head, by_class_id
from avalanche_realistic.ops.devices import constant

UNSEEN = -1e3  # added to the logit of a class not yet learned: ranked, but never predicted


class TextHead(Head):
    """The tokens of every class that has a name, learned yet or not."""

    named: list[int]
    tokens: list[list[int]]

    def __init__(self) -> None:
        super().__init__()
        self.note(named=[], tokens=[])

    def name(self, names: Mapping[int, str], tokens: Tensor) -> None:
        first: dict[tuple[int, ...], int] = {}
        for label, row in zip(names, tokens.tolist(), strict=True):
            if (other := first.setdefault(tuple(row), label)) != label:
                raise ValueError(
                    f"The classes {other} ({names[other]!r}) and {label} ({names[label]!r}) have "
                    "the same tokens, so one could never be predicted. Pass distinct class_names."
                )
        self.named, self.tokens = list(names), tokens.tolist()

    def open(self, classes: Sequence[int]) -> None:
        if missing := sorted(set(classes) - set(self.named)):
            raise ValueError(f"class_names has no name for the classes {missing}.")
        self.add_classes(classes)

    def places(self, classes: Sequence[int]) -> list[int]:
        """Where these classes stand among the named ones."""
        place = {label: index for index, label in enumerate(self.named)}
        return [place[label] for label in classes]

    def forward(self, scores: Tensor) -> Tensor:
        """Logits by class id, from a score for each named class."""
        seen = set(self.classes)
        shift = constant([0.0 if label in seen else UNSEEN for label in self.named], scores)
        return by_class_id(scores + shift, self.named)


class TextClassifier(Classifier):
    """Plain zero-shot CLIP."""

    scores_unseen = True

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone, TextHead())

    def encoder_parts(self) -> list[torch.nn.Module]:
        return [self.backbone.visual]

    def text_features(self) -> Tensor:
        """The unit feature of each named class. Each prompt is encoded once."""
        if "text" not in self.derived:
            with torch.no_grad():
                self.derived["text"] = self.encode_classes(self.head.named)
        return self.derived["text"]

    def encode_classes(self, classes: Sequence[int], additions: clip.Additions = ()) -> Tensor:
        tokens = torch.tensor([self.head.tokens[place] for place in self.head.places(classes)])
        parts = [clip.encode_tokens(self.backbone, part, additions) for part in tokens.split(256)]
        return F.normalize(torch.cat(parts))

    def similarity(self, features: Tensor, text: Tensor) -> Tensor:
        return self.backbone.logit_scale.exp() * F.normalize(features) @ text.T

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        return self.head(self.similarity(self.features(images, memo), self.text_features()))
