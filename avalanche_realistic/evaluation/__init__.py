"""Accuracy metrics, memory accounting and loggers."""

from avalanche_realistic.evaluation.budget import MemoryBudgetExceeded, MemoryBudgetPlugin
from avalanche_realistic.evaluation.memory import MemoryReport, measure_memory
from avalanche_realistic.evaluation.metrics import continual_metrics
from avalanche_realistic.evaluation.wandb_logger import WandBLogger

__all__ = [
    "MemoryBudgetExceeded",
    "MemoryBudgetPlugin",
    "MemoryReport",
    "WandBLogger",
    "continual_metrics",
    "measure_memory",
]
