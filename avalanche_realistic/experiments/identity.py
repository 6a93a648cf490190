"""A run's identity: all that decides its result. Resuming, sweeps and reports share this one.

It holds the deciding ``settings``, with every option of the method; hashes of the ``data``, the
pretrained ``weights`` and a user's ``code``; and the ``version`` that began the run. A path counts
by what it holds, not by how it is spelled.
"""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import avalanche_realistic
from avalanche_realistic.experiments.settings import Plain, Settings
from avalanche_realistic.experiments.user_code import call_backbone, code_digest

if TYPE_CHECKING:
    from torch import Tensor, nn

LOCAL_WEIGHTS = "local-dir:"
OWN_FILE = "a file"
# Where and how a run executes, or is reported. A change in these leaves it the same run.
INCIDENTAL = (
    *("reference", "published", "as_published", "eval_batch_size", "device", "workers", "threads"),
    *("compile", "gradient_checkpointing", "root", "download", "cache", "checkpoint_every"),
    *("wandb", "wandb_group", "out", "count_flops"),
)
_CONTENTS = {
    "data": "data content",
    "weights": "pretrained weights",
    "code": "the backbone's or the method's code",
}


def deciding(settings: Settings, leaks: bool = False) -> Plain:
    """Return the settings that decide the result, without the paths.

    :param leaks: Whether a prediction depends on its batch mates, and so on their number.
    """
    values = {k: v for k, v in settings.as_plain().items() if k not in ("data", *INCIDENTAL)}
    if settings.weights:  # which file it is shows in the hash of the weights
        values["weights"] = OWN_FILE
    if settings.backbone.startswith(LOCAL_WEIGHTS):
        values["backbone"] = LOCAL_WEIGHTS
    if isinstance(values["benchmark"].get("class_names"), str):
        del values["benchmark"]["class_names"]
    return values | ({"eval_batch_size": settings.eval_batch_size} if leaks else {})


def weights_digest(settings: Settings, backbone: "nn.Module") -> str | None:
    """Hash an untrained backbone's given weights, and how its images are prepared.

    Random weights follow from the seed, so they are left out and seeds can be averaged.
    """
    from avalanche_realistic.models.backbone import as_backbone, names_function
    from avalanche_realistic.models.backbones.weights import WeightsFile
    from avalanche_realistic.models.nets import NETS
    from avalanche_realistic.state.tensor_file import checksum

    name, tensors = settings.backbone, backbone.state_dict()
    if names_function(name):
        tensors = tensors if settings.weights else _not_random(tensors, name)
    elif not settings.weights and (not settings.pretrained or name in NETS):
        return None
    elif settings.image_size:  # position embeddings are interpolated, which machines round apart
        stored = WeightsFile(settings.weights).tensors_for(backbone) if settings.weights else {}
        tensors = {key: tensor for key, tensor in tensors.items() if "pos" not in key}
        tensors |= {key: tensor for key, tensor in stored.items() if "pos" in key}
    return checksum(tensors, json.dumps(asdict(as_backbone(backbone).input_spec)))


def _not_random(tensors: "dict[str, Tensor]", function: str) -> "dict[str, Tensor]":
    """Keep the tensors that a second call of the user's function gives again."""
    import torch

    with torch.random.fork_rng():
        again = call_backbone(function).state_dict()
    return {key: tensor for key, tensor in tensors.items() if tensor.equal(again[key])}


def users_code(settings: Settings) -> str | None:
    """Hash the code of the method, the add-ons and the backbone, where those are a user's own."""
    from avalanche_realistic.models.backbone import names_function

    names = settings.method, *settings.addons, *filter(names_function, [settings.backbone])
    return " ".join(filter(None, map(code_digest, names))) or None


def of_run(settings: Settings, *, leaks: bool, data: str, weights: str | None) -> Plain:
    """Return the identity of a run that begins now.

    :param settings: With all of the method's options, defaults included.
    """
    return {
        "settings": deciding(settings, leaks),
        "data": data,
        "weights": weights,
        "code": users_code(settings),
        "version": avalanche_realistic.__version__,
    }


def data_by_name(result: Plain) -> str:
    """Describe a run's data as far as 0.2.0 did: by the test images' hash and the files' names."""
    return " ".join([result["data_digest"], *(Path(n).name for n in result["settings"]["data"])])


def of_result(result: Plain) -> Plain:
    """Return the identity of a finished run, as far as its ``result.json`` tells it."""
    if "identity" in result:
        return result["identity"]
    # Up to 0.2.0 only the test images were hashed, so names stand in for the rest.
    settings = Settings(**result["settings"])
    is_local = settings.backbone.startswith(LOCAL_WEIGHTS)
    return {
        "settings": deciding(settings, bool(result["leaks"])),
        "data": data_by_name(result),
        "weights": Path(settings.backbone.removeprefix(LOCAL_WEIGHTS)).name if is_local else None,
        "code": None,
        "version": result["versions"]["avalanche-realistic"],
    }


def flatten(values: Plain, prefix: str = "") -> Plain:
    """Turn nested settings into dotted keys.

    >>> flatten({"seed": 0, "optimizer": {"lr": 0.1}})
    {'seed': 0, 'optimizer.lr': 0.1}
    """
    flat: Plain = {}
    for key, value in values.items():
        # An add-on without options is still there.
        is_nested = isinstance(value, dict) and (value or not prefix)
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def changed_settings(before: Plain, now: Plain, ignore_new: bool = False) -> list[str]:
    """Describe each setting that differs.

    :param ignore_new: Pass over options that did not exist before.
    """
    old, new = flatten(before), flatten(now)
    of_addons = (f"addons.{name}." for name in before.get("addons", ()))
    options = ("options.", *of_addons) if ignore_new else ()
    added = [key for key in new if not key.startswith(options)]
    keys = (key for key in dict.fromkeys([*old, *added]) if old.get(key) != new.get(key))
    return [f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in keys]


def differences(before: Plain, now: Plain) -> list[str]:
    """Describe what forbids going on with a run. A later version may finish it."""
    upgraded = before["version"] != now["version"]
    changes = changed_settings(before["settings"], now["settings"], ignore_new=upgraded)
    return changes or [f"{name} changed" for k, name in _CONTENTS.items() if before[k] != now[k]]


def short_hash(value: object) -> str:
    """Hash plain values to eight characters, for a folder's name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
