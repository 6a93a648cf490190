"""The ``avalanche-realistic`` command. Tensor libraries load only once there is work to do."""

import os
import sys
from collections.abc import Sequence

from avalanche_realistic.cli.arguments import parse


def main(arguments: Sequence[str] | None = None) -> int:
    command, values = parse(sys.argv[1:] if arguments is None else arguments)
    # Lets torch use huge pages on Linux, which spares a CPU run most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from avalanche_realistic.cli.commands import COMMANDS

    try:
        return COMMANDS[command](**values) or 0
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
