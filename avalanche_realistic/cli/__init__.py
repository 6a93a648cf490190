"""The ``avalanche-realistic`` command. Tensor libraries load only once there is work to do.

Each command is a module, listed in ``COMMANDS``. Its docstring is its help, ``add_arguments``
declares its arguments, and ``main`` takes their values and returns the exit status.
"""

import os
import sys
from collections.abc import Sequence

from avalanche_realistic.cli import audit, demo, export, learn, listing, predict, report, run, sweep
from avalanche_realistic.cli.arguments import parse

COMMANDS = {
    "demo": demo,
    "run": run,
    "audit": audit,
    "sweep": sweep,
    "report": report,
    "predict": predict,
    "learn": learn,
    "export": export,
    "list": listing,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, by default the program's own, and return the exit status."""
    command, values = parse(COMMANDS, sys.argv[1:] if arguments is None else arguments)
    # Lets torch use huge pages on Linux, which spares a CPU run most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return COMMANDS[command].main(**values) or 0
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
