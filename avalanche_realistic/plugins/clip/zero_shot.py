"""Zero-shot CLIP, and what the methods that build on it share."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from avalanche_realistic.benchmarks.experiences import benchmark_of
from avalanche_realistic.models.backbones import clip
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.plugins.clip.text_classifier import TextClassifier
from avalanche_realistic.plugins.core.method import MethodPlugin


class TextPlugin(MethodPlugin):
    """A method that classifies by class names.

    :param class_names: Readable names, indexed by class id. Our benchmarks bring their own.
    :param template: The prompt, with ``{}`` for the name. By default, the paper's.
    :param tokenizer: For a model that does not use CLIP's own, from ``open_clip.get_tokenizer``.
    """

    paper_template = "a photo of a {}."

    def __init__(
        self,
        *,
        class_names: list[str] | dict[int, str] | None = None,
        template: str | None = None,
        tokenizer: Callable | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.class_names, self.tokenizer = class_names, tokenizer
        self.template = self.paper_template if template is None else template
        if "{}" not in self.template:
            raise ValueError(f"The template {self.template!r} needs {{}} for the class's name.")

    def check_backbone(self, backbone: nn.Module) -> None:
        clip.require_clip(backbone, type(self).__name__)

    def _name_classes(self, experience: Any) -> None:
        if self.model.head.named:
            return
        given = self.class_names
        if (
            given is None
            and (given := getattr(benchmark_of(experience), "class_names", None)) is None
        ):
            raise ValueError(
                f"{type(self).__name__} needs the classes' names, and this benchmark has none. "
                "Pass class_names=, indexed by class id."
            )
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        names = {int(label): str(name) for label, name in pairs}
        prompts = [self.template.replace("{}", name) for name in names.values()]
        backbone = self.model.backbone
        tokens = self.tokenizer(prompts) if self.tokenizer else clip.tokenize(backbone, prompts)
        self.model.head.name(names, tokens)

    def begin(self, strategy: Any) -> None:
        self._name_classes(strategy.experience)
        super().begin(strategy)

    def before_eval_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        super().before_eval_exp(strategy, **kwargs)
        self._name_classes(strategy.experience)


class ZeroShotPlugin(TextPlugin):
    """Plain CLIP (Radford et al., arXiv:2103.00020), choosing among the classes seen so far.

    It learns and stores nothing.

    >>> plugin = ZeroShotPlugin(template="a good photo of a {}.")
    """

    def build(self, backbone: nn.Module) -> Classifier:
        return TextClassifier(backbone)

    def takes_steps(self) -> bool:
        return False

    def finish(self, strategy: Any) -> None:
        if self.model.prepare.raw is None:
            next(self.batches(strategy))  # which decides whether the images are raw
