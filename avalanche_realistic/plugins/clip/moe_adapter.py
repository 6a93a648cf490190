"""MoE-Adapter4CL: mixtures of adapters in both of CLIP's towers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avalanche_realistic.messages import require_at_least
from avalanche_realistic.models.backbone import BlockEdit, require_clip
from avalanche_realistic.models.classifier import Output, PassContext
from avalanche_realistic.models.heads import by_class_id
from avalanche_realistic.models.preprocess import Transforms
from avalanche_realistic.plugins.clip.experts import Experts
from avalanche_realistic.plugins.clip.selector import Selector, autoencoder_bytes
from avalanche_realistic.plugins.clip.text_classifier import TextClassifier
from avalanche_realistic.plugins.clip.zero_shot import TextPlugin
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy


class MixtureClassifier(TextClassifier):
    """With a ``selector`` there is one router for each task, and each image finds its own."""

    image_experts: Sequence[Experts]
    text_experts: Sequence[Experts]
    current: list[int]  # the classes that training contrasts

    def __init__(
        self,
        backbone: nn.Module,
        make_experts: Callable[[int], Experts],
        selector: Selector | None,
        extractor: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__(backbone)
        image, text = (nn.ModuleList(map(make_experts, w)) for w in self.encoder.tower_widths)
        self.declare("parameter", image_experts=image, text_experts=text)
        self.declare("bookkeeping", lifetime="task", current=[])
        self.selector, self.contrasts_old = selector, False
        # In a tuple, a network is neither trained nor saved. It is pretrained, like the backbone.
        self._extractor, self.storage_kinds["_extractor"] = (extractor,), "bookkeeping"

    def mixtures(self) -> list[Experts]:
        """The experts of every block of both towers."""
        return [*self.image_experts, *self.text_experts]

    def train_old_classes(self) -> None:
        self.contrasts_old = True

    @torch.no_grad()
    def selector_features(self, images: Tensor, context: PassContext) -> Tensor:
        """What the selector's autoencoders read."""
        (extractor,) = self._extractor
        return extractor(images).flatten(1) if extractor else self.frozen_features(images, context)

    def _text(self, classes: list[int], router: int) -> Tensor:
        return self.encode_classes(classes, _edits(self.text_experts, router))

    def _routed(self, images: Tensor, router: int, context: PassContext) -> Output:
        view, edits = self.prepare(images), _edits(self.image_experts, router)
        features = self.by_rows(
            lambda r: self.encoder.features(view[r], edits), view, PassContext()
        )
        if self.training and self.current:
            scores = self.similarity(features, self._text(self.current, router))
            return Output(by_class_id(scores, self.current), features, view)
        text = context.once(f"text {router}", lambda: self._text(self.head.named, router))
        return Output(self.head(self.similarity(features, text)), features, view)

    def run(self, images: Tensor, context: PassContext) -> Output:
        if self.selector is None or self.current or not len(self.selector):
            return self._routed(images, -1, context)  # one router, or a task still in training
        if context.task is not None:
            return self._routed(images, context.task, context)
        tasks, outputs = self.selector(self.selector_features(images, context)), []
        if context.traced:  # every image takes every route, and then its own is picked
            plain = super().run(images, context)
            routed = [self._routed(images, t, context).logits for t in range(len(self.selector))]
            logits = torch.stack([plain.logits, *routed])
            return plain._replace(logits=logits[tasks + 1, torch.arange(len(images))])
        for task in tasks.unique().tolist():
            own = images[tasks == task]
            outputs.append(
                super().run(own, context) if task < 0 else self._routed(own, task, context)
            )
        order = tasks.argsort(stable=True).argsort()
        logits = torch.cat([output.logits for output in outputs])
        return Output(logits[order], torch.cat([out.features for out in outputs])[order], images)


def _edits(mixtures: Sequence[Experts], router: int) -> dict[int, BlockEdit]:
    return {i: BlockEdit(beside_mlp=partial(e, router=router)) for i, e in enumerate(mixtures)}


class _SelectorInputs(Stateful):
    selector_inputs: Tensor
    gathered: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.declare("feature", selector_inputs=torch.zeros(0))
        self.declare("feature", lifetime="task", gathered=[])


class MoEAdapterPlugin(TextPlugin[MixtureClassifier]):
    """MoE-Adapter4CL: a mixture of adapters as experts in CLIP (Yu et al., CVPR 2024).

    Every block of CLIP's frozen image and text encoders gets several adapters E_i, and a router.
    The router chooses the top k of them for each image or text, and weighs them with a softmax g::

        output = block's own output + Σ_i g_i E_i(x)

    The loss is the cross-entropy over the text prompts of the current task's classes. Unlike the
    authors, we test without noise in the router and without random crops.

    It stores the experts and the routers.

    Paper: https://arxiv.org/abs/2403.11549

    :param experts: The number of experts in each block. By default 2, or 22 with ``task_routers``.
    :param top_k: The number of experts that each image or text uses.
    :param rank: The width of an expert's bottleneck.
    :param dropout: The rate of dropout within an expert.
    :param task_routers: Give each task a router, and freeze its most used experts when it ends. An
        autoencoder for each task then picks each test image's router, or plain CLIP.
    :param frozen_per_task: How many experts of each block a task freezes.
    :param selector_features: Maps a batch of the benchmark's images to the autoencoders' input. By
        default CLIP's own frozen features, where the authors use AlexNet's.
    :param selector_threshold: An image whose reconstruction error is above this under every task's
        autoencoder goes to plain CLIP. The authors use 0.0655. By default it is measured for each
        task.
    :param online: Read each image once. The features that the task's autoencoder is trained on are
        then kept, and count as memory.

    >>> plugin = MoEAdapterPlugin(task_routers=True, experts=8)
    """

    paper_template = "a bad photo of a {}."
    paper_transforms = Transforms(scale=(0.9, 1.0), crop_interpolation="bicubic")
    state_class = _SelectorInputs
    state: _SelectorInputs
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
        self.suits_replay = not task_routers  # old images would go through the new task's router

    def check_backbone(self, backbone: nn.Module) -> None:
        require_clip(backbone, type(self).__name__, edits=True)

    size_option = "rank"

    def sizes(self, plan: Plan) -> range:
        return range(1, 4096)

    def planned_bytes(self, plan: Plan) -> int:
        widths = [
            width for tower in require_clip(plan.backbone, "MoE").tower_widths for width in tower
        ]
        routers = plan.tasks if self.task_routers else 1
        numbers = sum((2 * self.rank + 1 + 2 * routers) * width + self.rank for width in widths)
        selector = (
            plan.tasks * autoencoder_bytes(plan.width)
            + 4 * self.online * max(plan.samples) * plan.width
        )
        return 4 * self.experts * numbers + self.task_routers * selector

    def build(self, backbone: nn.Module) -> MixtureClassifier:
        def make_experts(width: int) -> Experts:
            return Experts(width, self.experts, self.top_k, self.rank, self.dropout)

        selector = Selector(self.selector_threshold) if self.task_routers else None
        return MixtureClassifier(backbone, make_experts, selector, self._extractor)

    def begin(self, strategy: Strategy) -> None:
        for mixture in self.model.mixtures() if self.task_routers and self.task.number else ():
            mixture.add_router()
        self.resume(strategy)

    def resume(self, strategy: Strategy) -> None:
        model = self.model
        model.current = list(model.head.classes if model.contrasts_old else self.classes)
        for mixture in model.mixtures() if self.task_routers else ():
            mixture.start_counting()

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        super().before_forward(strategy)
        if self.task_routers and self.is_first_pass(strategy):
            images, context = self.step_images(strategy), self.training.context
            self.state.gathered.append(self.model.selector_features(images, context))

    def finish(self, strategy: Strategy) -> None:
        if self.model.selector is None or self.task.repeated:
            return
        for mixture in self.model.mixtures():
            mixture.freeze_most_used(self.frozen_per_task)
        self.model.selector.learn(features := torch.cat(self.state.gathered))
        if self.online:
            self.state.selector_inputs = features
