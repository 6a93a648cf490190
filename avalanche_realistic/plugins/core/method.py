"""What every method shares: attaching to the user's model, and keeping Avalanche in step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from os import PathLike
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import Naive
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn

from avalanche_realistic.benchmarks.batches import Batches, faster_loader, unsplit
from avalanche_realistic.benchmarks.experiences import benchmark_of, classes_of
from avalanche_realistic.messages import require_one_of
from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import input_spec
from avalanche_realistic.models.backbones import clip, vit
from avalanche_realistic.models.classifier import Classifier, Memo
from avalanche_realistic.models.execution import Execution
from avalanche_realistic.models.heads import MASKED, only_classes
from avalanche_realistic.models.norms import batch_norms, overriding
from avalanche_realistic.models.preprocess import Preprocess, Preprocessor, Transforms
from avalanche_realistic.plugins.core.sizing import Plan
from avalanche_realistic.state.cache import FeatureCache
from avalanche_realistic.state.declarations import Stateful


class MethodPlugin(SupervisedPlugin):
    """The base of all methods.

    On first use it puts the user's model inside a :class:`Classifier`, which becomes
    ``strategy.model``. A method overrides :meth:`build` and, as it needs them, :meth:`begin`,
    :meth:`penalty` (or :meth:`loss`) and :meth:`finish`. Optimizer state starts anew with each
    experience.

    :param preprocess: ``"raw"`` images lie in [0, 1], and are normalised and augmented here.
        ``"prepared"`` ones are only resized. ``"auto"`` decides on the first training batch.
        A function prepares each batch itself.
    :param transforms: How raw images are treated. By default, as in the method's paper.
    :param task_aware: Tell the method each test image's task. Our benchmarks say so themselves.
    :param cache: A folder for frozen features, shared between runs. By default they stay in memory.
    :param execution: Mixed precision, compiling and gradient checkpointing. By default none.
    :ivar state: Declares what training keeps between experiences but prediction does not need.
    """

    model: Any = None
    supports_distributed = True  # attach() refuses where that is not so
    paper_transforms = Transforms()
    masks_other_tasks = True  # whether the training loss sees only the current classes
    size_option: str | None = None  # the argument that a memory budget sets
    several_processes = False  # whether one run can span them
    in_progress: tuple[str, ...] = ()  # attributes that steps build up, for resuming between epochs
    storage_kinds = dict.fromkeys(("classes", "old_classes", "_eval_classes"), "bookkeeping")

    def __init__(
        self,
        *,
        preprocess: Preprocess = "auto",
        transforms: Transforms | None = None,
        task_aware: bool = False,
        cache: str | PathLike | None = None,
        execution: Execution | None = None,
    ) -> None:
        super().__init__()
        if not callable(preprocess):
            require_one_of("preprocess", preprocess, ("auto", "raw", "prepared"))
        self.preprocess = preprocess
        self.transforms = transforms or self.paper_transforms
        self.cache = FeatureCache(cache)
        self.task_aware, self.execution = task_aware, execution or Execution()
        self.state: Any = Stateful()
        self.state.note(trained=[])  # the experiences so far, by their places in the stream
        self.classes: list[int] = []  # of the current experience
        self.old_classes: list[int] = []  # of those before it
        self.memo = Memo(self.cache, shared=True)
        self._workers = 0
        self._norms = ExitStack()

    def check_backbone(self, backbone: nn.Module) -> None:
        """Refuse a backbone that cannot work, saying what was found and what works."""

    def build(self, backbone: nn.Module) -> Classifier:
        """The method's model around the user's."""
        raise NotImplementedError

    def begin(self, strategy: Any) -> None:
        """Prepare for ``self.classes``. Parameters made here are trained."""
        self.model.head.open(self.classes)

    def takes_steps(self) -> bool:
        """Whether the current experience is trained by gradient steps."""
        return True

    def penalty(self, strategy: Any) -> Tensor | None:
        """A term to add to the loss of the current step."""
        return None

    def loss(self, strategy: Any) -> Tensor:
        """The loss of the current step, given the strategy's own."""
        penalty = self.penalty(strategy)
        return strategy.loss if penalty is None else strategy.loss + penalty

    def finish(self, strategy: Any) -> None:
        """End the experience. The model is in evaluation mode."""

    def sizes(self, plan: Plan) -> Sequence[float]:
        """The values that ``size_option`` can usefully take, in rising order of memory."""
        raise NotImplementedError

    def resize(self, size: Any) -> None:
        setattr(self, str(self.size_option), size)

    def planned_bytes(self, plan: Plan) -> int:
        """The most that the method will hold after any task, or 0 if it cannot tell."""
        return 0

    @property
    def leaks(self) -> list[str]:
        """The chosen options that let a prediction depend on more than its own image."""
        return []

    def attach(self, strategy: Any) -> None:
        """Make ``strategy.model`` the method's model, unless it already is."""
        if strategy.model is self.model:
            return
        name = type(self).__name__
        if self.model is not None:
            raise ValueError(f"This {name} belongs to another model. Make one for each strategy.")
        if sum(isinstance(plugin, MethodPlugin) for plugin in strategy.plugins) > 1:
            raise ValueError(f"{name} cannot share a strategy with a second method plugin.")
        if isinstance(strategy.model, Classifier):
            raise ValueError(f"{name} needs a plain backbone: pass this model's `.backbone`.")
        if parallel.processes() > 1 and not self.several_processes:
            raise ValueError(f"{name} runs in one process, but several were started.")
        backbone = strategy.model
        self.check_backbone(backbone)
        if self.execution.checkpointing and not clip.is_clip(backbone):
            vit.require_plain(backbone, "Gradient checkpointing")
        backbone.execution = self.execution
        model = self.build(backbone)
        spec = input_spec(backbone, model.as_pretrained)
        model.prepare = Preprocessor(spec, self.transforms, self.preprocess)
        is_wide = any(weight.dtype == torch.float64 for weight in backbone.parameters())
        for module in (model, self.state):
            module.to(strategy.device, torch.float64 if is_wide else None)
        strategy.model = self.model = model.train(strategy.is_training)

    def batches(self, strategy: Any, dataset: Any = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the current experience, in order, without the benchmark's augmentation."""
        dataset = strategy.experience.dataset.eval() if dataset is None else dataset
        options = {"batch_size": strategy.train_mb_size, "num_workers": self._workers}
        loader = Batches(dataset, strategy.device, generator=torch.Generator(), **options)
        for images, labels, *_ in loader:
            self.model.prepare.observe(images)
            yield images, labels.to(strategy.device, non_blocking=True)

    def frozen_features(self, strategy: Any, again: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """The features and labels of :meth:`batches`, cached, in chunks of about 1,000 rows.

        :param again: Whether this run may ask again. If not, only a cache on disk keeps them.
        """
        memo = Memo(self.cache if again or self.cache.path else None, shared=True)
        rows = ((self.model.frozen_features(x, memo), y) for x, y in self.batches(strategy))
        while chunk := list(islice(rows, max(1, 1024 // strategy.train_mb_size))):
            yield torch.cat([x for x, _ in chunk]), torch.cat([y for _, y in chunk])

    def norms_for(self, images: Tensor) -> ExitStack:
        """A single image has no batch statistics, so norms use their stored ones until the exit."""
        stack = ExitStack()
        for norm in batch_norms(self.model) if len(images) == 1 else ():
            stack.enter_context(overriding(vars(norm), training=False))
        return stack

    def log(self, strategy: Any, name: str, value: float) -> None:
        """Send a figure about the current experience to the strategy's loggers."""
        step = len(self.state.trained)
        strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))

    def sync_optimizer(self, strategy: Any) -> None:
        """Drop replaced parameters, and put new ones in the group with the highest learning rate.

        Avalanche would guess a group from the parameter's name, and fail.
        """
        named = dict(self.model.named_parameters())
        gone = set((strategy.optimized_param_id or {}).values()) - set(named.values())
        groups = strategy.optimizer.param_groups
        for group in groups:
            group["params"][:] = [p for p in group["params"] if p not in gone]
            group.pop("param_names", None)  # they would no longer line up
        present = {p for group in groups for p in group["params"]}
        fastest = max(groups, key=lambda group: group["lr"])
        fastest["params"] += [p for p in named.values() if p not in present]
        strategy.optimized_param_id = named

    def _choose_loader(self, strategy: Any, hook: str, mixed: bool = False) -> None:
        """Only Naive's own loader is replaced, not one that an earlier plugin may have set."""
        earlier = strategy.plugins[: strategy.plugins.index(self)]
        default = getattr(SupervisedPlugin, hook)
        if type(strategy) is Naive and all(
            getattr(type(p), hook, None) is default for p in earlier
        ):
            loader, dataset = strategy.dataloader, strategy.adapted_dataset
            strategy.dataloader = unsplit(faster_loader(loader, dataset, strategy.device, mixed))

    # Avalanche's hooks

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.attach(strategy)
        self._workers = kwargs.get("num_workers", 0)

    def after_train_dataset_adaptation(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.classes = classes_of(strategy.experience)
        if not self.classes or self.classes[0] < 0:
            raise ValueError(f"An experience needs class ids from 0 up, but has {self.classes}.")
        self.old_classes = list(self.model.head.classes)
        self.state.trained.append(strategy.experience.logging().current_experience)
        self.begin(strategy)
        self.model.train()
        self.sync_optimizer(strategy)
        self.memo = Memo(self.cache, shared=True)

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._choose_loader(strategy, "before_training_exp")
        if not self.takes_steps():
            strategy.stop_training()

    def before_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        parallel.require_whole_batches(strategy.dataloader)
        self.model.prepare.observe(strategy.mb_x)
        self.model.memo = self.memo
        self._norms = self.norms_for(strategy.mb_x)

    def after_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._norms.close()
        if self.masks_other_tasks:  # the labels of replayed samples stay in play
            strategy.mb_output = only_classes(strategy.mb_output, self.classes, strategy.mb_y)

    def before_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        strategy.loss = self.loss(strategy).reshape(1)

    def after_backward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        parallel.average_gradients(self.model.parameters())

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.memo = Memo(self.cache, shared=True)
        self.model.eval()
        self.finish(strategy)
        self.model.zero_grad()
        self.sync_optimizer(strategy)
        strategy.optimizer.state.clear()
        if type(self).finish is not MethodPlugin.finish:  # the last epoch's scores are outdated
            for plugin in strategy.plugins:
                if isinstance(plugin, PeriodicEval):
                    plugin.do_final = plugin.eval_every > -1

    def after_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.model.eval()

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.attach(strategy)
        self.memo = Memo(self.cache, shared=True)

    def before_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # Where batch mates matter, they are the papers': images of all of the task's classes.
        self._choose_loader(strategy, "before_eval_exp", mixed=bool(self.leaks))
        self._eval_classes = classes_of(strategy.experience)
        self._aware = self.task_aware or getattr(
            benchmark_of(strategy.experience), "task_aware", False
        )
        places = {task: place for place, task in enumerate(self.state.trained)}
        task = strategy.experience.logging().current_experience
        self.memo.task = places.get(task) if self._aware else None

    def before_eval_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        parallel.require_whole_batches(strategy.dataloader)
        self.model.memo = self.memo

    def after_eval_forward(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # The criterion needs a column for every label, learned or not.
        short = self._eval_classes[-1] + 1 - strategy.mb_output.shape[1]
        strategy.mb_output = F.pad(strategy.mb_output, (0, max(short, 0)), value=MASKED)
        if self._aware:
            strategy.mb_output = only_classes(strategy.mb_output, self._eval_classes)

    def after_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self.memo = Memo(self.cache, shared=True)


def method_of(strategy: Any) -> MethodPlugin:
    """The strategy's method plugin, attached."""
    for plugin in strategy.plugins:
        if isinstance(plugin, MethodPlugin):
            plugin.attach(strategy)
            return plugin
    raise ValueError("The strategy has no method plugin of avalanche_realistic.")
