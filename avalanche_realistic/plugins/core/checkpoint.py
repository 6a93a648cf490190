"""A method's state at an experience boundary."""

from os import PathLike
from typing import Any

from torch import Tensor, nn

from avalanche_realistic.plugins.core.method import MethodPlugin, method_of
from avalanche_realistic.state import tensor_file


def _parts(plugin: MethodPlugin) -> tuple[nn.Module, dict[str, Tensor], str]:
    """The module that holds it all, its tensors to store, and a checksum of a frozen backbone."""
    whole = nn.ModuleDict({"model": plugin.model, "method": plugin.state})
    tensors = whole.state_dict()
    names = [n for n in tensors if plugin.model.frozen and n.startswith("model.backbone.")]
    return whole, tensors, tensor_file.checksum({name: tensors.pop(name) for name in names})


def state_of(strategy: Any) -> dict[str, Any]:
    plugin = method_of(strategy)
    _, tensors, backbone = _parts(plugin)
    clock = {name: value for name, value in vars(strategy.clock).items() if isinstance(value, int)}
    return {
        "method": type(plugin).__name__,
        "backbone": backbone,
        "clock": clock,
        "tensors": tensors,
    }


def restore(strategy: Any, state: dict[str, Any], path: str | PathLike[str]) -> None:
    plugin = method_of(strategy)
    whole, held, backbone = _parts(plugin)
    if state["method"] != type(plugin).__name__ or held.keys() != state["tensors"].keys():
        raise ValueError(
            f"{path} holds a {state['method']} that does not fit this {type(plugin).__name__}. "
            "Use the plugin, settings and backbone that it was saved with."
        )
    if state["backbone"] != backbone:
        raise ValueError(f"{path} was learned on other backbone weights than this model has.")
    whole.load_state_dict(state["tensors"], strict=False)
    vars(strategy.clock).update(state["clock"])


def save_state(strategy: Any, path: str | PathLike[str], extra: Any = None) -> None:
    """Write what the strategy's method has learned, atomically. A frozen backbone is left out.

    :param extra: Plain values to store too. :func:`load_state` returns them.
    """
    tensor_file.write(path, {**state_of(strategy), "extra": extra})


def load_state(strategy: Any, path: str | PathLike[str]) -> Any:
    """Restore :func:`save_state` into a strategy with the same plugin settings and backbone."""
    state = tensor_file.read(path)
    restore(strategy, state, path)
    strategy.model.eval()
    return state["extra"]
