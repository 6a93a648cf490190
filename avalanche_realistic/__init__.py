"""Continual-learning methods and realistic tests for Avalanche.

The public names live in :mod:`.benchmarks`, :mod:`.plugins` and :mod:`.evaluation`.
"""

import warnings

# Importing Avalanche warns of a missing solver that only its GEM needs, and GEM says so itself.
warnings.filterwarnings("ignore", "no QP solver found")

__version__ = "0.3.0.dev0"
