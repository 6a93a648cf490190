"""Who forgets, who fails to tell tasks apart, and how the grouping of classes matters.

Table 2 and the class-to-task effect of *Class Incremental Learning from First Principles: A
Review*, on scikit-learn's digits or any other small source.

    python examples/naive_learners.py --out naive_learners.png
"""

import argparse
import warnings

import numpy as np
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from matplotlib.figure import Figure
from torch import nn

from avalanche_realistic.benchmarks import load_source, make_benchmark
from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.plugins import FinetunePlugin, GaussianPlugin, TaskModelsPlugin

LEARNERS = {"finetune": FinetunePlugin, "task_models": TaskModelsPlugin, "gaussian": GaussianPlugin}
COLUMNS = ("within, when learned", "within, at the end", "discrimination", "forgetting", "last")
ASSIGNMENTS = {"together": "together", "random": None, "apart": "apart"}


def scores(learner, benchmark, epochs):
    """One run's value for each of COLUMNS."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 64), nn.ReLU())
    (metrics,) = continual_metrics()
    strategy = Naive(
        model=model,  # the Gaussians take it as it is: random features
        optimizer=torch.optim.Adam(model.parameters(), 3e-3),
        train_mb_size=32,
        train_epochs=epochs,
        eval_mb_size=256,
        plugins=[learner()],
        evaluator=EvaluationPlugin(metrics),
    )
    for i, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: i + 1])
    matrix = metrics.matrices["test"]
    learned = np.mean([matrix.scores[task, task].within_task for task in matrix.trained])
    names = "within_task_accuracy", "across_task_discrimination", "forgetting", "last_accuracy"
    return [learned, *map(matrix.summary().get, names)]


def draw(results, path):
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    table, grouping = figure.subplots(1, 2, width_ratios=(5, 3), sharey=True)
    for place, (name, runs) in enumerate(results.items()):
        last = np.stack([runs[assignment][:, -1] for assignment in ASSIGNMENTS], axis=1)
        for axes, values in ((table, runs["random"]), (grouping, last)):
            spots = np.arange(values.shape[1]) + (place - 1) * 0.27
            axes.bar(spots, values.mean(0), 0.27, yerr=values.std(0), label=name)
    table.set_xticks(range(len(COLUMNS)), [column.replace(", ", ",\n") for column in COLUMNS])
    table.set(title="Random tasks", ylabel="%", ylim=(0, 105))
    grouping.set_xticks(range(len(ASSIGNMENTS)), ASSIGNMENTS)
    grouping.set_title("Last accuracy, with similar classes…")
    figure.legend(*table.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="digits")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", default="naive_learners.png")
    args = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "No loggers")

    source, results = load_source(args.data), {name: {} for name in LEARNERS}
    print(f"{'':22}", *COLUMNS, sep=" | ")
    for name, learner in LEARNERS.items():
        for title, assignment in ASSIGNMENTS.items():
            runs = []
            for seed in range(args.seeds):
                torch.manual_seed(seed)
                benchmark = make_benchmark(source, seed=seed, size=8, assignment=assignment)
                runs.append(scores(learner, benchmark, args.epochs))
            results[name][title] = percent = 100 * np.array(runs)
            cells = (f"{v:{len(c)}.1f}" for v, c in zip(percent.mean(0), COLUMNS, strict=True))
            print(f"{name:12} {title:9}", *cells, sep=" | ")
    draw(results, args.out)
    return results


if __name__ == "__main__":
    main()
