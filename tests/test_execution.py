"""Each fast path against the plain one. Where there is a GPU, the tests run on it too."""

from functools import cache, partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from cases import build, every_device, every_method
from helpers import (
    TASKS,
    colour_benchmark,
    naive,
    probe_images,
    result,
    start,
    tiny_cnn,
    tiny_vit,
    train_and_test,
)
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from avalanche_realistic.benchmarks.batches import Batches
from avalanche_realistic.cli import main
from avalanche_realistic.experiments.recipes import methods
from avalanche_realistic.models import execution
from avalanche_realistic.models.passes import PassContext
from avalanche_realistic.ops import devices
from avalanche_realistic.plugins import Execution, FinetunePlugin, GPMPlugin, NCMPlugin


def sgd(model, lr):
    return torch.optim.SGD(model.parameters(), lr)


class Record(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.batches, self.loaders = [], set()

    def before_forward(self, strategy, **kwargs):
        self.batches.append(list(strategy.mbatch))
        self.loaders.add(type(strategy.dataloader))

    before_eval_forward = before_forward


class SetsLoaders(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        pass

    before_eval_exp = before_training_exp


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}])
def test_byte_batches_are_avalanches_own_in_the_same_order(options):
    fast, stock = Record(), Record()
    for record, earlier in ((fast, []), (stock, [SetsLoaders()])):
        benchmark = colour_benchmark(task_aware=True)
        strategy = naive(tiny_cnn(), *earlier, FinetunePlugin(), record, train_epochs=2)
        strategy.train(benchmark.train_stream[:2], **options)
        strategy.eval(benchmark.test_stream[:2])
    assert fast.loaders == {Batches} and Batches not in stock.loaders
    assert_close(fast.batches, stock.batches, rtol=0, atol=0)


@pytest.mark.parametrize(("method", "leak"), [("gpm", "batch_statistics"), ("l2p", "batch_voting")])
def test_a_method_that_reads_batch_mates_is_tested_on_mixed_classes(method, leak):
    record, benchmark = Record(), colour_benchmark(test=20)
    strategy, _ = build(method, record, changes={leak: True}, train_epochs=1, eval_mb_size=20)
    strategy.train(benchmark.train_stream[0])
    record.batches.clear()
    for _ in range(2):
        strategy.eval(benchmark.test_stream[0])
    labels = [batch[1].tolist() for batch in record.batches]
    assert labels[:3] == labels[3:] and all(len(set(batch)) == 3 for batch in labels)
    assert sorted(sum(labels[:3], [])) == sorted(benchmark.test_stream[0].dataset.targets)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace_current_transform_group((torch.neg, None)),
        lambda data: data.subset([4, 1]),
        lambda data: data.concat(data),
        lambda data: data.update_data_attribute("targets_task_labels", list(range(len(data)))),
    ],
)
def test_a_changed_dataset_is_read_as_it_now_is(change):
    dataset = change(colour_benchmark().train_stream[0].dataset).train()
    (batch,) = Batches(dataset, torch.device("cpu"), batch_size=100)
    assert_close(batch, list(dataset.collate_fn(list(dataset))))


@every_device
@every_method
def test_bfloat16_learns_and_keeps_its_state_in_full_precision(method, device):
    strategy, _ = build(method, changes={"execution": Execution("bfloat16")}, device=device)
    matrix = train_and_test(strategy, colour_benchmark(TASKS), tasks=[0, 1])
    assert min(matrix.scores[task, task].within_task for task in (0, 1)) >= 0.85
    state = strategy.model.state_dict() | strategy.plugins[0].state.state_dict()
    assert {t.dtype for t in state.values() if t.is_floating_point()} <= {torch.float32}
    assert strategy.model(probe_images().to(device)).dtype == torch.float32


def test_bfloat16_is_close_but_never_shares_cached_features_and_is_recorded(command):
    logits = []
    for precision in ("float32", "bfloat16"):
        plugin = NCMPlugin(cache="cache", execution=Execution(precision))
        strategy = naive(tiny_vit(), plugin)
        strategy.train(colour_benchmark().train_stream)
        assert plugin.cache.hits == 0
        logits.append(strategy.model(probe_images()))
    assert 0 < (logits[0] - logits[1]).abs().max() < 0.03
    assert main([*command, *"--method ncm --precision bfloat16 --out a".split()]) == 0
    assert result("a")["settings"]["precision"] == "bfloat16"


def after_two_tasks(method, device, **chosen):
    changes = {"execution": Execution(**chosen)} | ({"dropout": 0} if "moe" in method else {})
    strategy, _ = build(method, optimizer=sgd, changes=changes, train_epochs=1, device=device)
    strategy.train(colour_benchmark(train=4).train_stream[:2])
    return strategy.model(probe_images().to(device))


@every_device
@pytest.mark.parametrize(
    "method", ["finetune", "ranpac", "l2p", "inflora", "sd_lora", "moe_adapter"]
)
def test_checkpointing_changes_no_result(method, device, monkeypatch):
    plain, calls, real = after_two_tasks(method, device), [], execution.checkpoint
    monkeypatch.setattr(execution, "checkpoint", lambda *a, **k: calls.append(1) or real(*a, **k))
    assert_close(after_two_tasks(method, device, checkpointing=True), plain, atol=1e-3, rtol=1e-3)
    assert calls


@every_device
def test_checkpointing_works_in_bfloat16(device):
    plain = after_two_tasks("coda_prompt", device, precision="bfloat16")
    again = after_two_tasks("coda_prompt", device, precision="bfloat16", checkpointing=True)
    assert_close(again, plain, atol=1e-2, rtol=1e-2)


@every_device
@pytest.mark.parametrize("method", ["coda_prompt", "zero_shot", "er_ace"])
def test_compiling_changes_no_result(method, device, monkeypatch):
    if device == "cpu":  # tracing is the same, and needs no C++ compiler
        monkeypatch.setattr(execution, "_compiled", cache(partial(torch.compile, backend="eager")))
    plain = after_two_tasks(method, device)
    assert_close(after_two_tasks(method, device, compile=True), plain, atol=1e-2, rtol=1e-2)
    assert execution._compiled.cache_info().hits


@pytest.mark.parametrize(
    ("backbone", "plugin"), [(tiny_cnn, FinetunePlugin), (tiny_vit, GPMPlugin)]
)
def test_checkpointing_is_refused_where_it_would_be_wrong(backbone, plugin):
    strategy = naive(backbone(), plugin(execution=Execution(checkpointing=True)))
    with pytest.raises(ValueError, match="checkpointing"):
        strategy.train(colour_benchmark().train_stream[0])


class NoBlockingCopies(TorchFunctionMode):
    """A GPU also waits when a list, or a host tensor without ``non_blocking``, is sent to it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        out = func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            assert not any(isinstance(p, list) or getattr(p, "is_cpu", False) for p in parts)
        elif name in ("new_tensor", "tensor", "as_tensor"):
            assert not out.is_meta
        elif name == "to" and args[0].is_cpu and out.is_meta:
            assert kwargs.get("non_blocking")
        return out


# The passes of ER-AML and the VAEs depend on the labels, and Avalanche's LwF indexes with a list.
@pytest.mark.parametrize("method", [m for m in methods() if m not in ("er_aml", "vae", "lwf")])
def test_steps_stay_on_their_device_and_never_wait_for_it(method, monkeypatch):
    """A meta tensor has no values, so any read by the host is an error."""
    strategy, _ = build(method, optimizer=sgd, train_epochs=1)
    plugin, stream = strategy.plugins[0], colour_benchmark().train_stream
    strategy.train(stream[0])
    start(strategy, stream[1])
    if not plugin.takes_steps():
        pytest.skip("The method takes no step.")
    strategy._before_training_epoch()
    strategy.training_epoch()  # the first step of a task may look at its batch

    plugin.training.context = PassContext()  # without a cache, whose keys are made on the host
    plugin.training.end_epoch()
    monkeypatch.setattr(devices, "ASYNCHRONOUS", ("meta",))
    caches = [
        (module, name, getattr(module, name))
        for module in (*strategy.model.modules(), *plugin.state.modules())
        for name, kind in getattr(module, "storage_kinds", {}).items()
        if kind == "cache"
    ]
    for module in (strategy.model, plugin.state):
        module.to("meta")
    for module, name, value in caches:
        setattr(module, name, on_meta(value))
    vars(plugin).update(on_meta(vars(plugin)))
    strategy.device = torch.device("meta")
    strategy.dataloader = [[part.to("meta") for part in batch] for batch in strategy.dataloader]
    plugin.training.sync_optimizer(strategy)
    with NoBlockingCopies():
        strategy.training_epoch()
    assert strategy.loss.is_meta and strategy.clock.train_exp_iterations == 2 * len(
        strategy.dataloader
    )


def on_meta(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), values)
