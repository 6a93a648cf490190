"""Plugins that measure a strategy, and are no part of what they measure."""

from collections.abc import Iterable, Mapping

from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue

from avalanche_realistic.strategy import Strategy


def retract(strategy: Strategy, names: Iterable[str]) -> None:
    """Take outdated metrics out of what ``train`` and ``eval`` return, which keeps old values."""
    for name in names:
        strategy.evaluator.last_metric_results.pop(name, None)


class Observer(SupervisedPlugin):
    """Moves behind the strategy's other plugins, so that it sees what they have done."""

    supports_distributed = True

    def before_training(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        # The list is replaced, not changed, because Avalanche is looping over it.
        others = [plugin for plugin in strategy.plugins if plugin is not self]
        place = others.index(strategy.evaluator)
        strategy.plugins = [*others[:place], self, *others[place:]]

    def publish(self, strategy: Strategy, values: Mapping[str, object], step: int) -> None:
        """Send values to the strategy's loggers."""
        for name, value in values.items():
            strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))
