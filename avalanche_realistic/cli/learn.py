"""Add a source to a trained model, and save the result in a new folder."""

from argparse import ArgumentParser

from rich.console import Console

from avalanche_realistic.cli.trained import add_run, open_run
from avalanche_realistic.experiments.settings import Plain

_OF_LEARN = ("memory_budget", "test_share", "root", "download")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the run, the source and the new folder."""
    add_run(parser)
    parser.add_argument("source", help="Anything that `run --data` takes.")
    parser.add_argument("--out", required=True, metavar="DIR", help="A new folder for the model.")
    parser.add_argument(
        "--test-share",
        type=float,
        metavar="SHARE",
        help="Held out of a source without test images. By default as in the run; 0 learns all.",
    )
    parser.add_argument("--memory-budget", type=float, metavar="MB", help="By default the run's.")
    parser.add_argument("--root", help="Where named sources are kept.")
    parser.add_argument("--download", action="store_true", help="Fetch a missing named source.")


def main(run: str, source: str, out: str, **options: object) -> None:
    """Learn the source, save the model, and print what was added."""
    from avalanche_realistic.evaluation import MemoryBudgetExceeded
    from avalanche_realistic.experiments.loading import require_free

    require_free(out)
    given: Plain = {name: options.pop(name) for name in _OF_LEARN if name in options}
    learner = open_run(run, options)
    try:
        learner.learn(source, console=Console(stderr=True), **given)
    except MemoryBudgetExceeded as error:
        raise ValueError(error) from error
    learner.save(out)
    lesson = learner.lessons[-1]
    print(
        f"Learned {lesson.training_images:,} images of {len(lesson.new_classes)} new and "
        f"{len(lesson.known_classes)} known classes. The model holds {lesson.memory_mb:,.2f} MB."
    )
    if lesson.accuracy is not None:
        print(f"Accuracy on the source's {lesson.test_images:,} test images: {lesson.accuracy:.2%}")
    print(f"Wrote {out}")
