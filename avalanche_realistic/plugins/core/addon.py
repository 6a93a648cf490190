"""The base of plugins that go beside a method."""

from typing import TYPE_CHECKING

from torch import Tensor

from avalanche_realistic.plugins.core.component import Component
from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.method import MethodPlugin


class AddonPlugin(Component):
    """The base class of plugins that add something, such as replay, to a method.

    The method calls its add-ons, so their place in the list of plugins does not matter.

    :cvar needs_boundaries: Whether it must know where tasks begin and end.
    :ivar method: The method that it is attached to.
    """

    method: "MethodPlugin"
    needs_boundaries = True

    def attach_to(self, method: "MethodPlugin") -> None:
        """Join a method whose model has been built, or refuse if it does not suit."""
        self.method = method

    def penalty(self, strategy: Strategy) -> Tensor | None:
        """Return a term to add to the loss of the current step, or ``None``."""
        return None

    def before_training(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        if not any(hasattr(plugin, "addons") for plugin in strategy.plugins):
            raise ValueError(
                f"{type(self).__name__} is an add-on, and needs a method beside it. For plain "
                "training, that is FinetunePlugin()."
            )
