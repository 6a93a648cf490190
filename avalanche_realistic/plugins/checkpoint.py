"""A method's state at an experience boundary, in one safetensors file. Nothing is pickled."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from xxhash import xxh3_128

from avalanche_realistic.files import replacing
from avalanche_realistic.models.cache import raw_bytes
from avalanche_realistic.plugins.base import MethodPlugin, method_of

FORMAT_VERSION = 1


def _state(plugin: MethodPlugin) -> tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]:
    """The module that holds it all, its tensors to store, and those of a frozen backbone."""
    whole = nn.ModuleDict({"model": plugin.model, "method": plugin.state})
    tensors = whole.state_dict()
    names = [n for n in tensors if plugin.model.frozen and n.startswith("model.backbone.")]
    return whole, tensors, {name: tensors.pop(name) for name in names}


def _checksum(tensors: dict[str, Tensor], text: str = "") -> str:
    digest = xxh3_128(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


def save_state(strategy: Any, path: str | PathLike[str], extra: Any = None) -> None:
    """Write what the strategy's method has learned, atomically. A frozen backbone is left out.

    :param extra: Plain values to store too. :func:`load_state` returns them.
    """
    plugin = method_of(strategy)
    _, held, frozen = _state(plugin)
    tensors: dict[str, Tensor] = {}
    storages = set()
    for name, tensor in held.items():  # safetensors refuses tied weights unless they are copied
        tied = tensor.untyped_storage().data_ptr() in storages
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.to("cpu", copy=tied).contiguous()
    header = {
        "format_version": FORMAT_VERSION,
        "method": type(plugin).__name__,
        "backbone": _checksum(frozen),
        "clock": {k: v for k, v in vars(strategy.clock).items() if isinstance(v, int)},
        "extra": extra,
    }
    text = json.dumps(header)
    with replacing(Path(path)) as scratch:
        try:
            save_file(tensors, scratch, {"header": text, "checksum": _checksum(tensors, text)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load_state(strategy: Any, path: str | PathLike[str]) -> Any:
    """Restore :func:`save_state` into a strategy with the same plugin settings and backbone."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"The checkpoint {path} is damaged: {error}") from error
    if metadata.get("checksum") != _checksum(tensors, metadata.get("header", "")):
        raise ValueError(f"{path} is damaged, or was not written by save_state.")
    header = json.loads(metadata["header"])
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer avalanche-realistic. Upgrade to open it.")

    plugin = method_of(strategy)
    whole, held, frozen = _state(plugin)
    if header["method"] != type(plugin).__name__ or held.keys() != tensors.keys():
        raise ValueError(
            f"{path} holds a {header['method']} that does not fit this {type(plugin).__name__}. "
            "Use the plugin, settings and backbone that it was saved with."
        )
    if header["backbone"] != _checksum(frozen):
        raise ValueError(f"{path} was learned on other backbone weights than this model has.")
    with torch.no_grad():
        whole.load_state_dict(tensors, strict=False)
    whole.eval()
    vars(strategy.clock).update(header["clock"])
    return header["extra"]
