"""Which of Avalanche's hooks starts which part of a method's run."""

import inspect
from typing import TYPE_CHECKING, cast

from avalanche_realistic.evaluation.memory import watch
from avalanche_realistic.plugins.core.addon import AddonPlugin
from avalanche_realistic.plugins.core.attaching import attach
from avalanche_realistic.plugins.core.component import Component
from avalanche_realistic.plugins.core.stream import MethodStream
from avalanche_realistic.plugins.core.testing import Testing
from avalanche_realistic.plugins.core.training import Training
from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.method import MethodPlugin


class HookedMethod(Component):
    """The side of a method plugin that faces Avalanche.

    :ivar addons: The add-ons beside the method.
    :ivar stream: What the method has been told about its stream.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addons: list[AddonPlugin] = []
        self.state.stream = self.stream = MethodStream()
        self.training, self.testing = Training(self._method), Testing(self._method)

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Refuse an override that would switch off a part of the run without a word."""
        super().__init_subclass__(**kwargs)
        for name, override in vars(cls).items():
            if name.startswith(("before_", "after_")) and name in vars(HookedMethod):
                code = getattr(inspect.unwrap(override), "__code__", None)
                if code is not None and name not in code.co_names:
                    raise TypeError(
                        f"{cls.__name__}.{name} must call super().{name}(strategy, **kwargs), "
                        "which does a part of every method's work. Or override begin, penalty, "
                        "adjust_gradients or finish instead."
                    )

    @property
    def _method(self) -> "MethodPlugin":
        return cast("MethodPlugin", self)

    def attach(self, strategy: Strategy) -> None:
        """Make ``strategy.model`` the method's model, unless it already is."""
        attach(self._method, strategy)

    def before_training(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.attach(strategy)
        watch(strategy)
        self.training.workers = cast(int, kwargs.get("num_workers", 0))

    def after_train_dataset_adaptation(
        self, strategy: Strategy, *args: object, **kwargs: object
    ) -> None:
        self.training.start_experience(strategy)

    def before_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.start_steps(strategy)

    def before_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.take_batch(strategy)

    def after_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.take_output(strategy)

    def before_backward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.set_loss(strategy)

    def after_backward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.take_gradients(strategy)

    def after_training_epoch(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.end_epoch()

    def after_training_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.training.end_experience(strategy)

    def after_training(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        strategy.model.eval()

    def before_eval(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.attach(strategy)
        self.testing.start(strategy)

    def before_eval_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.testing.start_experience(strategy)

    def before_eval_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.testing.take_batch(strategy)

    def after_eval_forward(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.testing.take_output(strategy)

    def after_eval_exp(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.testing.end_experience()

    def after_eval(self, strategy: Strategy, *args: object, **kwargs: object) -> None:
        self.testing.end()
