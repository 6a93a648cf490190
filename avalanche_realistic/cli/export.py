"""Write a trained model as a torch.export program, or as ONNX."""

from argparse import ArgumentParser

from avalanche_realistic.cli.trained import add_run, add_task, open_run


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the run and the file."""
    add_run(parser)
    parser.add_argument("file", help="Its suffix, .pt2 or .onnx, chooses the format.")
    add_task(parser)


def main(run: str, file: str, task: int | None = None, **options: object) -> None:
    """Export the model, with its preprocessing and class names."""
    open_run(run, {"device": "cpu"} | options).export(file, task)
    print(f"Wrote {file}")
