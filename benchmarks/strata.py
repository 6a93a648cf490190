"""Strata against memory, beside the other frozen-feature methods, and with each idea taken out.

    python benchmarks/strata.py cifar10.npz mnist.npz fashion_mnist.npz svhn.npz notmnist.npz

The backbone stays frozen. The others run as plugins on its output, for the same pixels.
`--beside FOLDER` adds the runs of a sweep on the same images to the plot.
"""

import argparse
import warnings
from pathlib import Path

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from matplotlib.figure import Figure
from torch.utils.data import TensorDataset

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.benchmarks.batches import Batches
from avalanche_realistic.evaluation import measure_memory
from avalanche_realistic.experiments.report.groups import collect
from avalanche_realistic.models.backbone import as_backbone, create_backbone
from avalanche_realistic.models.preprocess import Preprocessor
from avalanche_realistic.ops.sketch import sketch
from avalanche_realistic.plugins.frozen.discriminant import DiscriminantHead, width_within
from avalanche_realistic.plugins.frozen.strata_model import read_strata, sketch_strata

BUDGETS = (1, 4, 16, 64)
RANPAC_BUDGETS = (4, 16, 64, None)  # it needs over 2 MB
DEFAULT = plugins.StrataPlugin()


@torch.no_grad()
def extract(backbone, task, device):
    """A task's three groups of features, and its labels."""
    encoder = as_backbone(backbone)
    prepare = Preprocessor(encoder.input_spec, plugins.Transforms(), "raw")
    batches = [
        (read_strata(encoder, prepare(images), DEFAULT.grid), labels.to(device))
        for images, labels, _ in Batches(task.dataset, device, batch_size=50)
    ]
    groups = [[torch.cat([torch.cat(read[g], 1) for read, _ in batches])] for g in range(3)]
    return groups, torch.cat([labels for _, labels in batches])


def accuracy(predict, test):
    return 100 * sum((predict(x).argmax(1) == y).float().mean().item() for x, y in test) / len(test)


def strata(train, test, budget=16, shares=DEFAULT.shares, shrinkage=DEFAULT.shrinkage, encode=None):
    def features(groups):
        return (encode or sketch_strata)(groups, shares, width_within(budget, 1))

    head = DiscriminantHead(budget, shrinkage).to(train[0][1].device)
    for groups, labels in train:
        head.learn(features(groups), labels)
    return accuracy(lambda groups: head(features(groups)), test)


def unnormalised(groups, shares, width):
    return sketch([group[0].flatten(1) for group in groups], shares, width)


def one_cell(groups, shares, width):
    cells = groups[2][0].unflatten(1, (-1, DEFAULT.grid**2)).mean(2)
    return sketch_strata([*groups[:2], [cells]], shares, width)


def on_output(plugin, train, test):
    """The memory and accuracy of a plugin whose backbone hands on the features that it gets."""
    datasets = [
        AvalancheDataset(
            TensorDataset(groups[0][0][:, 0].cpu(), labels.cpu()),
            data_attributes=[DataAttribute(labels.tolist(), "targets")],
        )
        for groups, labels in train
    ]
    backbone = torch.nn.Identity()
    backbone.num_features = train[0][0][0][0].shape[2]
    optimizer = torch.optim.SGD([torch.zeros(1)])
    strategy = Naive(
        model=backbone,
        optimizer=optimizer,
        train_mb_size=10,
        device=train[0][1].device,
        plugins=[plugin],
        evaluator=EvaluationPlugin(),
    )
    strategy.train(benchmark_from_datasets(train=datasets).train_stream)
    score = accuracy(lambda groups: strategy.model(groups[0][0][:, 0]), test)
    return measure_memory(strategy).total_mb, score


def ranpac(backbone, benchmark, budget):
    plugin = plugins.RanPACPlugin(tuning="none", online=True)
    if budget:
        plugins.fit_to_budget(plugin, backbone, benchmark, budget)
    return plugin


def plot(curves, others):
    figure = Figure((8, 4.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.semilogx(*zip(*points, strict=True), "o-", label=name)
    for rank, group in enumerate(others):  # neighbours in accuracy are named on opposite sides
        point = group.mean("memory.total_bytes") / 1e6, 100 * group.mean("last_accuracy")
        offset, side = ((-4, -2), "right") if rank % 2 else ((4, -2), "left")
        axes.plot(*point, ".", color="grey")
        axes.annotate(group.name, point, offset, textcoords="offset points", size=7, ha=side)
    axes.set(xlabel="Memory (MB)", ylabel="Last accuracy (%)")
    axes.set_xticks(BUDGETS, map(str, BUDGETS))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--backbone", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--per-class", nargs=2, type=int)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--out", default="strata.png")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "No loggers")
    torch.manual_seed(0)
    benchmark = make_benchmark(args.sources, "category_randomized", per_class=args.per_class)
    backbone = create_backbone(args.backbone).eval().to(args.device)
    streams = benchmark.train_stream, benchmark.test_stream
    data = [[extract(backbone, task, args.device) for task in stream] for stream in streams]

    curves = {
        "Strata": [(budget, strata(*data, budget)) for budget in BUDGETS],
        "RanPAC": [on_output(ranpac(backbone, benchmark, b), *data) for b in RANPAC_BUDGETS],
        "Class Gaussians": [on_output(plugins.GaussianPlugin(), *data)],
        "Nearest class mean": [on_output(plugins.NCMPlugin(), *data)],
    }
    for name, points in curves.items():
        print(f"{name}:", ", ".join(f"{score:.2f} at {mb:.3g} MB" for mb, score in points))
    plot(curves, collect(args.beside)[0][0].groups if args.beside else []).savefig(args.out)

    output, late, grids = DEFAULT.shares
    ablations = {
        "No late tokens": {"shares": (output, 0, grids)},
        "No grids": {"shares": (output, late, 0)},
        "The output alone": {"shares": (output, 0, 0)},
        "One cell for each grid": {"encode": one_cell},
        "Vectors not normalised": {"encode": unnormalised},
        "No shrinkage": {"shrinkage": 0},
        "No covariance": {"shrinkage": 1e6},
    }
    for name, change in ablations.items():
        print(f"{name}: {strata(*data, **change):.2f}")


if __name__ == "__main__":
    main()
