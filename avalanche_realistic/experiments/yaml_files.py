"""YAML as researchers write it: ``1e-3`` is a number, and ``12:00:00`` is not."""

import re
from pathlib import Path

import yaml

from avalanche_realistic.experiments.settings import Plain

_LARGEST_FILE = 100_000  # bytes


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"the key {max(keys, key=keys.count)!r} is written twice")
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep a time of day as text, which YAML 1.1 would read in base 60."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(text: str) -> object:
    """Read a value, such as that of a flag.

    >>> parse_yaml("{lr: 1e-3, time: 12:00:00}")
    {'lr': 0.001, 'time': '12:00:00'}
    """
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(error) from error


def read_yaml(path: Path) -> Plain:
    """Read a file of keys and values."""
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is over {_LARGEST_FILE:,} bytes, too large for a recipe.")
    try:
        content = parse_yaml(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold lines of the form `key: value`.")
    return content
