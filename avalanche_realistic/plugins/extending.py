"""Getting a trained method ready for classes that its stream did not announce."""

from collections.abc import Sequence

import torch
from torch import nn

from avalanche_realistic.benchmarks import Benchmark
from avalanche_realistic.ops import packed
from avalanche_realistic.plugins.clip.zero_shot import TextPlugin
from avalanche_realistic.plugins.core.component import Component, Size
from avalanche_realistic.plugins.core.method import MethodPlugin
from avalanche_realistic.plugins.core.sizing import fit_to_budget
from avalanche_realistic.plugins.frozen.ridge_head import RidgeHead
from avalanche_realistic.state.exemplars import Exemplars

# A buffer and Strata's sketch can change their size at any time. A rank or a pool of prompts is
# part of what has been learned, and cannot.
_FREE_SIZES = ("memory_size", "budget_mb")


def forget_names(method: MethodPlugin) -> None:
    """Let a method that classifies by names take all of them anew, from its next benchmark."""
    if isinstance(method, TextPlugin):
        method.class_names, method.model.head.named = None, []
        method.model.clear_caches()


def _projection(part: Component) -> RidgeHead | None:
    head = part.model.head if isinstance(part, MethodPlugin) else None
    return head if isinstance(head, RidgeHead) and head.projection is not None else None


def refit_to_budget(
    trained: Sequence[Component],
    untrained: Sequence[Component],
    backbone: nn.Module,
    benchmark: Benchmark,
    budget_mb: float,
) -> list[Size | None]:
    """Size a method and its add-ons for a longer stream, as far as what they have learned allows.

    Returns each part's new size, or ``None`` if it must keep the one that it has.

    :param untrained: The same parts, built anew. They are of no use afterwards.
    :param benchmark: The whole stream, with the tasks that have been learned.
    """
    for old, part in zip(trained, untrained, strict=True):
        if (head := _projection(old)) is not None:  # columns can be dropped, but not added
            columns = range(min(len(head.cross), head.early_features.shape[1]), len(head.cross) + 1)
            part.__dict__["sizes"] = lambda plan, columns=columns: columns
        elif part.size_option not in _FREE_SIZES:
            part.size_option = None
    return fit_to_budget(untrained, backbone, benchmark, budget_mb)


def shrink(part: Component, size: Size) -> None:
    """Drop what a part has loaded beyond a size that :func:`refit_to_budget` has given it."""
    if (head := _projection(part)) is not None:
        _narrow(head, int(size))
    elif part.size_option == "memory_size":
        for held in part.state.children():  # herded exemplars are trimmed when the task ends
            if isinstance(held, Exemplars) and held.offered and len(held) > int(size):
                _thin_out(held, part.state, int(size))


def _thin_out(reservoir: Exemplars, state: nn.Module, size: int) -> None:
    """Keep a uniform sample, with the rows that the state holds for each image, such as logits."""
    kept = torch.randperm(len(reservoir))[:size]
    for name, rows in list(state.named_buffers(recurse=False)):
        if rows.shape[:1] == (len(reservoir),):
            setattr(state, name, rows[kept])
    reservoir.keep(kept)


def _narrow(head: RidgeHead, size: int) -> None:
    """Leave exactly what the head would hold if its projection had only had the first columns."""
    if head.projection is None or size >= len(head.cross):
        return
    head.gram = packed.pack(packed.unpack(head.gram)[:size, :size])
    head.projection, head.cross = head.projection[:, :size].clone(), head.cross[:size].clone()
    head.room = min(head.room, size // 2)  # its next samples drop the features beyond that
    head.clear_caches()
