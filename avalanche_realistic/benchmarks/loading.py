"""From a name or a path to a source."""

from os import PathLike
from pathlib import Path

from platformdirs import user_data_path

from avalanche_realistic.benchmarks.catalog import CATALOG
from avalanche_realistic.benchmarks.folders import read_folder
from avalanche_realistic.benchmarks.names import squash
from avalanche_realistic.benchmarks.npz import read_npz
from avalanche_realistic.benchmarks.source import Source
from avalanche_realistic.messages import unknown

_BY_SQUASHED_NAME = {squash(name): name for name in CATALOG}


def load_source(
    name_or_path: str | PathLike[str],
    root: str | PathLike[str] | None = None,
    download: bool = False,
) -> Source:
    """Load a data set by name, from an ``.npz`` file, or from ``train/`` and ``test/`` folders.

    :param name_or_path: A known name is always that data set; write ``./mnist`` for a folder.
    :param root: Where named data sets are kept. By default, the user's data folder.
    :param download: Fetch a named data set that is not under ``root``.

    >>> load_source("digits").class_names[3]
    'low-resolution handwritten digit 3'
    """
    path = Path(name_or_path).expanduser()
    is_bare = name_or_path == path.stem
    if is_bare and (name := _BY_SQUASHED_NAME.get(squash(path.name))):
        folder = Path(root).expanduser() if root else user_data_path("avalanche-realistic")
        return CATALOG[name](name, folder, download)
    if path.is_dir():
        return read_folder(path)
    if path.is_file():
        return read_npz(path)
    if is_bare:
        raise unknown("source", path.name, CATALOG)
    raise FileNotFoundError(f"The source {path} does not exist.")
