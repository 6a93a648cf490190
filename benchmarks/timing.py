"""One run through Naive, split into phases, and the bare loop that it is held against."""

import time
from collections import Counter
from contextlib import nullcontext

import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from avalanche_realistic.evaluation import continual_metrics
from avalanche_realistic.evaluation.compute import peak_memory_bytes
from avalanche_realistic.experiments import assemble
from avalanche_realistic.experiments.recipes import resolve
from avalanche_realistic.models.backbone import create_backbone
from avalanche_realistic.models.cache import FeatureCache
from avalanche_realistic.ops.linear import fast_linears
from avalanche_realistic.plugins.base import method_of


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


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


def time_run(recipe):
    """Seconds by phase, the peak bytes, and the bare loop's seconds. Building the model is free."""
    settings, passes = resolve(recipe), Counter()
    method, clock = assemble.make_method(settings), Clock()
    method.plugin.cache = FeatureCache()  # in memory, so that no run profits from an earlier one
    benchmark = assemble.make_tasks(settings)
    clock.enter("building")
    strategy = assemble.make_strategy(settings, method, benchmark, [clock], continual_metrics())

    def count(module, inputs):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            passes[inputs[0].shape, torch.is_grad_enabled()] += 1

    with nn.modules.module.register_module_forward_pre_hook(count):
        for task, experience in enumerate(benchmark.train_stream):
            clock.enter("boundary")
            strategy.train(experience)
            clock.enter("evaluation")
            strategy.eval(benchmark.test_stream[: task + 1])
    clock.enter("done")
    del clock.seconds["building"]
    peak = peak_memory_bytes(strategy.device) or 0
    return clock.seconds, peak, bare_seconds(settings, passes, strategy.model.frozen)


def bare_seconds(settings, passes, frozen):
    """Each kind of pass is warmed up, timed a few times, and multiplied by its count."""
    model = create_backbone(settings.backbone, pretrained=False).to(settings.device)
    model = getattr(model, "visual", model).requires_grad_(not frozen)
    arguments = dict(settings.optimizer)
    optimizer = getattr(torch.optim, arguments.pop("name"))(model.parameters(), **arguments)
    is_transformer = settings.backbone.lower().startswith("vit")

    def run(images, learns):
        with (
            torch.set_grad_enabled(learns),
            torch.autocast(images.device.type, torch.bfloat16, settings.precision == "bfloat16"),
            fast_linears(images) if is_transformer else nullcontext(),
        ):
            output = model(images)
        if learns:
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()

    total = 0
    for (shape, learns), count in passes.items():
        images = torch.rand(shape, device=settings.device, requires_grad=learns and frozen)
        model.train(learns)
        run(images, learns)
        started, repeats = now(), min(count, max(3, count // 3))
        for _ in range(repeats):
            run(images, learns)
        total += (now() - started) * count / repeats
    return total
