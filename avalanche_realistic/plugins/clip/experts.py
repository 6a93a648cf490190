"""A mixture of adapters, with a noisy top-k router for each task or one for all."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_realistic.models.tuning import ADAPTER_SCALE, Adapter
from avalanche_realistic.state.declarations import GrowingRows, Stateful


class Experts(Stateful):
    """The mixture of adapters in one block. A sequence's first token chooses its experts."""

    routers: GrowingRows  # routers x (scores, noise) x width x experts
    adapters: Sequence[Adapter]
    frozen: list[int]
    uses: Tensor | None  # while set, training counts each expert's selections

    def __init__(self, width: int, count: int, top_k: int, rank: int, dropout: float) -> None:
        super().__init__()
        self.top_k, self.dropout = top_k, dropout
        adapters = nn.ModuleList(Adapter(width, rank) for _ in range(count))
        self.declare(
            "parameter", adapters=adapters, routers=GrowingRows("parameter", 2, width, count)
        )
        self.declare("bookkeeping", frozen=[])
        self.declare("bookkeeping", lifetime="task", uses=None)
        self.add_router()

    def add_router(self) -> None:
        """Fix the routers so far, and add one that learns."""
        self.routers.grow(torch.zeros(1, *self.routers.live.shape[1:]))

    def start_counting(self) -> None:
        """Hold the frozen experts still, and count how often each expert is chosen."""
        if self.uses is None:
            self.uses = self.routers.live.new_zeros(len(self.adapters), dtype=torch.long)
        for index in self.frozen:
            self.adapters[index].requires_grad_(False)

    def freeze_most_used(self, count: int) -> None:
        """Mark so many of the most chosen experts as frozen."""
        if self.uses is not None:
            ranked = self.uses.argsort(descending=True, stable=True)
            self.frozen = sorted({*self.frozen, *ranked[:count].tolist()})
        self.uses = None

    def gates(self, first_tokens: Tensor, router: int) -> tuple[Tensor, Tensor]:
        """Return each sequence's ``top_k`` gates, and their experts."""
        scores, spread = first_tokens @ self.routers()[router]
        if self.training:
            scores = scores + torch.randn_like(scores) * (F.softplus(spread) + 0.01)
        best, chosen = scores.topk(self.top_k)
        if self.training and self.uses is not None:
            self.uses += F.one_hot(chosen, len(self.adapters)).sum((0, 1))
        return best.softmax(1), chosen

    def forward(self, x: Tensor, router: int = -1) -> Tensor:
        """Return the chosen experts, fused into one wider adapter whose hidden units are gated."""
        gates, chosen = self.gates(x[:, 0], router)
        parts = ((a.down.weight, a.down.bias, a.up.weight.T, a.up.bias) for a in self.adapters)
        tables = [torch.stack(part) for part in zip(*parts, strict=True)]
        if self.top_k == len(self.adapters):  # then all sequences share one pair of matrices
            gates = torch.empty_like(gates).scatter(1, chosen, gates)
        else:
            tables = [F.embedding(chosen, t.flatten(1)).unflatten(2, t.shape[1:]) for t in tables]
        down, down_bias, up, up_bias = tables
        gates = ADAPTER_SCALE * gates[:, None]
        hidden = (x @ down.flatten(-3, -2).mT + down_bias.flatten(-2).unsqueeze(-2)).relu()
        hidden = F.dropout(hidden, self.dropout, self.training)
        hidden = hidden * gates.repeat_interleave(down.shape[-2], dim=2)
        return hidden @ up.flatten(-3, -2) + gates @ up_bias
