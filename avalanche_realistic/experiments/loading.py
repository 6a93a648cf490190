"""A finished run as a plain module."""

from os import PathLike
from pathlib import Path

from torch import nn

from avalanche_realistic.experiments import assemble, released
from avalanche_realistic.experiments.folder import read_json
from avalanche_realistic.experiments.resume import STATE
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.models.backbone import names_function
from avalanche_realistic.plugins import load_state


def load_model(folder: str | PathLike[str], device: str = "cpu") -> nn.Module:
    """The run's model, in evaluation mode: images in [0, 1] in, logits by class id out.

    Its ``class_names`` are the benchmark's. Neither the data nor a GPU is needed.
    """
    result = read_json(Path(folder, "result.json"))
    settings = Settings(**result["settings"] | {"device": device, "compile": False})
    code = [name for name in (settings.method, *settings.addons) if ":" in name]
    if code := [*code, *filter(names_function, [settings.backbone])]:
        raise ValueError(
            f"{folder} names the code {code[0]}, which a result file may not make us "
            "import. Build that strategy yourself, and call load_state on it."
        )
    if "identity" not in result:
        settings = released.with_options(settings)
    method = assemble.make_method(settings)
    for option, size in result["sized"].items():
        method.parts[option].resize(size)
    strategy = assemble.make_strategy(settings, method)
    load_state(strategy, Path(folder, STATE))
    strategy.model.class_names = result["class_names"]
    return strategy.model
