"""RanPAC on category-randomized 5-datasets, with its memory in MB, logged to W&B.

    python examples/five_datasets.py --download
    python examples/five_datasets.py --data a.npz b.npz c.npz d.npz e.npz

Set WANDB_MODE=offline to run without a W&B account.
"""

import argparse

import timm
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_realistic.benchmarks import FiveDatasets, make_benchmark
from avalanche_realistic.evaluation import MemoryBudgetPlugin, WandBLogger, continual_metrics
from avalanche_realistic.plugins import RanPACPlugin


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help="sources to use in place of the five named ones")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--per-class", nargs=2, type=int, default=(60, 20), metavar="N")
    args = parser.parse_args(arguments)

    options = {"seed": 0, "per_class": args.per_class, "download": args.download}
    if args.data:
        benchmark = make_benchmark(args.data, setting="category_randomized", **options)
    else:
        benchmark = FiveDatasets(setting="category_randomized", **options)

    torch.manual_seed(0)
    model = timm.create_model(args.backbone, pretrained=True, num_classes=0)
    logger = WandBLogger(project="cl")
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=1e-3),
        train_mb_size=10,
        train_epochs=1,
        eval_mb_size=64,
        device="cuda" if torch.cuda.is_available() else "cpu",
        # A Gram matrix of side 2,000 fits 16 MB; the paper's 10,000 takes over 200.
        plugins=[RanPACPlugin(online=True, projection_size=2000), MemoryBudgetPlugin(limit_mb=16)],
        evaluator=EvaluationPlugin(*continual_metrics(), loggers=[logger]),
    )
    for i, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream[: i + 1])
        accuracy = metrics["last_accuracy/eval_phase/test_stream"]
        print(f"Task {i + 1}: {accuracy:.1%} in {metrics['memory_mb/total']:.1f} MB")
    logger.close()
    return metrics


if __name__ == "__main__":
    main()
