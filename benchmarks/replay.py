"""The replay methods on split MNIST: last accuracy, and the bias towards the newest classes.

python benchmarks/replay.py mnist.npz
"""

import sys
import warnings

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_realistic import plugins
from avalanche_realistic.benchmarks import make_benchmark
from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.models.nets import NETS, ResNet
from avalanche_realistic.plugins.rehearsal import RehearsalPlugin

SHIFT = {"transforms": plugins.Transforms(pad=2)}  # a mirrored digit is no digit
STORE = {"memory_size": 100}


def offline(plugin, network="cifar_resnet32"):
    model = NETS[network]()
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    return model, optimizer, [plugin, plugins.SchedulePlugin()], 16, 6


def online(plugin):
    model = NETS["cifar_resnet18_slim"]()
    return model, torch.optim.SGD(model.parameters(), 0.1), [plugin], 10, 1


def ocm():
    model = ResNet(width=8, stages=4, blocks=1)
    plugin = plugins.OCMPlugin(replay_size=10, projection_size=32, **STORE)
    return model, torch.optim.Adam(model.parameters(), 3e-3, (0.9, 0.99)), [plugin], 10, 1


RUNS = {
    "finetune": lambda: offline(plugins.FinetunePlugin(**SHIFT)),
    "plain replay": lambda: offline(RehearsalPlugin(**STORE, **SHIFT)),
    "icarl": lambda: offline(plugins.ICaRLPlugin(**STORE, **SHIFT)),
    "bic": lambda: offline(plugins.BiCPlugin(**STORE, **SHIFT)),
    "wa": lambda: offline(plugins.WAPlugin(**STORE, **SHIFT)),
    "lucir": lambda: offline(plugins.LUCIRPlugin(**STORE, **SHIFT), "cifar_resnet32_signed"),
    "er_ace": lambda: online(plugins.ERACEPlugin(**STORE)),
    "er_aml": lambda: online(plugins.ERAMLPlugin(**STORE)),
    "ocm": ocm,
}


def main(source, *names):
    warnings.filterwarnings("ignore", "No loggers")
    for name in names or RUNS:
        torch.manual_seed(0)
        benchmark = make_benchmark(source, class_order="natural", per_class=(200, 100))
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
            predicted = torch.cat([strategy.model(part).argmax(1) for part in old.split(100)])
        bias = torch.isin(predicted, torch.tensor(benchmark.task_classes[-1])).float().mean()
        print(
            f"{name:13} last {accuracy:6.1%}  old images taken for new classes {bias:6.1%}  "
            f"passes {benchmark.train_passes}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
