"""MoE-Adapter4CL: mixtures of adapters in both of CLIP's towers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbones import clip
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.heads import by_class_id
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.clip.experts import Experts
from avalanche_realistic.plugins.clip.selector import Selector, autoencoder_bytes
from avalanche_realistic.plugins.clip.text_classifier import TextClassifier
from avalanche_realistic.plugins.clip.zero_shot import TextPlugin
from avalanche_realistic.plugins.core.sizing import Plan


class MixtureClassifier(TextClassifier):
    """With a ``selector`` there is one router for each task, and each image finds its own."""

    image_experts: Any
    text_experts: Any

    def __init__(
        self,
        backbone: Any,
        make_experts: Callable[[int], Experts],
        selector: Selector | None,
        extractor: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__(backbone)
        image, text = (nn.ModuleList(map(make_experts, w)) for w in clip.tower_widths(backbone))
        self.declare("parameter", image_experts=image, text_experts=text)
        self.selector = selector
        # In a tuple, a network is neither trained nor saved. It is pretrained, like the backbone.
        self._extractor, self.storage_kinds["_extractor"] = (extractor,), "bookkeeping"
        self.current: list[int] = []  # the classes that training contrasts

    def mixtures(self) -> list[Experts]:
        return [*self.image_experts, *self.text_experts]

    @torch.no_grad()
    def selector_features(self, images: Tensor, memo: Memo) -> Tensor:
        (extractor,) = self._extractor
        return extractor(images).flatten(1) if extractor else self.frozen_features(images, memo)

    def _text(self, classes: list[int], router: int) -> Tensor:
        return self.encode_classes(classes, [partial(e, router=router) for e in self.text_experts])

    def _image(self, images: Tensor, router: int) -> Tensor:
        additions = [partial(experts, router=router) for experts in self.image_experts]
        view = self.prepare(images)
        return self.by_rows(
            lambda r: clip.encode_images(self.backbone, view[r], additions), view, Memo()
        )

    def _scores(self, images: Tensor, router: int, memo: Memo) -> Tensor:
        text = memo.once(f"text {router}", lambda: self._text(self.head.named, router))
        return self.head(self.similarity(self._image(images, router), text))

    def logits(self, images: Tensor, memo: Memo) -> Tensor:
        if self.training and self.current:
            scores = self.similarity(self._image(images, -1), self._text(self.current, -1))
            return by_class_id(scores, self.current)
        if self.selector is None or len(self.selector) < len(self.text_experts[0].routers()):
            return self._scores(images, -1, memo)  # one router, or a task still in training
        if memo.task is not None:
            return self._scores(images, memo.task, memo)
        tasks = self.selector(self.selector_features(images, memo))
        logits, plain = [], super().logits
        for task in tasks.unique().tolist():
            own = images[tasks == task]
            logits.append(plain(own, memo) if task < 0 else self._scores(own, task, memo))
        return torch.cat(logits)[tasks.argsort(stable=True).argsort()]


class MoEAdapterPlugin(TextPlugin):
    """MoE-Adapter4CL (Yu et al., CVPR 2024, arXiv:2403.11549).

    Every block of both towers gets adapters as experts, and a noisy top-k router. The loss
    contrasts the current task's prompts. Stores the experts and routers. Unlike the authors, it
    tests without gate noise or random crops.

    :param experts: In each block. By default 2, or 22 with ``task_routers``.
    :param top_k: How many of them a sequence uses.
    :param rank: The width of an expert's bottleneck.
    :param dropout: Within an expert.
    :param task_routers: Give each task a router, and freeze its most used experts when it ends.
        An autoencoder for each task then picks each test image's router, or plain CLIP.
    :param frozen_per_task: How many experts of each block a task freezes.
    :param selector_features: Maps a batch of the benchmark's images to the autoencoders' input.
        By default CLIP's own frozen features, where the authors use AlexNet's.
    :param selector_threshold: The largest error of a familiar image; the authors' is 0.0655. By
        default each task's is measured.
    :param online: Keep and charge the features that the task's autoencoder is trained on.

    >>> plugin = MoEAdapterPlugin(task_routers=True, experts=8)
    """

    paper_template = "a bad photo of a {}."
    paper_transforms = Transforms(scale=(0.9, 1.0), crop_interpolation="bicubic")
    in_progress = ("_gathered",)
    masks_other_tasks = False  # the model scores only the current classes

    def __init__(
        self,
        *,
        experts: int | None = None,
        top_k: int = 2,
        rank: int = 64,
        dropout: float = 0.1,
        task_routers: bool = False,
        frozen_per_task: int = 2,
        selector_features: Callable | None = None,
        selector_threshold: float | None = None,
        online: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.experts = (22 if task_routers else 2) if experts is None else experts
        require_at_least(1, top_k=top_k, rank=rank)
        require_at_least(top_k, experts=self.experts)
        require_at_least(0, dropout=dropout, frozen_per_task=frozen_per_task)
        self.top_k, self.rank, self.dropout = top_k, rank, dropout
        self.task_routers, self.frozen_per_task, self.online = task_routers, frozen_per_task, online
        self._extractor, self.selector_threshold = selector_features, selector_threshold
        self.storage_kinds = {"_extractor": "bookkeeping"}
        self._gathered: list[Tensor] = []

    def check_backbone(self, backbone: nn.Module) -> None:
        clip.require_clip(backbone, type(self).__name__, transformers=True)

    size_option = "rank"

    def sizes(self, plan: Plan) -> range:
        return range(1, 4096)

    def planned_bytes(self, plan: Plan) -> int:
        widths = [width for tower in clip.tower_widths(plan.backbone) for width in tower]
        routers = plan.tasks if self.task_routers else 1
        numbers = sum((2 * self.rank + 1 + 2 * routers) * width + self.rank for width in widths)
        selector = (
            plan.tasks * autoencoder_bytes(plan.width)
            + 4 * self.online * max(plan.samples) * plan.width
        )
        return 4 * self.experts * numbers + self.task_routers * selector

    def build(self, backbone: nn.Module) -> Classifier:
        def make_experts(width: int) -> Experts:
            return Experts(width, self.experts, self.top_k, self.rank, self.dropout)

        self.state.declare("feature", selector_inputs=torch.zeros(0))
        selector = Selector(self.selector_threshold) if self.task_routers else None
        return MixtureClassifier(backbone, make_experts, selector, self._extractor)

    def begin(self, strategy: Any) -> None:
        super().begin(strategy)
        self.model.current, self._gathered = self.classes, []
        for mixture in self.model.mixtures() if self.task_routers else ():
            if len(mixture.routers()) == len(self.model.selector):
                mixture.add_router()
            mixture.start_counting()

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().before_forward(strategy)
        if self.task_routers and strategy.clock.train_exp_epochs == 0:
            self._gathered.append(self.model.selector_features(strategy.mb_x, self.memo))

    def finish(self, strategy: Any) -> None:
        self.model.current = []
        if self.task_routers:
            for mixture in self.model.mixtures():
                mixture.freeze_most_used(self.frozen_per_task)
            features, self._gathered = torch.cat(self._gathered), []
            self.model.selector.learn(features)
            if self.online:
                self.state.selector_inputs = features
