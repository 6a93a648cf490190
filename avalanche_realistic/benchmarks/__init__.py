"""Data sources, class-to-task assignment and streams."""

from avalanche_realistic.benchmarks.build import FiveDatasets, make_benchmark
from avalanche_realistic.benchmarks.loading import load_source
from avalanche_realistic.benchmarks.scenario import Benchmark
from avalanche_realistic.benchmarks.source import Source

__all__ = ["Benchmark", "FiveDatasets", "Source", "load_source", "make_benchmark"]
