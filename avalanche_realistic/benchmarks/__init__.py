"""Data sources, class-to-task assignment and streams."""

from avalanche_realistic.benchmarks.build import FiveDatasets, make_benchmark
from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.benchmarks.loading import load_source
from avalanche_realistic.benchmarks.scenario import Benchmark
from avalanche_realistic.benchmarks.source import Source, Split

__all__ = [
    "ArrayImages",
    "Benchmark",
    "FiveDatasets",
    "Source",
    "Split",
    "load_source",
    "make_benchmark",
]
