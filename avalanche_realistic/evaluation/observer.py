"""Plugins that measure a strategy, and are no part of what they measure."""

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue


class Observer(SupervisedPlugin):
    """Moves behind the strategy's other plugins, so that it sees what they have done."""

    supports_distributed = True

    def before_training(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        # The list is replaced, not changed, because Avalanche is looping over it.
        others = [plugin for plugin in strategy.plugins if plugin is not self]
        place = others.index(strategy.evaluator)
        strategy.plugins = [*others[:place], self, *others[place:]]

    def publish(self, strategy: Any, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))
