"""Which of Avalanche's own plugins and models work beside ours. The others are refused by name."""

from collections import Counter
from typing import TYPE_CHECKING

from avalanche.models import DynamicModule
from torch import nn

from avalanche_realistic.plugins.core.addon import AddonPlugin
from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.method import MethodPlugin

_BESIDE_ALL = ("Clock", "EvaluationPlugin", "EarlyStoppingPlugin", "LRSchedulerPlugin")
_REPLAY = "ReplayPlugin"
# These take the model for an ordinary network, all of whose weights and classes learn.
_BESIDE_FINETUNING = tuple(f"{name}Plugin" for name in "AGEM EWC GEM LwF MAS MIR RWalk".split())


def upstream_name(plugin: object) -> str | None:
    """Return the name of the Avalanche method that the plugin is or extends, if there is one."""
    for kind in type(plugin).__mro__:
        home = kind.__module__
        if home.startswith("avalanche.training.plugins.") and not home.endswith("strategy_plugin"):
            return None if kind.__name__ in _BESIDE_ALL else kind.__name__
    return None


def has_upstream_replay(strategy: Strategy) -> bool:
    """Tell whether Avalanche's ``ReplayPlugin`` mixes old images into the batches."""
    return any(upstream_name(plugin) == _REPLAY for plugin in strategy.plugins)


def has_second_method(strategy: Strategy) -> bool:
    """Tell whether the strategy has more than one of our methods."""
    return sum(hasattr(plugin, "addons") for plugin in strategy.plugins) > 1


def require_replay_suits(method: "MethodPlugin", replay: str) -> None:
    """Refuse a replay plugin, by that name, beside a method that it would not help."""
    if not method.suits_replay:
        raise ValueError(
            f"{replay} cannot go beside {type(method).__name__}, which takes no gradient steps, "
            f"replays by itself or keeps old tasks apart. Remove {replay}."
        )


def check_plugins(method: "MethodPlugin", strategy: Strategy) -> None:
    """Refuse the plugins that would crash the method, or silently do nothing beside it."""
    name = type(method).__name__
    if has_second_method(strategy):
        raise ValueError(f"{name} cannot share a strategy with a second method plugin.")
    addons = Counter(type(p).__name__ for p in strategy.plugins if isinstance(p, AddonPlugin))
    for addon, count in addons.items():
        if count > 1:
            raise ValueError(f"A strategy takes one {addon}, but this has {count}.")
    for other in filter(None, map(upstream_name, strategy.plugins)):
        if other == _REPLAY:
            require_replay_suits(method, f"Avalanche's {other}")
        elif other not in _BESIDE_FINETUNING or not getattr(method, "is_plain_training", False):
            beside = "FinetunePlugin(), or " * (other in _BESIDE_FINETUNING)
            raise ValueError(
                f"Avalanche's {other} does not work beside {name}, whose head grows and whose "
                f"model has its own structure. Use it with {beside}no method plugin of ours."
            )


def check_model(method: str, model: nn.Module) -> None:
    """Refuse Avalanche's growing and multi-task heads, which would change the backbone."""
    for path, part in model.named_modules():
        if isinstance(part, DynamicModule):
            found = f"has a {type(part).__name__} at {path!r}" if path else "adapts to each task"
            raise ValueError(
                f"{method} brings its own growing head, but {type(model).__name__} {found}. Pass "
                "a model that ends in a plain Linear layer, or in none. For a head for each task, "
                "pass task_aware=True."
            )
