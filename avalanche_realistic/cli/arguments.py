"""The grammar that the commands share."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import ModuleType
from typing import Literal, get_args, get_origin

from docstring_parser import parse as parse_docstring

from avalanche_realistic import __version__
from avalanche_realistic.experiments.settings import TEXT_OPTIONS, Plain, Settings, nested
from avalanche_realistic.experiments.yaml_files import parse_yaml
from avalanche_realistic.messages import unknown

_NESTED = ("benchmark", "options", "optimizer", "schedule")
NAME_OR_FILE = "A name from `list`, or a YAML file."


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting. Values stay as typed; the settings' own types convert them."""
    helps = {p.arg_name: p.description for p in parse_docstring(Settings.__doc__ or "").params}
    for field in fields(Settings):
        flag, text = "--" + field.name.replace("_", "-"), helps[field.name]
        if field.name in _NESTED:
            parser.add_argument(f"{flag}.KEY", metavar="VALUE", help=text)
        elif field.type is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif field.name == "data":
            parser.add_argument(flag, nargs="+", metavar="SOURCE", help=text)
        elif field.name == "addons":
            parser.add_argument("--with", action="extend", nargs="+", metavar="ADD-ON", help=text)
            example = "An add-on's options, such as --with.rehearsal.memory_size 200."
            parser.add_argument("--with.KEY", metavar="VALUE", help=example)
        elif field.name not in ("published", "request"):
            choices = get_args(field.type) if get_origin(field.type) is Literal else None
            parser.add_argument(flag, choices=choices, help=text)


def parse(commands: Mapping[str, ModuleType], arguments: Sequence[str]) -> tuple[str, Plain]:
    """Return the command's name, and the values that were given for it."""
    parser = argparse.ArgumentParser(
        "avalanche-realistic", description="Continual learning under realistic constraints."
    )
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(dest="command", required=True)
    for name, module in commands.items():
        command = choices.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        if arguments and arguments[0] == name:
            _add_dotted_flags(command, arguments)
    values = vars(parser.parse_args(arguments))
    names = values.pop("with", [])
    values = nested(values)
    if names:
        values["with"] = {name: {} for name in names} | values.get("with", {})
    return values.pop("command"), values


def _add_dotted_flags(command: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    """Let a flag such as ``--options.ridge`` through wherever ``--options.KEY`` is declared."""
    known = list(command._option_string_actions)
    for flag in dict.fromkeys(word.split("=")[0] for word in arguments if word.startswith("--")):
        if flag in (*known, "--"):
            continue
        if f"{flag.partition('.')[0]}.KEY" not in known:
            command.error(str(unknown("argument", flag, known)))
        is_text = flag.removeprefix("--options.") in TEXT_OPTIONS
        command.add_argument(flag, type=str if is_text else parse_yaml, help=argparse.SUPPRESS)
