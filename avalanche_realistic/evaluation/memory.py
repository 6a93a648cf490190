"""What a strategy holds at an experience boundary, in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from avalanche_realistic.evaluation.contents import KINDS, attributes, declared_kinds
from avalanche_realistic.evaluation.holdings import Constants, Holdings
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.evaluation.places import UserCode
from avalanche_realistic.evaluation.table import Table
from avalanche_realistic.models.classifier import Classifier

MB = 10**6

# The strategy's handles on the stream and on the step in progress, and the parts named below.
NOT_STATE = {
    *("experience", "adapted_dataset", "dataloader", "mbatch", "mb_output", "loss"),
    *("_eval_streams", "current_eval_stream", "optimized_param_id"),
    *("model", "plugins", "optimizer"),
}


class _Untrained(NamedTuple):
    """What a strategy held before any training."""

    versions: WeakTensorKeyDictionary  # of the backbone's tensors: how often each was written to
    constants: Constants


_UNTRAINED: WeakKeyDictionary[SupervisedTemplate, _Untrained] = WeakKeyDictionary()


class Item(NamedTuple):
    """One line of a report: where something is held, its storage kind and its size."""

    name: str
    kind: str
    nbytes: int


@dataclass(frozen=True)
class MemoryReport:
    """Lists what a learner holds in memory. :func:`measure_memory` returns one.

    :ivar items: All that counts towards a budget, which is trained parameters and stored state.
    :ivar caches: What is held only to save time. It is listed, but does not count.
    :ivar backbone_bytes: The size of the backbone in use, whether it is frozen (and free) or not.
    :ivar extra_bytes: The size of all that counts, apart from that backbone.
    """

    items: list[Item]
    caches: list[Item]
    backbone_bytes: int
    extra_bytes: int

    @property
    def total_bytes(self) -> int:
        """The size of all that counts towards a budget, in bytes."""
        return sum(item.nbytes for item in self.items)

    @property
    def total_mb(self) -> float:
        """The size of all that counts towards a budget, in MB of 10⁶ bytes."""
        return self.total_bytes / MB

    @property
    def by_kind(self) -> dict[str, int]:
        """The bytes that count for each kind of storage, such as ``image`` and ``feature``."""
        return {k: sum(item.nbytes for item in self.items if item.kind == k) for k in KINDS}

    def table(self) -> Table:
        """Return the items and the caches as a table, for printing or logging."""
        rows = [[i.name, i.kind, i.nbytes / MB] for i in (*self.items, *self.caches)]
        return Table(["item", "kind", "MB"], rows)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, object]:
        """Return the report as plain values, as ``result.json`` holds it."""
        return {
            "total_bytes": self.total_bytes,
            "by_kind": self.by_kind,
            "backbone_bytes": self.backbone_bytes,
            "extra_bytes": self.extra_bytes,
            "items": [item._asdict() for item in self.items],
            "caches": [item._asdict() for item in self.caches],
        }


def _backbone(model: nn.Module) -> nn.Module:
    return model.backbone if isinstance(model, Classifier) else model


def watch(strategy: SupervisedTemplate) -> None:
    """Note the untrained model and its code's constants. What changes later is never free."""
    if strategy not in _UNTRAINED:
        model = _backbone(strategy.model)
        versions = {t: t._version for t in (*model.parameters(), *model.buffers())}
        constants = find_holdings(strategy).holdings.as_constants()
        _UNTRAINED[strategy] = _Untrained(WeakTensorKeyDictionary(versions), constants)


def _backbone_tensors(
    module: nn.Module, parents: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[Tensor, bool]]:
    """Each undeclared parameter and buffer, and whether it belongs to a frozen part."""
    declared, path = declared_kinds(module), (module, *parents)
    for name, parameter in module._parameters.items():
        if parameter is not None and name not in declared:
            yield parameter, not parameter.requires_grad
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in declared:
            drifts = module.training and getattr(module, "track_running_stats", False)
            yield buffer, not drifts and _is_frozen(path)
    for name, child in module._modules.items():
        if child is not None and name not in declared:
            yield from _backbone_tensors(child, path)


def _is_frozen(path: tuple[nn.Module, ...]) -> bool:
    """Whether no weight learns in the first of these modules that has weights."""
    for module in path:
        if next(module.parameters(), None) is not None:
            return not any(parameter.requires_grad for parameter in module.parameters())
    return False


class Found(NamedTuple):
    """All that a strategy holds, with its backbone's size and the charged part of that."""

    holdings: Holdings
    backbone_bytes: int
    charged_backbone: int


def find_holdings(strategy: SupervisedTemplate) -> Found:
    """Search a strategy's model, its plugins, itself and the user's code behind them."""
    model, untrained = strategy.model, _UNTRAINED.get(strategy)
    kinds = {EvaluationPlugin, Clock, PeriodicEval, Observer}
    bystanders = [p for p in strategy.plugins if kinds.intersection(type(p).__mro__)]
    holdings = Holdings(
        skip=[strategy, *bystanders],
        code=UserCode([strategy, *strategy.plugins]),
        constants=untrained.constants if untrained else None,
    )
    for tensor, frozen in _backbone_tensors(_backbone(model)):
        if frozen and (untrained is None or untrained.versions.get(tensor) == tensor._version):
            holdings.add("backbone", tensor, "free")
        else:
            part = "weights" if isinstance(tensor, nn.Parameter) else "buffers"
            holdings.add(f"backbone {part}", tensor, "parameter")
    backbone_bytes = sum(holdings.found.values())
    charged_backbone = backbone_bytes - holdings.found.pop(("backbone", "free"), 0)

    holdings.add_live_model(model)
    for plugin in strategy.plugins:
        holdings.add(type(plugin).__name__, plugin)
    declared = declared_kinds(strategy)
    for name, value in attributes(strategy).items():
        if declared.get(name) == "bookkeeping":
            holdings.add_bookkeeping(f"strategy.{name}", value)
        elif name not in NOT_STATE:
            holdings.add(f"strategy.{name}", value, declared.get(name))
    holdings.add("strategy", type(strategy))
    holdings.add("optimizer state", list(getattr(strategy.optimizer, "state", {}).values()))
    holdings.add("gradients", [parameter.grad for parameter in model.parameters()], "cache")
    holdings.finish()
    return Found(holdings, backbone_bytes, charged_backbone)


def measure_memory(strategy: SupervisedTemplate) -> MemoryReport:
    """Count the bytes that any Avalanche strategy holds in its model, its plugins and itself.

    Trained parameters and stored state count, and a frozen backbone is free. ``docs/memory.md`` has
    the whole rule.
    """
    holdings, backbone_bytes, charged_backbone = find_holdings(strategy)
    found = [Item(name, kind, size) for (name, kind), size in holdings.found.items()]
    items = [item for item in found if item.kind in KINDS]
    extra = sum(item.nbytes for item in items) - charged_backbone
    return MemoryReport(items, [i for i in found if i.kind == "cache"], backbone_bytes, extra)
