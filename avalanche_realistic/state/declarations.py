"""The one declaration of what a method keeps between experiences."""

import json
from typing import Any, Literal

import torch
from torch import Tensor, nn

Kind = Literal["image", "feature", "model", "parameter", "prompt"]


class Stateful(nn.Module):
    """A module whose tensors have a storage kind and may change their shape as it learns.

    Memory accounting reads ``storage_kinds``. Device moves and checkpoints work as for any
    module, except that loading first gives each declared tensor the saved shape.

    :ivar derived: Values that can be recomputed from the declared ones. They are listed as a
        cache, never saved, and dropped when the module is loaded or moved.
    """

    def __init__(self) -> None:
        super().__init__()
        self.storage_kinds: dict[str, str] = {"derived": "cache"}
        self.derived: dict[str, Any] = {}
        self._noted: list[str] = []

    def declare(self, kind: Kind, **values: Tensor | nn.Module | None) -> None:
        """Keep tensors, parameters or whole modules as attributes, charged as ``kind``."""
        for name, value in values.items():
            self.storage_kinds[name] = kind
            if isinstance(value, nn.Parameter | nn.Module):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)

    def note(self, **values: Any) -> None:
        """Keep bookkeeping, such as class ids, as attributes: saved as JSON, and not charged."""
        for name, value in values.items():
            self._noted.append(name)
            self.storage_kinds[name] = "bookkeeping"
            setattr(self, name, value)

    def get_extra_state(self) -> Tensor:
        text = json.dumps({name: getattr(self, name) for name in self._noted})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        for name, value in json.loads(bytes(state.tolist())).items():
            setattr(self, name, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.derived.clear()
        for name in self.storage_kinds:
            held, saved = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(held, Tensor) and saved is not None and held.shape != saved.shape:
                dtype = saved.dtype if held.dtype == torch.uint8 else held.dtype  # see Exemplars
                resized = held.new_empty(saved.shape, dtype=dtype)
                if isinstance(held, nn.Parameter):
                    resized = nn.Parameter(resized, held.requires_grad)
                setattr(self, name, resized)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # Avalanche calls .to() before every experience; only a real move outdates the cache.
        def places() -> set[Any]:
            return {(t.device, t.dtype) for t in (*self.parameters(), *self.buffers())}

        before = places() if self.derived else None
        super()._apply(fn, recurse)
        if before and before != places():
            self.derived.clear()
        return self


class GrowingRows(Stateful):
    """A table in which only the newest rows learn.

    The others are a buffer, so neither weight decay nor momentum can move them.
    """

    fixed: Tensor
    live: nn.Parameter

    def __init__(self, kind: Kind, *row_shape: int) -> None:
        super().__init__()
        empty = torch.empty(0, *row_shape)
        self.declare(kind, fixed=empty, live=nn.Parameter(empty.clone()))

    def forward(self) -> Tensor:
        return torch.cat([self.fixed, self.live])

    def regroup(self, fixed: Tensor, live: Tensor) -> None:
        self.fixed = fixed.detach().to(self.fixed, copy=True)
        self.live = nn.Parameter(live.detach().to(self.fixed, copy=True))

    def grow(self, rows: Tensor) -> None:
        """Fix all present rows, and add ``rows`` to learn."""
        self.regroup(self(), rows)
