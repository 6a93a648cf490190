"""Putting the user's model inside a method's, with the add-ons and beside other plugins."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from avalanche_realistic.models import parallel
from avalanche_realistic.models.backbone import as_backbone
from avalanche_realistic.models.classifier import Classifier
from avalanche_realistic.models.preprocess import Preprocessor
from avalanche_realistic.plugins.core import compatibility
from avalanche_realistic.plugins.core.addon import AddonPlugin
from avalanche_realistic.plugins.core.criterion import guard_criterion
from avalanche_realistic.strategy import Strategy

if TYPE_CHECKING:
    from avalanche_realistic.plugins.core.method import MethodPlugin


def build_model(method: "MethodPlugin", backbone: nn.Module) -> Classifier:
    """Return the method's classifier around the backbone, with its preprocessing and execution."""
    model = method.build(backbone)
    if not isinstance(model, Classifier):
        raise ValueError(f"{type(method).__name__}.build must return a Classifier, not {model!r}.")
    model.encoder.execution = method.execution
    model.paper_start = method.initialization == "paper"
    model.prepare = Preprocessor(model.encoder.input_spec, method.transforms, method.preprocess)
    return model


def move_to_device(method: "MethodPlugin", strategy: Strategy) -> None:
    """Move the model and all state to the strategy's device, in float64 if the backbone is."""
    is_double = any(weight.dtype == torch.float64 for weight in method.model.backbone.parameters())
    for module in (method.model, *(part.state for part in (method, *method.addons))):
        module.to(strategy.device, torch.float64 if is_double else None)


def attach(method: "MethodPlugin", strategy: Strategy) -> None:
    """Check the strategy, and at the first call build the model and make it the strategy's."""
    addons = [plugin for plugin in strategy.plugins if isinstance(plugin, AddonPlugin)]
    if strategy.model is not method.model:
        _check_first_use(method, strategy)
    compatibility.check_plugins(method, strategy)
    guard_criterion(strategy)
    if strategy.model is not method.model:
        method.training.backbone_weights = {id(w) for w in strategy.model.parameters()}
        method.model = build_model(method, strategy.model).train(strategy.is_training)
        strategy.model = method.model
    elif addons == method.addons:
        return
    for addon in addons:
        if addon not in method.addons:
            if hasattr(addon, "method"):
                raise ValueError(f"This {type(addon).__name__} belongs to another strategy.")
            addon.attach_to(method)
    method.addons = addons
    move_to_device(method, strategy)


def _check_first_use(method: "MethodPlugin", strategy: Strategy) -> None:
    name, backbone = type(method).__name__, strategy.model
    if method.model is not None:
        raise ValueError(f"This {name} belongs to another model. Make one for each strategy.")
    if isinstance(backbone, Classifier) and not compatibility.has_second_method(strategy):
        raise ValueError(f"{name} needs a plain backbone: pass this model's `.backbone`.")
    if parallel.processes() > 1 and not method.several_processes:
        raise ValueError(f"{name} runs in one process, but several were started.")
    compatibility.check_model(name, backbone)
    method.check_backbone(backbone)
    if method.execution.checkpointing and not as_backbone(backbone).has_blocks:
        raise ValueError(
            "Gradient checkpointing needs a timm ViT or EVA, or a CLIP transformer, but "
            f"found {as_backbone(backbone).description}. Switch checkpointing off."
        )
