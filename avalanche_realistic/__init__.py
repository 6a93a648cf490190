"""Continual-learning methods and realistic tests for Avalanche.

The public names live in :mod:`.benchmarks`, :mod:`.plugins` and :mod:`.evaluation`.
:func:`load_run` opens a trained model.
"""

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avalanche_realistic.experiments.learner import load_run

__all__ = ["load_run"]

# Importing Avalanche warns of a missing solver that only its GEM needs, and GEM says so itself.
warnings.filterwarnings("ignore", "no QP solver found")

__version__ = "0.5.0"


def __getattr__(name: str) -> object:
    """Import ``load_run`` when it is first used, so that the command line starts without torch."""
    if name != "load_run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from avalanche_realistic.experiments.learner import load_run

    return load_run
