"""Logging to Weights & Biases."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from avalanche.evaluation.metric_results import AlternativeValues, TensorImage
from avalanche.logging import BaseLogger
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from avalanche_realistic.evaluation.table import Table


class WandBLogger(BaseLogger):
    """Logs the strategy's settings, and every metric against the number of experiences trained.

    Each logger has a run of its own, which ends with :meth:`close` or with the program.

    :param project: The W&B project.
    :param config: Settings to record beside the strategy's own.
    :param options: Passed to ``wandb.init``, such as ``name``, ``dir`` or ``mode="offline"``.
    :ivar run: The W&B run.
    """

    def __init__(
        self,
        project: str = "avalanche-realistic",
        *,
        config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {"reinit": "create_new", **options}
        if "dir" in options:  # W&B's service may have started in another working directory
            options["dir"] = Path(options["dir"]).resolve()
        options |= {"project": project, "config": dict(config or {})}
        try:
            self.run = wandb.init(**options)
        except wandb.errors.CommError as error:
            if isinstance(error, wandb.errors.AuthenticationError):
                raise
            warnings.warn(f"W&B is out of reach ({error}). Logging offline.", stacklevel=2)
            options["mode"] = "offline"
            self.run = wandb.init(**options)
        self.run.define_metric("experience")
        self.run.define_metric("*", step_metric="experience")
        self._experience = 0
        self._described = False
        self._row: dict[str, Any] = {}

    def log_single_metric(self, name: str, value: Any, x_plot: int) -> None:
        if name in self._row:
            self._flush()
        if (converted := _loggable(value)) is not None:
            self._row[name] = converted

    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._flush()
        self._experience = strategy.clock.train_exp_counter + 1
        if not self._described:
            with _harmless():
                self.run.config.setdefaults(_describe(strategy))
            self._described = True

    def before_eval(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._experience = max(self._experience, strategy.clock.train_exp_counter)

    def _flush(self, *args: Any, **kwargs: Any) -> None:
        if self._row:
            with _harmless():
                self.run.log({"experience": self._experience, **self._row})
            self._row = {}

    after_training_epoch = after_training_exp = after_training = after_eval = _flush

    def close(self, failed: bool = False) -> None:
        """Finish the run."""
        self._flush()
        with _harmless():
            self.run.finish(exit_code=int(failed))


@contextmanager
def _harmless() -> Iterator[None]:
    """No failure of W&B, whose service raises errors of many kinds, may stop training."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"W&B failed, and training goes on: {error}", stacklevel=3)


def _loggable(value: Any) -> Any:
    if isinstance(value, AlternativeValues):
        value = value.best_supported_value(Image, Figure, TensorImage, Tensor, float, int)
    if isinstance(value, Table):
        return wandb.Table(columns=value.columns, data=value.rows)
    if isinstance(value, Image | Figure | TensorImage):
        return wandb.Image(value.image if isinstance(value, TensorImage) else value)
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.tolist()
    return value


def _describe(strategy: Any) -> dict[str, Any]:
    def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
        simple = (bool, int, float, str)
        return {k: v for k, v in settings.items() if isinstance(v, simple) and k[0] != "_"}

    own = strategy.plugins[: strategy.plugins.index(strategy.evaluator)]
    optimizer = strategy.optimizer
    return {
        "strategy": type(strategy).__name__,
        "train_mb_size": strategy.train_mb_size,
        "train_epochs": strategy.train_epochs,
        "eval_mb_size": strategy.eval_mb_size,
        "optimizer": {"name": type(optimizer).__name__, **plain(optimizer.param_groups[0])},
        "plugins": {type(plugin).__name__: plain(vars(plugin)) for plugin in own},
    }
