"""A second strategy that gets only what the first one declares, as if from a checkpoint."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy

from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor, nn

from avalanche_realistic.evaluation.contents import KINDS, Role, attributes, declared_kinds, role_of
from avalanche_realistic.evaluation.holdings import Holdings, is_bystander
from avalanche_realistic.evaluation.memory import NOT_STATE, find_holdings
from avalanche_realistic.evaluation.places import MISSING, Place, package_of
from avalanche_realistic.state.declarations import Stateful

_STORED = {*KINDS} - {"other"}


class Twin:
    """A copy of an untrained strategy, with its own class attributes, globals and closures.

    :ivar strategy: The copy. Use it only within :meth:`active`.
    """

    def __init__(self, original: SupervisedTemplate) -> None:
        holdings = find_holdings(original).holdings
        self._original = original
        with warnings.catch_warnings(action="ignore"):  # about having no logger
            evaluator = EvaluationPlugin(loggers=[])
        # As deepcopy's memo: the twin's counterpart of each object, by the original's id.
        self._counterparts = _uncopied(holdings, original) | {id(original.evaluator): evaluator}
        memo = dict(self._counterparts)
        self.strategy = deepcopy(original, memo)
        self._plugins = list(zip(original.plugins, self.strategy.plugins, strict=True))
        self._variables: dict[tuple[int, str], tuple[Place, object]] = {}
        for address, place in holdings.places.items():
            value = place.get()
            with suppress(TypeError):  # methods in their wrappers, which hold no state themselves
                value = value if value is MISSING else deepcopy(value, memo)
            self._variables[address] = place, value
        self._classes = {
            place.holder: set(vars(place.holder))
            for place in holdings.places.values()
            if isinstance(place.holder, type)
        }

    @contextmanager
    def active(self) -> Iterator[SupervisedTemplate]:
        """Give the code's variables the twin's values, for the length of a block."""
        self._exchange()
        try:
            yield self.strategy
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for holder, keys in self._classes.items():
            for key in vars(holder).keys() - keys:  # class attributes that training has added
                place = Place(key, holder, key)
                self._variables.setdefault(place.address, (place, MISSING))
        for address, (place, value) in self._variables.items():
            self._variables[address] = place, place.get()
            place.set(value)

    def take_declared_state(self) -> None:
        """Load into the twin what the original declares now, with its clock and its optimizer."""
        source, target, memo = self._original, self.strategy, self._counterparts
        with self.active():
            target.train([])  # lets each method put its own model around the user's
        pairs = [(source, target), (source.optimizer, target.optimizer), *self._plugins]
        memo |= _uncopied(find_holdings(source).holdings, source)
        memo |= {id(own): other for own, other in pairs}
        self._load_module(source.model, target.model)
        for own, other in self._plugins:
            if own is not source.evaluator:
                self._load_attributes(own, other)
        self._load_attributes(source, target, skip=NOT_STATE)
        target.optimized_param_id = deepcopy(source.optimized_param_id, memo)
        for name in ("param_groups", "state") if source.optimizer else ():
            setattr(target.optimizer, name, deepcopy(getattr(source.optimizer, name), memo))

    def _load_module(self, source: nn.Module, target: nn.Module) -> None:
        if id(source) in self._counterparts:
            return
        self._counterparts[id(source)] = target
        if not isinstance(source, Stateful):  # Avalanche's growing heads load no state_dict
            self._load_attributes(source, target)
            return
        target.load_state_dict(deepcopy(source.state_dict()))
        for listing in (nn.Module.named_modules, nn.Module.named_parameters):
            others = dict(listing(target))
            self._counterparts |= {id(v): others[k] for k, v in listing(source) if k in others}

    def _load_attributes(self, source: object, target: object, skip: Iterable[str] = ()) -> None:
        declared, own, present = declared_kinds(source), attributes(source), attributes(target)
        for name, value in own.items():
            other = present.get(name)
            if name in skip or declared.get(name) == "cache":
                continue
            if (
                isinstance(value, nn.Module)
                and isinstance(other, nn.Module)
                and _fits(value, other)
            ):
                self._load_module(value, other)
            elif name in declared or self._is_stored(source, name, value):
                setattr(target, name, self._copy(value, other))
        for place, _ in list(self._variables.values()):
            is_inherited = place.holder in type(source).__mro__ and place.key not in own
            if is_inherited and declared.get(place.key, "cache") != "cache":
                self._variables[place.address] = place, self._copy(place.get(), None)

    def _copy(self, value: object, present: object) -> object:
        """A copy for the twin. A weight is overwritten in place, since others may refer to it."""
        if isinstance(value, nn.Parameter) and isinstance(present, nn.Parameter):
            present.data, present.requires_grad = value.detach().clone(), value.requires_grad
            return self._counterparts.setdefault(id(value), present)
        return deepcopy(value, self._counterparts)

    def _is_stored(self, holder: object, name: str, value: object) -> bool:
        """Whether an undeclared attribute has a storage kind by its nature, or is Avalanche's."""
        if isinstance(holder, nn.Module):
            if name in holder._parameters or name in holder._buffers or name in holder._modules:
                return True
            if name.startswith("_") and name in vars(nn.Identity()):  # its hooks
                return False
        if "avalanche" in (package_of(type(holder).__module__), package_of(type(value).__module__)):
            return True
        original = self._original
        holdings = Holdings(skip=[original, original.optimizer, *original.model.modules()])
        holdings.add(name, value)
        return any(kind in _STORED for _, kind in holdings.found)


def _fits(source: nn.Module, target: nn.Module) -> bool:
    """Whether this is the same module, and not a layer that training has put in its place."""
    is_layer = package_of(type(source).__module__) == "torch"
    return type(source) is type(target) and (
        not is_layer or source.extra_repr() == target.extra_repr()
    )


def _uncopied(holdings: Holdings, strategy: SupervisedTemplate) -> dict[int, object]:
    """What the twin shares with the original: the user's data, and all that cannot be copied."""
    shared = {id(value): value for value in (*holdings.shared, *holdings.origins.values())}
    for value in holdings.visited.values():
        role = role_of(type(value))
        if role is Role.OPAQUE or (value is not strategy and is_bystander(value)):
            shared[id(value)] = value
        elif role in (Role.OBJECT, Role.WRAPPER):
            try:
                value.__reduce_ex__(4)
            except (TypeError, RuntimeError, NotImplementedError):  # such as open files and locks
                shared[id(value)] = value
        elif isinstance(value, Tensor) and value.grad_fn is not None:
            shared[id(value)] = value.detach().clone()
    shared.pop(id(strategy.evaluator), None)
    return shared
