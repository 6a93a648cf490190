"""Compare replay methods at equal memory, in one pass over scikit-learn's digits.

    python examples/compare_under_budget.py --budget 0.3

The budget pays for the network and the stored images together. Each run is saved, and the report
has a page of figures and a LaTeX table. `avalanche-realistic sweep` does the same from a YAML file.
"""

import argparse
from pathlib import Path

import torch
from avalanche.logging import BaseLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import MemoryBudgetPlugin, continual_metrics
from avalanche_realistic.experiments.report import report
from avalanche_realistic.experiments.results import write_run
from avalanche_realistic.plugins import (
    ERACEPlugin,
    ERPlugin,
    FinetunePlugin,
    Transforms,
    fit_to_budget,
)

METHODS = {"Fine-tuning": FinetunePlugin, "ER": ERPlugin, "ER-ACE": ERACEPlugin}


def run(label, budget, seed, out):
    """Size one method for the budget, train it, and save and return its results."""
    torch.manual_seed(seed)
    benchmark = make_benchmark("digits", seed=seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 128), nn.ReLU())
    method = METHODS[label](transforms=Transforms())  # no flips or crops, which spoil tiny digits
    fit_to_budget(method, model, benchmark, budget)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        train_mb_size=10,
        eval_mb_size=256,
        plugins=[method, MemoryBudgetPlugin(limit_mb=budget)],
        evaluator=EvaluationPlugin(*continual_metrics(), loggers=[BaseLogger()]),  # silent
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])
    folder = out / f"{label}-{seed}"
    return write_run(strategy, benchmark, folder, label=label, seed=seed, memory_budget=budget)


def main(arguments=None):
    """Run every method with every seed, write the report, and return the runs' results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", type=float, default=0.3, help="in MB")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"), help="a new folder")
    args = parser.parse_args(arguments)

    results = {}
    for label in METHODS:
        for seed in range(args.seeds):
            results[label, seed] = result = run(label, args.budget, seed, args.out)
            megabytes = result["memory"]["total_bytes"] / 1e6
            print(f"{label}, seed {seed}: {result['last_accuracy']:.1%} in {megabytes:.2f} MB")
    files, _ = report(args.out)
    print(f"The report is {files[0]}")
    return results


if __name__ == "__main__":
    main()
