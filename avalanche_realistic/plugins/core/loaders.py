"""Choosing the loader of an experience."""

from avalanche.core import BasePlugin, SupervisedPlugin
from avalanche.training import Naive

from avalanche_realistic.benchmarks.batches import faster_loader, unsplit
from avalanche_realistic.strategy import Strategy


def speed_up_loader(strategy: Strategy, plugin: BasePlugin, hook: str, mixed: bool = False) -> None:
    """Replace Naive's own loader by a faster one, but not one that an earlier plugin may have set.

    :param hook: The hook in which ``plugin`` is calling.
    :param mixed: Whether batches must mix the classes.
    """
    earlier = strategy.plugins[: strategy.plugins.index(plugin)]
    default = getattr(SupervisedPlugin, hook)
    if type(strategy) is Naive and all(getattr(type(p), hook, None) is default for p in earlier):
        loader, dataset = strategy.dataloader, strategy.adapted_dataset
        strategy.dataloader = unsplit(faster_loader(loader, dataset, strategy.device, mixed))
