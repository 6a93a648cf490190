"""Learn the classes of your own images task by task, with Strata on a pretrained backbone.

    python examples/own_data.py photos --tasks 2

The folder holds one folder of images for each class. A fifth of each class is held out for testing,
unless there are train/ and test/ folders. A CSV list or an .npz file works too.
"""

import argparse

import timm
import torch
from avalanche.logging import BaseLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.plugins import StrataPlugin


def main(arguments=None):
    """Print the accuracy after each task, and return the last one."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder of class folders, a CSV list or an .npz file")
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    args = parser.parse_args(arguments)

    benchmark = make_benchmark(args.data, n_experiences=args.tasks, seed=0)
    model = timm.create_model(args.backbone, pretrained=True, num_classes=0)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),  # Naive needs one; Strata does not use it
        train_mb_size=32,
        eval_mb_size=32,
        plugins=[StrataPlugin(budget_mb=4)],
        evaluator=EvaluationPlugin(*continual_metrics(), loggers=[BaseLogger()]),  # silent
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream[: task + 1])
        accuracy = metrics["last_accuracy/eval_phase/test_stream"]
        names = ", ".join(benchmark.class_names[label] for label in benchmark.task_classes[task])
        print(f"After learning {names}: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
