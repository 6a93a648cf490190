"""Joining the other processes that ``torchrun`` has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes that ``torchrun`` started, for the length of a ``with`` block."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def total(value: int) -> int:
    """Return the sum of a count over the processes."""
    if not dist.is_initialized():
        return value
    counts = [0] * dist.get_world_size()
    dist.all_gather_object(counts, value)
    return sum(counts)
