"""What each command does and prints."""

import os
import shlex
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
            (result["settings"]["label"] or result["settings"]["method"])
            + (" (leaks)" if result["leaks"] else ""),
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
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process speaks
        return
    _show_results([result])
    print(f"Wrote result.json and result.png to {folder_of(settings)}")


def audit_command(recipe: str | None = None, **given: Any) -> int:
    """Unless data or a recipe is given, a few digits keep it short."""
    if recipe is None and "data" not in given:
        given = {"data": ["digits"], "per_class": (10, 4), "experiences": 3, **given}
    settings = recipes.resolve(recipe, **given)
    from avalanche_realistic.experiments.assemble import audit_method

    findings = audit_method(settings)
    allowed = [] if settings.online else ["single pass"]
    verdicts = [
        "pass" if f.passed else "multi-pass" if f.check in allowed else "FAIL" for f in findings
    ]
    rows = ((f.check, verdict, f.evidence) for f, verdict in zip(findings, verdicts, strict=True))
    _show(("Check", "Result", "Evidence"), rows)
    return int("FAIL" in verdicts)


def sweep_command(sweep: str, slurm: bool = False, out: str | None = None, **given: Any) -> int:
    from avalanche_realistic.experiments import sweep as sweeps

    folder = Path(out or f"runs/{Path(sweep).stem}").expanduser()
    runs, parameters = sweeps.read_sweep(sweep, folder, **given)
    pending = [settings for settings in runs if not sweeps.is_finished(settings)]
    print(f"Finished runs: {len(runs) - len(pending)} of {len(runs)}.", flush=True)
    if slurm and pending:
        print(f"Queued: {' '.join(sweeps.submit(pending, folder, parameters))}")
        return 0
    failures = 0
    for number, (settings, error) in enumerate(sweeps.run_here(pending), 1):
        outcome = "done" if error is None else f"failed: {error}"
        print(f"{number}/{len(pending)} {Path(str(settings.out)).name} {outcome}", flush=True)
        failures += error is not None
    print(f"{failures} failed. Next: avalanche-realistic report {shlex.quote(str(folder))}")
    return int(failures > 0)


def report_command(folder: str, out: str | None) -> None:
    from avalanche_realistic.experiments.report import report

    print(f"Wrote {report(Path(folder).expanduser(), Path(out).expanduser() if out else None)}")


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
    published = {
        name: recipes.read_named("recipes", name)["published"]
        for name in recipes.shipped("recipes")
    }
    rows = ((n, recipes.published_score(p), p["source"]) for n, p in published.items())
    _show(("Recipe", "Published %", "Source"), rows)
    print(f"Sweeps: {' '.join(recipes.shipped('sweeps'))}")
    print(f"Sources: {_SOURCES}\nBackbones: any timm model, or {_NETS}")


COMMANDS: dict[str, Callable[..., int | None]] = {
    "run": run_command,
    "audit": audit_command,
    "sweep": sweep_command,
    "report": report_command,
    "demo": demo_command,
    "list": list_command,
}
