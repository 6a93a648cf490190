"""A user's own method or backbone: importing it by name, and telling when its code has changed."""

import ast
import hashlib
import importlib
import inspect
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

# Libraries count by their versions, also when they are run from a checkout.
_LIBRARIES = {"avalanche_realistic", "avalanche", "torch", "torchvision", "timm", "open_clip"}


def is_ours(module: str) -> bool:
    """Tell whether a module belongs to this package."""
    return module.partition(".")[0] == "avalanche_realistic"


def _import(path: str, what: str) -> Callable[..., object]:
    """Import ``package.module:name``. The working folder is searched, as under ``python -m``."""
    if "" not in sys.path:
        sys.path.append("")
    importlib.invalidate_caches()
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ValueError(f"Cannot import the {what} {path}: {error}") from error
    if not callable(found):
        raise ValueError(f"{path} is not a class or a function.")
    _digest(found, path.partition(":")[0])  # now, while the files are those that were imported
    return found


def import_class(path: str) -> type:
    """Import a method's ``package.module:Class``."""
    if not isinstance(kind := _import(path, "method"), type):
        raise ValueError(f"{path} is not a class.")
    return kind


def call_backbone(path: str) -> "nn.Module":
    """Import a backbone's ``package.module:function``, and return the network that it builds."""
    from torch import nn

    function, advice = _import(path, "backbone"), "takes no arguments and returns an nn.Module"
    if isinstance(function, nn.Module):
        raise ValueError(f"{path} is a network. Name a function that {advice}.")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"A backbone's function {advice}, but {path} is {error}.") from error
    if not isinstance(network := function(), nn.Module):
        raise ValueError(f"A backbone's function {advice}, but {path} gave {type(network)}.")
    return network


def code_digest(path: str) -> str | None:
    """Hash the module of a user's method or backbone, and all of theirs that it imports.

    Comments and layout do not count. Built-in methods, and Avalanche's, have no such hash.
    """
    return (
        _digest(_import(path, "method or backbone"), path.partition(":")[0])
        if ":" in path
        else None
    )


@cache
def _digest(kind: Callable[..., object], module: str) -> str | None:
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    packages = {name.partition(".")[0] for name in (module, kind.__module__)}
    pending, seen, sources = [module, kind.__module__], {""}, {}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        package = name.partition(".")[0]
        if package in _LIBRARIES or (spec := _find(name)) is None:
            continue
        path = Path(spec.origin or "")
        pending.append(name.rpartition(".")[0])  # importing a module runs its packages
        is_own = package in packages or not any(map(path.is_relative_to, installed))
        if is_own and path.suffix == ".py" and path.is_file():
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError:  # in a module that would be imported later, if ever
                continue
            sources[name] = ast.unparse(tree)
            pending += _imports(tree, spec)
    return (
        hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:32] if sources else None
    )


def _find(name: str) -> ModuleSpec | None:
    """Locate a module without running it or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, last = name.rpartition(".")
    if not parent:
        return find_spec(name)
    above = _find(parent)
    folders = list(above.submodule_search_locations or ()) if above else []
    if (found := PathFinder.find_spec(last, folders)) is not None:
        found.name = name
    return found


def _imports(tree: ast.Module, spec: ModuleSpec) -> Iterator[str]:
    """Name all that a module may import: at its top, inside functions, or through importlib."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if node.level == 0 or spec.parent:
                base = resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(name)), *_],
            ) if not name.startswith("."):
                yield name
    held = getattr(sys.modules.get(spec.name), "__dict__", {}).values()
    modules = (value.__name__ for value in held if isinstance(value, ModuleType))
    # A package also holds whichever of its modules were imported from anywhere else.
    yield from (name for name in modules if not name.startswith(f"{spec.name}."))
