"""The shipped recipes and sweeps must be the published experiments, and be recorded as such."""

import re
import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import result

from avalanche_realistic.cli import main
from avalanche_realistic.experiments import recipes
from avalanche_realistic.experiments.sweep import read_sweep

ROOT = Path(__file__).parents[1]
WRITTEN = {name: recipes.read_named("recipes", name) for name in recipes.shipped("recipes")}
LEAKS = {"l2p": "batch_voting"} | dict.fromkeys(("gpm", "trgp", "api"), "batch_statistics")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_recipe_does_not_depend_on_defaults_that_differ_from_its_paper(name):
    options = WRITTEN[name]["options"]
    assert {"mean", "std"} <= set(options["transforms"])
    assert options["initialization"] == "paper"


@pytest.mark.parametrize(
    ("name", "runs", "scores"), [("table2", 28, 28), ("table3", 80, 60), ("table4", 40, 40)]
)
def test_a_sweep_has_the_rows_and_scores_of_its_table(name, runs, scores):
    assert len(recipes.read_named("sweeps", name)["seeds"]) == 5
    found = read_sweep(name, Path("out"), seed=3).runs
    assert len(found) == runs
    assert sum(settings.published["matches"] for settings in found) == scores
    for settings in found:
        assert settings.method not in LEAKS or settings.options[LEAKS[settings.method]]
        # An online run's own defaults must not displace the paper's.
        recipe = recipes.resolve(f"{settings.method}_cifar100")
        assert settings.optimizer == recipe.optimizer
        for option in ("transforms", "initialization"):
            assert settings.options[option] == recipe.options[option]
        assert settings.schedule["shape"] == recipe.schedule["shape"]
        if name != "table2":
            assert not settings.benchmark["task_aware"]
            assert settings.benchmark["class_order"] is None


@pytest.fixture
def reproduce():
    """The globals of benchmarks/reproduce.py, set to write to a copy of the page."""
    script = runpy.run_path(str(ROOT / "benchmarks" / "reproduce.py"))["main"].__globals__
    Path("page.md").write_text(script["PAGE"].read_text(encoding="utf-8"), encoding="utf-8")
    script["PAGE"] = Path("page.md")
    return script


def test_the_page_lists_every_comparable_recipe_with_its_published_score(reproduce):
    page = Path("page.md").read_text(encoding="utf-8")
    rows = [row[0].split(" | ") for row in re.finditer(reproduce["ROW"], page, re.MULTILINE)]
    assert {row[0].strip("| `"): row[1] for row in rows} == {
        name: recipes.published_score(recipe["published"])
        for name, recipe in WRITTEN.items()
        if recipe["published"].get("comparable", True)
    }


@pytest.mark.parametrize(("flags", "is_recorded"), [([], True), (["--epochs", "2"], False)])
def test_reproduce_records_a_score_only_for_the_published_experiment(
    reproduce, monkeypatch, flags, is_recorded
):
    Path("toy.yaml").write_text(
        "{method: ncm, data: digits, backbone: mlp, published: {last_accuracy: 0.5, source: Us}}"
    )
    shipped = recipes.shipped
    monkeypatch.setattr(recipes, "shipped", lambda kind: shipped(kind) | {"toy": Path("toy.yaml")})
    # The command runs in this process, which has already paid for the imports.
    reproduce["subprocess"] = Mock(run=lambda command: Mock(returncode=main(command[3:])))
    other, before = "| `other` | 1.00 last | 2.00 last | CPU |\n", "| `toy` | 50.00 last | | |\n"
    Path("page.md").write_text(other + before)

    problem = reproduce["main"](["toy", *flags])

    score = 100 * result("runs/reproduce/toy")["last_accuracy"]
    after = f"| `toy` | 50.00 last | {score:.2f} last | CPU, float32 |\n"
    assert Path("page.md").read_text().replace("GPU", "CPU") == other + (
        after if is_recorded else before
    )
    assert problem == (None if is_recorded else "No score was recorded for toy.")
