"""Rerun the published experiments, and write their scores into docs/fidelity.md.

    python benchmarks/reproduce.py [RECIPE ...] [flags of `avalanche-realistic run`]

By default it runs every recipe of that page's table, which lists the cheapest first. All but the
first few need a GPU. The table is rewritten after each run. Stop at any time: the same command
skips the finished runs, and goes on from the last checkpoint.
"""

import json
import re
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

from avalanche_realistic.experiments.recipes import published_score

PAGE = Path(__file__).parents[1] / "docs" / "fidelity.md"
RUNS = Path("runs", "reproduce")
ROW = r"^\| `(\w+)` \| [\d.]+ (?:last|average).*$"


def row_of(recipe, result):
    """The table's row for a finished run, with the same kinds of accuracy as were published."""
    settings = result["settings"]
    published = settings["published"]
    ours = {key: result[key] for key in published if key.endswith("_accuracy")}
    how = f"{'GPU' if result['device'].startswith('cuda') else 'CPU'}, {settings['precision']}"
    return f"| `{recipe}` | {published_score(published)} | {published_score(ours)} | {how} |"


def reproduce(recipe, flags):
    """Run one recipe and record its score. Returns whether the table now holds that score."""
    folder = RUNS / recipe
    command = ["run", recipe, "--as-published", "--download", "--out", str(folder), *flags]
    if subprocess.run([sys.executable, "-m", "avalanche_realistic", *command]).returncode:
        return False
    result = json.loads((folder / "result.json").read_text(encoding="utf-8"))
    if not result["settings"]["published"]["matches"]:
        print(f"These flags change {recipe}'s experiment, so the table is left as it is.")
        return False

    def replace(row):
        return row_of(recipe, result) if row[1] == recipe else row[0]

    page = re.sub(ROW, replace, PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    PAGE.write_text(page, encoding="utf-8")
    return True


def main(arguments):
    listed = re.findall(ROW, PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    chosen = list(takewhile(lambda word: not word.startswith("-"), arguments))
    if {"-h", "--help"} & set(arguments):
        return print(__doc__)
    if unknown := [recipe for recipe in chosen if recipe not in listed]:
        return f"The table has no row for {', '.join(unknown)}. It has: {', '.join(listed)}."
    flags = arguments[len(chosen) :]
    missing = [recipe for recipe in chosen or listed if not reproduce(recipe, flags)]
    return f"No score was recorded for {', '.join(missing)}." if missing else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
