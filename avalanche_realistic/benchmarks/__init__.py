"""Data sources, class-to-task assignment and streams."""

from avalanche_realistic.benchmarks.batches import loader_workers
from avalanche_realistic.benchmarks.build import FiveDatasets, make_benchmark
from avalanche_realistic.benchmarks.drawing import class_counts, draw_stream
from avalanche_realistic.benchmarks.images import ArrayImages
from avalanche_realistic.benchmarks.loading import load_source
from avalanche_realistic.benchmarks.pixels import read_images
from avalanche_realistic.benchmarks.scenario import Benchmark
from avalanche_realistic.benchmarks.source import Source, Split

__all__ = [
    "ArrayImages",
    "Benchmark",
    "FiveDatasets",
    "Source",
    "Split",
    "class_counts",
    "draw_stream",
    "load_source",
    "loader_workers",
    "make_benchmark",
    "read_images",
]
