"""The command line's grammar."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from docstring_parser import parse as parse_docstring
from jsonargparse import get_loader

from avalanche_realistic import __version__
from avalanche_realistic.experiments.settings import Settings
from avalanche_realistic.messages import unknown

_NESTED = ("benchmark", "options", "optimizer", "schedule")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """One flag for each field. Values stay as typed; the settings' own types convert them."""
    helps = {p.arg_name: p.description for p in parse_docstring(Settings.__doc__ or "").params}
    for field in fields(Settings):
        flag, text = "--" + field.name.replace("_", "-"), helps[field.name]
        if field.name in _NESTED:
            parser.add_argument(f"{flag}.KEY", metavar="VALUE", help=text)
        elif field.type is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif field.name == "data":
            parser.add_argument(flag, nargs="+", metavar="SOURCE", help=text)
        elif field.name != "published":
            choices = get_args(field.type) if get_origin(field.type) is Literal else None
            parser.add_argument(flag, choices=choices, help=text)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole parser, and those of the commands that take a run's settings."""
    parser = argparse.ArgumentParser(
        "avalanche-realistic", description="Continual learning under realistic constraints."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="compare a few methods on embedded data")
    demo.add_argument("--out", default="runs/demo", help="The folder for the results.")
    demo.add_argument("--device", help="By default CUDA, else MPS, else the CPU.")

    purposes = {
        "run": "train and evaluate one method",
        "audit": "check a method for leaks, rereading and hidden state",
        "sweep": "make many runs; a setting given here applies to all",
    }
    quiet: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    with_settings = {n: commands.add_parser(n, help=text, **quiet) for n, text in purposes.items()}
    for name, command in with_settings.items():
        if name == "sweep":
            command.add_argument("sweep", help="A name from `list`, or a YAML file.")
            command.add_argument("--slurm", action="store_true", help="Queue a Slurm array.")
        else:
            command.add_argument("recipe", nargs="?", help="A name from `list`, or a YAML file.")
        _add_settings(command)

    report = commands.add_parser("report", help="write tables, figures and a page from runs")
    report.add_argument("folder", help="Every run in and below it is used.")
    report.add_argument("--out", help="By default report/ in that folder.")

    listing = commands.add_parser("list", help="show the methods, recipes, sweeps and sources")
    listing.add_argument("method", nargs="?", help="Show this method's options instead.")
    return parser, with_settings


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the values that were given for it."""
    parser, with_settings = _parsers()
    if arguments and (command := with_settings.get(arguments[0])):
        known = list(command._option_string_actions)
        for flag in dict.fromkeys(
            word.split("=")[0] for word in arguments if word.startswith("--")
        ):
            if flag[2:].partition(".")[0] in _NESTED and flag not in known:
                command.add_argument(flag, type=get_loader("yaml"), help=argparse.SUPPRESS)
            elif flag not in known:
                command.error(str(unknown("argument", flag, known)))
    values: dict[str, Any] = {}
    for key, value in vars(parser.parse_args(arguments)).items():
        *path, last = key.split(".")
        place = values
        for step in path:
            place = place.setdefault(step, {})
        place[last] = value
    return values.pop("command"), values
