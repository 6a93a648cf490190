"""Continual-learning methods and realistic tests for Avalanche.

The public names live in :mod:`.benchmarks`, :mod:`.plugins` and :mod:`.evaluation`.
"""

__version__ = "0.1.0"
