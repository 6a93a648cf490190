"""Data that a plugin keeps outside its own attributes, or outside arrays."""

import base64
import importlib
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
from avalanche.core import SupervisedPlugin
from helpers import NAMES, colour_benchmark
from test_memory import WEIGHTS, with_mlp

from avalanche_realistic.evaluation import MemoryBudgetPlugin, measure_memory

HEAD = """
import functools, sys, numpy as np, torch
from avalanche.core import SupervisedPlugin
def hook(body):
    return type("Mine", (SupervisedPlugin,), {"after_training_exp": body, "__module__": __name__})
def new(): return torch.zeros(250)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Imports a user's module, beside which lies an empty one called `store`."""

    def load(text):
        Path("store.py").write_text("kept = []\n")
        Path("users_script.py").write_text(HEAD + dedent(text))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("users_script")

    yield load
    for name in ("store", "users_script"):
        sys.modules.pop(name, None)


HIDING_PLACES = {
    "class": "Mine = hook(lambda self, s: self.kept.append(new())); Mine.kept = []",
    "new class attribute": "Mine = hook(lambda self, s: setattr(type(self), 'kept', new()))",
    "base class": "B = hook(lambda self, s: self.k.append(new())); B.k = []\nclass Mine(B): pass",
    "other class": "class Box: kept = []\nMine = hook(lambda self, s: Box.kept.append(new()))",
    "global": "KEPT = []; Mine = hook(lambda self, s: KEPT.append(new()))",
    "new global": "@hook\ndef Mine(self, s):\n    global KEPT\n    KEPT = new()",
    "computed global": "Mine = hook(lambda self, s: globals().update({f'k{id(s)}': new()}))",
    "own module": "K = []; Mine = hook(lambda self, s: sys.modules[__name__].K.append(new()))",
    "helper": "K = {}\ndef put(): K[0] = new()\nMine = hook(lambda self, s: [put() for _ in 'a'])",
    "other module": "import store; Mine = hook(lambda self, s: store.kept.append(new()))",
    "late import": "@hook\ndef Mine(self, s):\n    from store import kept\n    kept.append(new())",
    "default": "Mine = hook(lambda self, s, kept=[]: kept.append(new()))",
    "keyword default": "Mine = hook(lambda self, s, *, kept=[]: kept.append(new()))",
    "function attribute": "Mine = hook(lambda self, s: setattr(new, 'kept', new()))",
    "closure": "Mine = hook((lambda kept: lambda self, s: kept.append(new()))([]))",
    "cached result": "get = functools.cache(new); Mine = hook(lambda self, s: get())",
    "cached argument": "f = functools.lru_cache(id); Mine = hook(lambda self, s: f(new()))",
    "static method": "Mine = hook(lambda self, s: self.put())\n"
    "Mine.put = staticmethod(lambda kept=[]: kept.append(new()))",
    "overwritten tensor": "K = new(); Mine = hook(lambda self, s: K.data.add_(1))",
    "overwritten array": "K = np.zeros(125); Mine = hook(lambda self, s: K.fill(1))",
    "overwritten list": "K = [0.0] * 125; Mine = hook(lambda self, s: K.__setitem__(3, 1.0))",
    "on a weight": "Mine = hook(lambda self, s: setattr(next(s.model.parameters()), 'k', new()))",
}


@pytest.mark.parametrize("text", HIDING_PLACES.values(), ids=HIDING_PLACES)
@pytest.mark.parametrize("watched", [False, True])
def test_data_in_classes_globals_and_functions_is_charged(script, text, watched):
    strategy = with_mlp(script(text).Mine(), *[MemoryBudgetPlugin()] * watched)
    strategy.train(colour_benchmark().train_stream[0])
    assert measure_memory(strategy).by_kind["other"] == 1000


def test_a_models_class_and_a_declared_class_attribute_are_charged():
    class Net(torch.nn.Identity):
        kept = [torch.zeros(250)]

    class Declares(SupervisedPlugin):
        storage_kinds = {"means": "feature"}
        means = [torch.zeros(10)]

    strategy = with_mlp(Declares())
    strategy.model.extra = Net()
    found = {item.name: item[1:] for item in measure_memory(strategy).items}
    assert (found["Net.kept"], found["Declares.means"]) == (("other", 1000), ("feature", 40))


def test_what_merely_lives_in_the_script_is_free(script):
    module = script("""
        X, unrelated, ORDER, KEPT = np.ones(10**5), [], list(range(1000)), []
        class Mine(SupervisedPlugin):
            '''A long description, which is not data: 0123456789.'''
            MEAN = torch.ones(3)
            def after_training_exp(self, s, scale=torch.ones(9)):
                self.unrelated = X.sum() + ORDER[0] + len(benchmark.train_stream) + len(data)
                assert rival is not s
                KEPT.append(new())
    """)
    module.benchmark, module.rival = colour_benchmark(), with_mlp()
    module.data = module.benchmark.test_stream[0].dataset
    strategy = with_mlp(module.Mine(), budget := MemoryBudgetPlugin())
    for experience in module.benchmark.train_stream[:2]:
        module.unrelated.append(torch.zeros(999))
        module.rival.train(experience)
        strategy.train(experience)
    assert [report.total_bytes - WEIGHTS for report in budget.history] == [1000, 2000]


@dataclass
class Pixel:
    value: int


def chained(values):
    node = None
    for value in values:
        node, node.next = Pixel(value), node
    return node


def generator(value):
    yield value


PIXELS = np.random.RandomState(0).randint(0, 256, 784)


@pytest.mark.parametrize(
    ("encode", "least"),
    [
        (lambda x: x.reshape(28, 28).tolist(), 8),
        (lambda x: x.reshape(-1, 2, 1).tolist(), 8),
        (lambda x: tuple(map(tuple, (x / 255).reshape(-1, 4).tolist())), 8),
        (lambda x: {i: {"v": v} for i, v in enumerate(x.tolist())}, 8),
        (lambda x: dict.fromkeys(enumerate(x.tolist())), 8),
        (lambda x: (x > 127).reshape(28, 28).tolist(), 8),
        (lambda x: list(map(Pixel, x.tolist())), 8),
        (lambda x: chained(x.tolist()), 8),
        (lambda x: iter(x.tolist()), 8),
        (generator, 8),
        (lambda x: np.array(x.tolist(), dtype=object), 8),
        (lambda x: io.BytesIO(x.tobytes()), 8),
        (lambda x: memoryview(x.tobytes()), 8),
        (lambda x: int.from_bytes(bytes(x.tolist())), 0.99),
        (lambda x: json.dumps(x.tolist()), 1),
        (lambda x: [str(v) for v in x], 1),
        (
            lambda x: [base64.b64encode(bytes(r)).decode() for r in x.reshape(28, 28).tolist()],
            1,
        ),
        (lambda x: bytes(x.tolist()).decode("latin-1"), 1),
    ],
)
def test_numbers_are_charged_however_they_are_nested_or_written(encode, least):
    plugin = SupervisedPlugin()
    plugin.hidden = encode(PIXELS)
    assert measure_memory(with_mlp(plugin)).by_kind["other"] >= least * 784


@pytest.mark.parametrize("width", [1, 28])
def test_numbers_spread_over_many_attributes_are_charged(width):
    plugin = SupervisedPlugin()
    for place, row in enumerate(PIXELS.reshape(-1, width).tolist()):
        setattr(plugin, f"row{place}", row if width > 1 else row[0])
    assert measure_memory(with_mlp(plugin)).by_kind["other"] == 8 * 784


def test_settings_and_names_are_free():
    plugin = SupervisedPlugin()
    plugin.milestones, plugin.rate, plugin.folder = [60, 120, 170], 0.1, Path("runs/2024")
    plugin.prompts = [f"a photo of a {name}." for name in NAMES * 100]
    plugin.class_names = [f"n{number:08}" for number in range(1000)]
    assert measure_memory(with_mlp(plugin)).total_bytes == WEIGHTS
