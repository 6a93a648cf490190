"""Many runs from one file, with searches for their settings: here, or on Slurm."""

from avalanche_realistic.experiments.sweep.reading import Sweep, read_sweep

__all__ = ["Sweep", "read_sweep"]
