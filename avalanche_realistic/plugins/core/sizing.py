"""Fitting a method to a memory budget, for the whole of a stream."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from torch import nn

from avalanche_realistic.benchmarks.experiences import classes_of
from avalanche_realistic.models.backbone import feature_width, own_head


def module_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@dataclass(frozen=True)
class Plan:
    """What a method may know in advance in order to size itself. Sizes assume float32.

    :param samples: The training images of each task.
    :param exemplar: The bytes of one stored image with its label.
    """

    backbone: Any
    classes: int
    samples: list[int]
    exemplar: int
    shares_classes: bool

    @property
    def tasks(self) -> int:
        return len(self.samples)

    @property
    def width(self) -> int:
        return feature_width(self.backbone)

    @property
    def head(self) -> int:
        """A linear head with a bias."""
        return 4 * self.classes * (self.width + 1)

    @property
    def copy(self) -> int:
        """A copy of the backbone."""
        return module_bytes(self.backbone)

    @property
    def trained(self) -> int:
        """The backbone when it learns: all but its frozen weights and its unused classifier."""
        head = own_head(self.backbone)
        unused = set() if head is None else set(head.parameters())
        free = (w for w in self.backbone.parameters() if w in unused or not w.requires_grad)
        return self.copy - sum(weight.nbytes for weight in free)


def fit_to_budget(
    plugin: Any, backbone: nn.Module, benchmark: Any, budget_mb: float
) -> float | None:
    """Give a new method plugin the largest size that stays within the budget after every task.

    Returns that size, which is the value of the option ``plugin.size_option``, or ``None`` for a
    method without one. Raises an error with the method's minimum if even that is too much.

    >>> from avalanche_realistic.benchmarks import make_benchmark
    >>> from avalanche_realistic.models.nets import MLP
    >>> from avalanche_realistic.plugins import ERACEPlugin
    >>> fit_to_budget(ERACEPlugin(), MLP(), make_benchmark("digits"), budget_mb=0.5)
    726
    """
    if plugin.model is not None:
        raise ValueError("A method must be sized before its first experience.")
    stream = list(benchmark.train_stream)
    image = benchmark.test_stream[0].dataset.eval()[0][0]
    raw = (
        plugin.preprocess == "raw"
        or plugin.preprocess == "auto"
        and 0 <= image.min() <= image.max() <= 1
    )
    labels = [label for experience in stream for label in classes_of(experience)]
    classes = len(set(labels))
    exemplar = (image.numel() if raw else image.nbytes) + 4
    plan = Plan(
        backbone, classes, [len(t.dataset) for t in stream], exemplar, classes < len(labels)
    )
    plugin.check_backbone(backbone)

    def planned(size: float | None) -> int:
        if size is not None:
            plugin.resize(size)
        return plugin.planned_bytes(plan)

    sizes = plugin.sizes(plan) if plugin.size_option else [None]
    if not (fitting := bisect_right(sizes, budget_mb * 1e6, key=planned)):
        raise ValueError(
            f"{type(plugin).__name__} cannot fit {budget_mb:g} MB: on this backbone and stream it "
            f"needs at least {planned(sizes[0]) / 1e6:.6g} MB."
        )
    planned(sizes[fitting - 1])
    return sizes[fitting - 1]
