"""Facts about an experience of any Avalanche classification benchmark."""

from typing import Any


def classes_of(experience: Any) -> list[int]:
    targets = getattr(experience.dataset, "targets", None)
    if targets is None:
        raise ValueError(
            "The experience's dataset has no `targets`, so its classes are unknown. Build it with "
            "avalanche.benchmarks.utils.as_classification_dataset from a dataset that has them."
        )
    return sorted({int(label) for label in targets})


def benchmark_of(experience: Any) -> Any:
    """The benchmark that the experience belongs to, or ``None`` if it does not say."""
    return getattr(getattr(experience, "_origin_stream", None), "benchmark", None)
