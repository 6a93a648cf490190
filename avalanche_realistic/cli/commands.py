"""What each command does and prints."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from avalanche_realistic.experiments import recipes
from avalanche_realistic.experiments.folder import folder_of

_SOURCES = (
    "cifar10 cifar100 mnist fashion_mnist svhn notmnist tiny_imagenet imagenet_r cub200 digits"
)
_NETS = "mlp alexnet5 cifar_resnet32 cifar_resnet32_signed cifar_resnet18 cifar_resnet18_slim"


def _show(columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = False) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for column in table.columns[1:]:
        column.justify = "right" if numbers else "left"
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)


def _show_results(results: Sequence[dict[str, Any]]) -> None:
    def row(result: dict[str, Any]) -> list[str]:
        scores = (result[name] for name in ("last_accuracy", "average_accuracy", "forgetting"))
        return [
            result["settings"]["method"] + (" (leaks)" if result["leaks"] else ""),
            *("-" if score is None else f"{100 * score:.2f}" for score in scores),
            f"{result['memory']['total_bytes'] / 1e6:,.2f}",
            str(result["train_passes"]),
            f"{result['seconds']:,.0f}",
        ]

    columns = "Method", "Last %", "Average %", "Forgetting", "MB", "Passes", "Seconds"
    _show(columns, map(row, results), numbers=True)


def run_command(recipe: str | None = None, **given: Any) -> None:
    settings = recipes.resolve(recipe, **given)
    from avalanche_realistic.evaluation import MemoryBudgetExceeded
    from avalanche_realistic.experiments.run import run

    try:
        result = run(settings, Console(stderr=True))
    except MemoryBudgetExceeded as error:
        raise ValueError(error) from error
    _show_results([result])
    print(f"Wrote result.json and result.png to {folder_of(settings)}")


def demo_command(out: str, device: str | None) -> None:
    from avalanche_realistic.experiments.demo import demo

    _show_results(demo(Path(out), Console(stderr=True), device))
    print(f"The picture is {Path(out, 'demo.png')}")


def list_command(method: str | None) -> None:
    if method is not None:
        from avalanche_realistic.experiments.assemble import describe_options

        _show(("--options.", "Default", ""), describe_options(method))
        return
    _show(("Method", ""), ((name, method.summary) for name, method in recipes.methods().items()))
    published = {name: recipes.read_recipe(name)["published"] for name in recipes.shipped_recipes()}
    rows = ((n, recipes.published_score(p), p["source"]) for n, p in published.items())
    _show(("Recipe", "Published %", "Source"), rows)
    print(f"Sources: {_SOURCES}\nBackbones: any timm model, or {_NETS}")


COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_command,
    "demo": demo_command,
    "list": list_command,
}
