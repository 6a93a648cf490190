"""Logging to Weights & Biases."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from avalanche.evaluation.metric_results import AlternativeValues, TensorImage
from avalanche.logging import BaseLogger
from avalanche.training.templates import SupervisedTemplate
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from avalanche_realistic.evaluation.table import Table


class WandBLogger(BaseLogger):
    """Logs the strategy's settings, and every metric against the number of experiences trained.

    Anytime accuracy is plotted against the number of images seen.

    Each logger has a run of its own, which ends with :meth:`close` or with the program. Under a
    W&B sweep agent, or wherever ``WANDB_RUN_ID`` is set, all loggers share the run that was
    assigned, and one that the program has started itself is left open.

    :param project: The W&B project.
    :param config: Settings to record beside the strategy's own.
    :param options: Passed to ``wandb.init``, such as ``name``, ``dir`` or ``mode="offline"``.
    :ivar run: The W&B run.
    """

    def __init__(
        self,
        project: str = "avalanche-realistic",
        *,
        config: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        assigned = "WANDB_RUN_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ
        active = wandb.run if assigned else None
        self._joined = active is not None
        if assigned:
            options.pop("id", None)
        options = {"reinit": "return_previous" if assigned else "create_new", **options}
        if "dir" in options:  # W&B's service may have started in another working directory
            options["dir"] = Path(options["dir"]).resolve()
        options |= {"project": project, "config": dict(config or {})}
        self.run = active or _start(options)
        if self._joined:  # the values that the agent chose stay
            self.run.config.setdefaults(options["config"])
        self.run.define_metric("experience")
        self.run.define_metric("*", step_metric="experience")
        self._experience = 0
        self._described = False
        self._row: dict[str, object] = {}

    def log_single_metric(self, name: str, value: object, x_plot: int) -> None:
        if name.startswith("anytime_"):  # their step is the number of images seen
            with _harmless():
                self.run.define_metric(name, step_metric="images")
                self.run.log({"images": x_plot, name: value})
            return
        if name in self._row:
            self._flush()
        if (converted := _loggable(value)) is not None:
            self._row[name] = converted

    def before_training_exp(
        self, strategy: SupervisedTemplate, *args: object, **kwargs: object
    ) -> None:
        self._flush()
        self._experience = strategy.clock.train_exp_counter + 1
        if not self._described:
            with _harmless():
                self.run.config.setdefaults(_describe(strategy))
            self._described = True

    def before_eval(self, strategy: SupervisedTemplate, *args: object, **kwargs: object) -> None:
        self._experience = max(self._experience, strategy.clock.train_exp_counter)

    def _flush(self, *args: object, **kwargs: object) -> None:
        if self._row:
            with _harmless():
                self.run.log({"experience": self._experience, **self._row})
            self._row = {}

    after_training_epoch = after_training_exp = after_training = after_eval = _flush

    def close(self, failed: bool = False) -> None:
        """Send what is left, and finish the run if this logger started it."""
        self._flush()
        if not self._joined:
            with _harmless():
                self.run.finish(exit_code=int(failed))


def _start(options: dict[str, Any]) -> "wandb.Run":
    try:
        return wandb.init(**options)
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise ValueError(
            f"W&B cannot start: {reason}. To log without an account, set WANDB_MODE=offline."
        ) from None
    except wandb.errors.CommError as error:
        warnings.warn(f"W&B is out of reach ({error}). Logging offline.", stacklevel=3)
        options["mode"] = "offline"
        return wandb.init(**options)


@contextmanager
def _harmless() -> Iterator[None]:
    """No failure of W&B, whose service raises errors of many kinds, may stop training."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"W&B failed, and training goes on: {error}", stacklevel=3)


def _loggable(value: object) -> object:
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


def _describe(strategy: SupervisedTemplate) -> dict[str, object]:
    def plain(settings: Mapping[str, object]) -> dict[str, object]:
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
