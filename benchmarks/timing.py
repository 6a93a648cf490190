"""One run through Naive, split into phases."""

import time
from collections import Counter

import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.evaluation.compute import peak_memory_bytes
from avalanche_realistic.experiments import assemble
from avalanche_realistic.plugins import L2PPlugin
from avalanche_realistic.plugins.core.method import method_of
from avalanche_realistic.state.cache import FeatureCache


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def watch_passes(plugin):
    """A list that gains each pass: its images' shape, its prompt tokens and whether it learns."""
    seen, backbone = [], plugin.model.backbone

    def images(_, inputs):
        seen.append([inputs[0].shape, 0, torch.is_grad_enabled()])

    def tokens(_, inputs):
        seen[-1][1] = inputs[0].shape[1] - backbone.pos_embed.shape[1]

    for module in (*plugin.model.modules(), *plugin.state.modules()):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            module.register_forward_pre_hook(images)
    if isinstance(plugin, L2PPlugin):
        backbone.norm_pre.register_forward_pre_hook(tokens)
    return seen


class Clock(SupervisedPlugin):
    """Passes outside of steps, which is all that frozen methods make, count as boundary."""

    def __init__(self):
        super().__init__()
        self.seconds, self.phase, self.since = Counter(), "data", now()

    def enter(self, phase):
        moment = now()
        self.seconds[self.phase] += moment - self.since
        self.phase, self.since = phase, moment

    def before_training_epoch(self, strategy, **_):
        if method_of(strategy).takes_steps():
            self.enter("data")

    def before_training_iteration(self, strategy, **_):
        self.enter("step")

    def after_training_iteration(self, strategy, **_):
        self.enter("data")

    def after_training_epoch(self, strategy, **_):
        self.enter("boundary")


class TimedRun:
    """A run, task by task. Building the model is free."""

    def __init__(self, settings):
        method, self.clock = assemble.make_method(settings), Clock()
        method.plugin.cache = FeatureCache()  # in memory, so that no run profits from another
        self.benchmark = assemble.make_tasks(settings)
        self.clock.enter("waiting")
        self.strategy = assemble.make_strategy(
            settings, method, self.benchmark, [self.clock], continual_metrics()
        )
        self.passes = watch_passes(method.plugin)

    def is_frozen(self):
        return self.strategy.model.frozen

    def learn(self, task):
        """Train and evaluate, and return the passes that this took."""
        self.passes.clear()
        self.clock.enter("boundary")
        self.strategy.train(self.benchmark.train_stream[task])
        self.clock.enter("evaluation")
        self.strategy.eval(self.benchmark.test_stream[: task + 1])
        self.clock.enter("waiting")
        return Counter(map(tuple, self.passes))

    def result(self):
        """Seconds by phase, and the peak bytes."""
        del self.clock.seconds["waiting"]
        return self.clock.seconds, peak_memory_bytes(self.strategy.device) or 0
