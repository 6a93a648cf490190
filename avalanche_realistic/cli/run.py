"""Train and evaluate one method."""

import os
from argparse import ArgumentParser

from rich.console import Console

from avalanche_realistic.cli.arguments import NAME_OR_FILE, add_settings
from avalanche_realistic.cli.printing import show_results
from avalanche_realistic.experiments import recipes
from avalanche_realistic.experiments.folder import folder_of


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the recipe and the settings."""
    parser.add_argument("recipe", nargs="?", help=NAME_OR_FILE)
    add_settings(parser)


def main(recipe: str | None = None, **given: object) -> None:
    """Make the run or go on with it, and print its result."""
    settings = recipes.resolve(recipe, **given)
    from avalanche_realistic.evaluation import MemoryBudgetExceeded
    from avalanche_realistic.experiments.run import run

    try:
        result = run(settings, Console(stderr=True))
    except MemoryBudgetExceeded as error:
        raise ValueError(error) from error
    if os.environ.get("RANK", "0") == "0":  # under torchrun, the first process speaks
        show_results([result])
        print(f"Wrote result.json and result.png to {folder_of(settings)}")
