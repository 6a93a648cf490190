"""Nested tensors and plain values in one checked safetensors file. Nothing is pickled."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_128

from avalanche_realistic.files import replacing
from avalanche_realistic.state.fingerprint import raw_bytes

FORMAT_VERSION = 4


class DamagedCheckpoint(ValueError):
    """A file is not as it was written."""


def checksum(tensors: dict[str, Tensor], text: str = "") -> str:
    """Return a hash of the tensors' names and bytes, and of a text."""
    digest = xxh3_128(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


def write(path: str | PathLike[str], content: object) -> None:
    """Store dictionaries, lists and sets of tensors and JSON values, atomically."""
    tensors: dict[str, Tensor] = {}
    storages = set()

    def encode(value: object, name: str) -> object:
        if isinstance(value, Tensor):  # safetensors refuses tied weights unless they are copied
            tied = value.untyped_storage().data_ptr() in storages
            storages.add(value.untyped_storage().data_ptr())
            tensors[name] = value.detach().to("cpu", copy=tied).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, encode(item, f"{name}/{key}")] for key, item in value.items()]}
        if isinstance(value, set):
            return {"set": sorted(value)}
        if isinstance(value, list | tuple):
            return [encode(item, f"{name}/{index}") for index, item in enumerate(value)]
        return value

    text = json.dumps({"format_version": FORMAT_VERSION, "content": encode(content, "")})
    with replacing(Path(path)) as scratch:
        try:
            save_file(tensors, scratch, {"header": text, "checksum": checksum(tensors, text)})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def read(path: str | PathLike[str], device: torch.device | str = "cpu") -> Any:
    """Return the content that :func:`write` stored, with its tensors on ``device``."""
    if Path(path).is_dir():
        raise IsADirectoryError(
            f"{path} is a folder, but a checkpoint is a file. That of a run is "
            f"{Path(path, 'state.safetensors')}."
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged: {error}") from error
    if metadata.get("checksum") != checksum(tensors, metadata.get("header", "")):
        raise DamagedCheckpoint(f"{path} is damaged, or is not one of our checkpoints.")
    header = json.loads(metadata["header"])
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer avalanche-realistic. Upgrade to open it.")

    def decode(value: object) -> object:
        match value:
            case {"tensor": name}:
                return tensors[name].to(device)
            case {"dict": items}:
                return {key: decode(item) for key, item in items}
            case {"set": items}:
                return set(items)
            case list():
                return [decode(item) for item in value]
        return value

    return decode(header["content"])
