"""A short comparison of methods that needs no data set."""

from pathlib import Path

from rich.console import Console

from avalanche_realistic.experiments.figure import draw
from avalanche_realistic.experiments.recipes import resolve
from avalanche_realistic.experiments.run import run
from avalanche_realistic.experiments.settings import Plain

METHODS = ("finetune", "ncm", "ranpac", "strata")
COMMON: Plain = {
    "data": ["digits"],
    "experiences": 5,
    "per_class": (60, 20),
    "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "online": True,
}


def demo(out: Path, console: Console, device: str | None = None) -> list[Plain]:
    """Run each method online on five pairs of digits, and draw them together."""
    results = [
        run(resolve(method=method, out=str(out / method), device=device, **COMMON), console)
        for method in METHODS
    ]
    draw(results, out / "demo.png")
    return results
