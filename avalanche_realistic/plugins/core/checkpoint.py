"""Saving a strategy between two experiences: its method, add-ons, metrics and clock."""

import warnings
from os import PathLike
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from avalanche_realistic.evaluation.metrics import ContinualMetrics
from avalanche_realistic.plugins.core.compatibility import upstream_name
from avalanche_realistic.plugins.core.method import MethodPlugin, method_of
from avalanche_realistic.plugins.core.migrations import (
    Checkpoint,
    from_version_1,
    from_version_2,
    from_version_3,
)
from avalanche_realistic.state import tensor_file
from avalanche_realistic.state.declarations import (
    GrowingModules,
    Stateful,
    load_task_state,
    task_state,
)
from avalanche_realistic.strategy import Strategy

_BACKBONE = "model.backbone."


def _learner(strategy: Strategy, method: MethodPlugin) -> nn.ModuleDict:
    """One module that holds the model and the declared state of every plugin."""
    learner = nn.ModuleDict({"model": method.model, "method": method.state})
    for plugin in strategy.plugins:
        if plugin is not method and isinstance(state := getattr(plugin, "state", None), Stateful):
            learner[type(plugin).__name__] = state
    return learner


def _metrics(strategy: Strategy) -> list[ContinualMetrics]:
    return [metric for metric in strategy.evaluator.metrics if isinstance(metric, ContinualMetrics)]


def _tensor_names(tensors: dict[str, Tensor]) -> set[str]:
    return {name for name in tensors if not name.endswith("._extra_state")}


def state_of(strategy: Strategy) -> Checkpoint:
    """Return all that :func:`save_state` writes. Of a frozen backbone, that is only a checksum."""
    method = method_of(strategy)
    learner = _learner(strategy, method)
    tensors, given = learner.state_dict(), method.training.backbone_weights
    tuned = {
        name
        for name, weight in learner.named_parameters(remove_duplicate=False)
        if weight.requires_grad or id(weight) not in given
    }
    frozen = [
        n for n in tensors if method.model.frozen and n.startswith(_BACKBONE) and n not in tuned
    ]
    return {
        "version": tensor_file.FORMAT_VERSION,
        "method": type(method).__name__,
        "backbone": tensor_file.checksum({name: tensors.pop(name) for name in frozen}),
        "clock": {name: v for name, v in vars(strategy.clock).items() if isinstance(v, int)},
        "tensors": tensors,
        "task state": task_state(learner),
        "metrics": [metric.state_dict() for metric in _metrics(strategy)],
    }


def restore(strategy: Strategy, state: Checkpoint, path: str | PathLike[str]) -> None:
    """Give a strategy the :func:`state_of` another. ``path`` is for error messages."""
    method = method_of(strategy)
    learner, unfit = (
        _learner(strategy, method),
        ValueError(
            f"{path} holds a {state['method']} that does not fit this {type(method).__name__}. "
            "Use the plugins, settings and backbone that it was saved with."
        ),
    )
    if state["method"] != type(method).__name__:
        raise unfit
    if "version" not in state:
        state = from_version_1(state, method.model)
    if state.get("version", 1) < 3:
        state = from_version_2(state, learner)
    if state.get("version", 1) < 4:
        state = from_version_3(state)
    for name, module in list(learner.named_modules()):
        if isinstance(module, GrowingModules):
            module.fit_to(state["tensors"], f"{name}.")
    held, saved = learner.state_dict(), _tensor_names(state["tensors"])
    frozen = {n for n in held.keys() - state["tensors"].keys() if n.startswith(_BACKBONE)}
    if _tensor_names(held) - frozen != saved:
        raise unfit
    if state["backbone"] != tensor_file.checksum({name: held[name] for name in frozen}):
        raise ValueError(f"{path} was learned on other backbone weights than this model has.")
    learner.load_state_dict(state["tensors"], strict=False)
    load_task_state(
        learner, tree_map_only(Tensor, lambda t: t.to(strategy.device), state["task state"])
    )
    vars(strategy.clock).update(state["clock"])
    for place, metric in enumerate(_metrics(strategy) if "metrics" in state else ()):
        if place < len(state["metrics"]):
            metric.load_state_dict(state["metrics"][place])
        else:
            metric.start_after(method.stream.tasks.records)
    strategy.evaluator.reset_last_metrics()


def save_state(strategy: Strategy, path: str | PathLike[str], extra: object = None) -> None:
    """Write what the strategy has learned and measured to a safetensors file.

    A frozen backbone is left out. The file is replaced in one step, so an interruption leaves the
    old one whole. This may be called after any experience, also between the online pieces of a
    task.

    :param extra: Plain values to store too. :func:`load_state` returns them.
    """
    for name in filter(None, map(upstream_name, strategy.plugins)):
        warnings.warn(
            f"The checkpoint lacks what Avalanche's {name} holds, so a run that goes on from it "
            "will differ. Our methods and add-ons, such as RehearsalPlugin, are saved whole.",
            stacklevel=2,
        )
    tensor_file.write(path, {**state_of(strategy), "extra": extra})


def load_state(strategy: Strategy, path: str | PathLike[str]) -> Any:
    """Load a file that :func:`save_state` wrote, and return the ``extra`` values in it.

    The strategy must have the same backbone and the same plugin settings as the one that was saved.
    """
    state = tensor_file.read(path)
    if "extra" not in state:
        raise ValueError(f"{path} was written between two epochs. Load state.safetensors instead.")
    restore(strategy, state, path)
    strategy.optimizer.state.clear()
    strategy.model.eval()
    return state["extra"]
