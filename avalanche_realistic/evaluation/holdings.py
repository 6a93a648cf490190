"""Finds every array that an object holds, whether or not anybody declared it."""

import array
import functools
import gc
import logging
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils.data import Dataset

from avalanche_realistic.evaluation.exemplars import image_bytes, stored_samples
from avalanche_realistic.messages import require_one_of
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.state.cache import FeatureCache

KINDS = ("image", "feature", "model", "parameter", "prompt", "other")

# What upstream's classes would declare as their ``storage_kinds``.
_UPSTREAM = {
    "GEMPlugin": {"memory_x": "image", "memory_y": "image", "memory_tid": "image"},
    "EWCPlugin": {"saved_params": "model", "importances": "model"},
    "MASPlugin": {"params": "model", "importance": "model"},
    "RWalkPlugin": dict.fromkeys(("exp_params", "exp_importance", "exp_scores"), "model"),
    "SynapticIntelligencePlugin": {"ewc_data": "model", "syn_data": "model"},
    "_ICaRLPlugin": {"x_memory": "image", "y_memory": "image", "class_means": "feature"},
}
_OPAQUE = (str, type, types.ModuleType, logging.Logger, BaseLogger, CLScenario, CLStream)
_NUMBERS = (int, float, complex)
_LONGEST_FREE_LIST = 64  # shorter lists of Python numbers are settings, not stored data


def storage_key(tensor: Tensor) -> tuple[Any, int]:
    storage = tensor.untyped_storage()
    return tensor.device.type, storage.data_ptr() or storage._cdata


class Holdings:
    """Walks objects and adds up their bytes by name and kind, counting each storage once.

    :param skip: Objects that are not entered.
    """

    def __init__(self, skip: Iterable[object] = ()) -> None:
        self.found: dict[tuple[str, str], int] = {}
        self._visited = {id(value): value for value in skip}  # held, so that no id is reused
        self.counted: set[Any] = set()
        self.tensors: list[tuple[str, Tensor]] = []  # all that is not cache
        self._live: set[int] = set()

    def add(self, name: str, value: object, kind: str | None = None) -> None:
        """Count all that ``value`` holds. A kind that is set applies to everything below it."""
        pending: list[tuple[str, Any, str | None, bool]] = [(name, value, kind, True)]
        while pending:
            name, value, kind, named = pending.pop()
            if value is None or isinstance(value, _NUMBERS + _OPAQUE) or id(value) in self._visited:
                continue
            self._visited[id(value)] = value
            if (measured := self._measure(value)) is not None:
                self._record(name, kind or measured[1], measured[0])
                if isinstance(value, Tensor) and value.layout == torch.strided and kind != "cache":
                    self.tensors.append((name, value))
                continue
            is_module = isinstance(value, nn.Module) and id(value) not in self._live
            if kind is None and is_module and _is_network(value):
                kind, named = "model", False
            items = list(_items(value))
            numbers = sum(isinstance(item, _NUMBERS) for item in items)
            if numbers > _LONGEST_FREE_LIST or (numbers and not named and _is_row(value, numbers)):
                self._record(name, kind or "other", 8 * numbers)
            pending += [(name, item, kind, False) for item in reversed(items)]
            declared = declared_kinds(value)
            for attribute, item in reversed(list(attributes(value))):
                own = declared.get(attribute)
                if own != "bookkeeping":
                    inner = f"{name}.{attribute}" if named else name
                    if (
                        kind == "model"
                        and own is None
                        and attribute in getattr(value, "_buffers", ())
                    ):
                        inner = f"{inner} buffers"
                    inherits = own is None or (kind == "model" and own != "cache")
                    pending.append((inner, item, kind if inherits else own, named and own is None))

    def add_live_model(self, model: nn.Module) -> None:
        """Count the model in use. Any other network that is found is a stored one."""
        self._live = {id(module) for module in model.modules()}
        self.add("model", model)

    def _record(self, name: str, kind: str, size: int) -> None:
        if size:
            self.found[name, kind] = self.found.get((name, kind), 0) + size

    def _once(self, key: object, size: int) -> int:
        is_new = key not in self.counted
        self.counted.add(key)
        return size if is_new else 0

    def _measure(self, value: Any) -> tuple[int, str] | None:
        """The new bytes and the natural kind of a value that holds data directly."""
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                sparse = value.detach().to_sparse().coalesce()
                return sparse.indices().nbytes + sparse.values().nbytes, "other"
            size = self._once(storage_key(value), value.untyped_storage().nbytes())
            return size, "parameter" if isinstance(value, nn.Parameter) else "other"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            while isinstance(value.base, np.ndarray):
                value = value.base
            if isinstance(value.base, Tensor):
                return self._measure(value.base)
            return self._once(("cpu", value.ctypes.data), value.nbytes), "other"
        if isinstance(value, bytes | bytearray | array.array | np.generic):
            return memoryview(value).nbytes, "other"  # type: ignore[arg-type]
        if isinstance(value, Image):
            return image_bytes(value), "image"
        if isinstance(value, CLExperience):
            return self._measure(getattr(value, "dataset", None))
        if isinstance(value, AvalancheDataset | Dataset) and hasattr(value, "__len__"):
            return sum(stored_samples(value, self.counted)), "image"
        if isinstance(value, FeatureCache):
            return value.nbytes, "cache"
        return None


def _is_network(module: nn.Module) -> bool:
    """Whether the module is a model, and not a container of declared state."""
    return isinstance(module, Classifier) or not declared_kinds(module)


def _is_row(value: Any, numbers: int) -> bool:
    """Whether this is a list of floats inside another container: one row of a stored table."""
    return isinstance(value, list) and numbers > 1 and isinstance(value[0], float)


def declared_kinds(value: object) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for cls in type(value).__mro__:
        if cls.__module__.startswith("avalanche."):
            kinds |= _UPSTREAM.get(cls.__name__, {})
    own = getattr(value, "__dict__", {}).get("storage_kinds", {})
    kinds |= getattr(type(value), "storage_kinds", {}) | own
    for kind in kinds.values():
        require_one_of("storage kind", kind, (*KINDS, "cache", "bookkeeping"))
    return kinds


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return [*value.values(), *(key for key in value if not isinstance(key, _NUMBERS))]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        return gc.get_referents(*value.__closure__ or ())
    return ()


def attributes(value: Any) -> Iterator[tuple[str, Any]]:
    """An object's own attributes; for a module, its parameters, buffers and children too."""
    for name, item in getattr(value, "__dict__", {}).items():
        if isinstance(value, nn.Module) and name in ("_parameters", "_buffers", "_modules"):
            yield from item.items()
        else:
            yield name, item
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                yield name, getattr(value, name, None)
