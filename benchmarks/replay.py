"""The replay methods on split MNIST: last accuracy, and the bias towards the newest classes.

    python benchmarks/replay.py mnist [METHOD ...]

An MLP sees 2,000 images of each class and may keep 200 in all. Figures are means of three seeds.
"""

import sys
import warnings

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.models.nets import MLP
from avalanche_realistic.plugins.replay.herding import HerdingPlugin

SHIFT = {"transforms": plugins.Transforms(pad=2)}  # a mirrored digit is no digit
STORE = {"memory_size": 200}


def offline(plugin):
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    return model, optimizer, [plugin, plugins.SchedulePlugin()], 32, 5


def online(plugin):
    model = MLP()
    return model, torch.optim.SGD(model.parameters(), 0.1), [plugin], 10, 1


def ocm():
    model = MLP((256, 128))
    plugin = plugins.OCMPlugin(replay_size=16, projection_size=32, **STORE)
    return model, torch.optim.Adam(model.parameters(), 1e-3, (0.9, 0.99)), [plugin], 10, 1


RUNS = {
    "finetune": lambda: offline(plugins.FinetunePlugin(**SHIFT)),
    "replay": lambda: offline(HerdingPlugin(**STORE, **SHIFT)),
    "icarl": lambda: offline(plugins.ICaRLPlugin(**STORE, **SHIFT)),
    "bic": lambda: offline(plugins.BiCPlugin(**STORE, **SHIFT)),
    "wa": lambda: offline(plugins.WAPlugin(**STORE, **SHIFT)),
    "wa_unclipped": lambda: offline(plugins.WAPlugin(clip=False, **STORE, **SHIFT)),
    "lucir": lambda: offline(plugins.LUCIRPlugin(**STORE, **SHIFT)),
    "er_ace": lambda: online(plugins.ERACEPlugin(**STORE)),
    "er_aml": lambda: online(plugins.ERAMLPlugin(**STORE)),
    "ocm": ocm,
}


def measure(source, name, seed):
    torch.manual_seed(seed)
    benchmark = make_benchmark(source, class_order="natural", per_class=(2000, 800))
    model, optimizer, own, batch_size, epochs = RUNS[name]()
    strategy = Naive(
        model=model,
        optimizer=optimizer,
        plugins=own,
        train_mb_size=batch_size,
        train_epochs=epochs,
        eval_mb_size=100,
        evaluator=EvaluationPlugin(*continual_metrics()),
    )
    strategy.train(benchmark.train_stream)
    accuracy = strategy.eval(benchmark.test_stream)["last_accuracy/eval_phase/test_stream"]
    old = torch.stack([x for task in benchmark.test_stream[:-1] for x, *_ in task.dataset])
    with torch.no_grad():
        predicted = strategy.model(old).argmax(1)
    return accuracy, torch.isin(predicted, torch.tensor(benchmark.task_classes[-1])).float().mean()


def main(source, *names):
    warnings.filterwarnings("ignore", "No loggers")
    for name in names or RUNS:
        accuracy, bias = torch.tensor([measure(source, name, seed) for seed in range(3)]).mean(0)
        print(f"{name:13} last {accuracy:6.1%}  old taken for new {bias:6.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
