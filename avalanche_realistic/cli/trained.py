"""What the commands on a trained model share."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from avalanche_realistic.experiments.settings import Plain

if TYPE_CHECKING:
    from avalanche_realistic.experiments.learner import Learner


def add_run(parser: ArgumentParser) -> None:
    """Declare the folder, and the arguments of ``load_run``."""
    parser.add_argument("run", help="The folder of a finished run, or one that `learn` wrote.")
    parser.add_argument("--device", help="By default CUDA, else MPS, else the CPU.")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="Import the method or backbone that the folder names as module:name.",
    )
    parser.add_argument("--weights", metavar="FILE", help="Where the run's weights are now.")
    parser.add_argument(
        "--image-size",
        type=int,
        metavar="SIDE",
        help="Of the training images, for a run of version 0.2.0, which did not record it.",
    )


def add_task(parser: ArgumentParser) -> None:
    """Declare the task of a task-aware run."""
    parser.add_argument(
        "--task", type=int, help="In a task-aware run, choose within this task, counted from 0."
    )


def open_run(run: str, options: Plain) -> "Learner":
    """Open the folder with the options of :func:`add_run`, by default on the fastest device."""
    from avalanche_realistic.experiments.learner import load_run

    return load_run(run, options.pop("device", None), **options)
