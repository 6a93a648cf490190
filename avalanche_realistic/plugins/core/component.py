"""What methods and add-ons have in common: declared state, and a size that a budget can set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from avalanche.core import SupervisedPlugin

from avalanche_realistic.state.declarations import Stateful
from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.sizing import Plan

Size = float | str


class Component(SupervisedPlugin):
    """The base class that methods and add-ons share.

    :ivar state: The place to declare what training keeps, but prediction does not need.
    :cvar state_class: The class of ``state``. A subclass of its own gives the values their types.
    :cvar size_option: The name of the argument that a memory budget sets, if there is one.
    """

    size_option: str | None = None
    state_class: type[Stateful] = Stateful
    supports_distributed = True  # attaching refuses where that is not so

    def __init__(self) -> None:
        super().__init__()
        self.state = self.state_class()

    def begin(self, strategy: Strategy) -> None:
        """Prepare for a new task. Parameters that are made here are trained."""

    def resume(self, strategy: Strategy) -> None:
        """Take up a task again, after it was finished or its checkpoint was loaded."""

    def finish(self, strategy: Strategy) -> None:
        """End the task. The model is in evaluation mode, and every row of its head can learn."""

    def sizes(self, plan: "Plan") -> Sequence[Size]:
        """Return the values that ``size_option`` can usefully take, in rising order of memory."""
        raise ValueError(f"{type(self).__name__} has a size_option, so it must define sizes(plan).")

    def resize(self, size: Size) -> None:
        """Set the option that ``size_option`` names to one of the :meth:`sizes`."""
        setattr(self, str(self.size_option), size)

    def planned_bytes(self, plan: "Plan") -> int:
        """Return the most bytes that this plugin will hold after any task."""
        raise NotImplementedError
