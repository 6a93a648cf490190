"""Compare a few methods on embedded data."""

from argparse import ArgumentParser
from pathlib import Path

from rich.console import Console

from avalanche_realistic.cli.printing import show_results


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the folder and the device."""
    parser.add_argument("--out", help="The folder for the results. By default runs/demo.")
    parser.add_argument("--device", help="By default CUDA, else MPS, else the CPU.")


def main(out: str = "runs/demo", device: str | None = None) -> None:
    """Make the runs, and print their results."""
    from avalanche_realistic.experiments.demo import demo

    show_results(demo(Path(out), Console(stderr=True), device))
    print(f"The picture is {Path(out, 'demo.png')}")
