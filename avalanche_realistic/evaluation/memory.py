"""What a strategy holds at an experience boundary, in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from avalanche_realistic.evaluation.holdings import KINDS, Holdings, attributes, declared_kinds
from avalanche_realistic.evaluation.observer import Observer
from avalanche_realistic.evaluation.table import Table
from avalanche_realistic.models.classifier import Classifier

MB = 10**6

# The strategy's handles on the stream and on the step in progress, and the parts named below.
_NOT_STATE = {
    *("experience", "adapted_dataset", "dataloader", "mbatch", "mb_output", "loss"),
    *("_eval_streams", "current_eval_stream", "optimized_param_id"),
    *("model", "plugins", "optimizer"),
}
# For each watched strategy, its model's tensors before any training, with their write counts.
_INITIAL: WeakKeyDictionary[Any, WeakTensorKeyDictionary] = WeakKeyDictionary()


class Item(NamedTuple):
    name: str
    kind: str
    nbytes: int


@dataclass(frozen=True)
class MemoryReport:
    """The memory of a learner.

    :ivar items: All that is charged: trained parameters and stored state.
    :ivar caches: What is held only to save time. It is listed, not charged.
    :ivar backbone_bytes: The live backbone, whether it is frozen (and free) or not.
    :ivar extra_bytes: All that is charged beyond the live backbone.
    """

    items: list[Item]
    caches: list[Item]
    backbone_bytes: int
    extra_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(item.nbytes for item in self.items)

    @property
    def total_mb(self) -> float:
        return self.total_bytes / MB

    @property
    def by_kind(self) -> dict[str, int]:
        return {k: sum(item.nbytes for item in self.items if item.kind == k) for k in KINDS}

    def table(self) -> Table:
        rows = [[i.name, i.kind, i.nbytes / MB] for i in (*self.items, *self.caches)]
        return Table(["item", "kind", "MB"], rows)  # type: ignore[arg-type]

    def as_dict(self) -> dict[str, Any]:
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


def watch(strategy: Any) -> None:
    """Note the untrained model, so that tensors added or changed later are never free."""
    if strategy not in _INITIAL:
        model = _backbone(strategy.model)
        tensors = (*model.parameters(), *model.buffers())
        _INITIAL[strategy] = WeakTensorKeyDictionary({t: t._version for t in tensors})


def _backbone_tensors(module: nn.Module, frozen: bool = False) -> Iterator[tuple[Tensor, bool]]:
    """Each undeclared parameter and buffer, and whether it belongs to a frozen part."""
    declared = declared_kinds(module)
    if parameters := list(module.parameters()):
        frozen = not any(parameter.requires_grad for parameter in parameters)
    for name, parameter in module.named_parameters(recurse=False):
        if name not in declared:
            yield parameter, not parameter.requires_grad
    drifts = module.training and getattr(module, "track_running_stats", False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in declared:
            yield buffer, frozen and not drifts
    for name, child in module.named_children():
        if name not in declared:
            yield from _backbone_tensors(child, frozen)


class Found(NamedTuple):
    holdings: Holdings
    backbone_bytes: int
    charged_backbone: int


def find_holdings(strategy: Any) -> Found:
    bystanders = (EvaluationPlugin, Clock, PeriodicEval, Observer)
    holdings = Holdings(
        skip=[strategy, *(p for p in strategy.plugins if isinstance(p, bystanders))]
    )
    model, initial = strategy.model, _INITIAL.get(strategy)

    for tensor, frozen in _backbone_tensors(_backbone(model)):
        if frozen and (initial is None or initial.get(tensor) == tensor._version):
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
    for name, value in attributes(strategy):
        if name not in _NOT_STATE:
            holdings.add(f"strategy.{name}", value, declared.get(name))
    holdings.add("optimizer state", list(getattr(strategy.optimizer, "state", {}).values()))
    holdings.add("gradients", [parameter.grad for parameter in model.parameters()], "cache")
    return Found(holdings, backbone_bytes, charged_backbone)


def measure_memory(strategy: Any) -> MemoryReport:
    """Count what any Avalanche strategy holds: in its model, its plugins and itself.

    ``docs/memory.md`` has the rule.
    """
    holdings, backbone_bytes, charged_backbone = find_holdings(strategy)
    found = [Item(name, kind, size) for (name, kind), size in holdings.found.items()]
    items = [item for item in found if item.kind in KINDS]
    extra = sum(item.nbytes for item in items) - charged_backbone
    return MemoryReport(items, [i for i in found if i.kind == "cache"], backbone_bytes, extra)
