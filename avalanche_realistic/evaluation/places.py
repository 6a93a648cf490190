"""The places where code keeps values outside any object: classes, globals and functions."""

import dis
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

MISSING = object()  # the value of a place that is empty
_FRAMEWORKS = {"avalanche", "avalanche_realistic", "torch", *sys.builtin_module_names}


class Place(NamedTuple):
    """One variable: an entry of a module's globals, or an attribute of a class, function or cell.

    :ivar name: What a report calls it.
    """

    name: str
    holder: object
    key: str

    @property
    def address(self) -> tuple[int, str]:
        """What tells this variable from any other, whichever code refers to it."""
        return id(self.holder), self.key

    def get(self) -> object:
        """Return the present value, or ``MISSING``."""
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, MISSING)
        try:
            return getattr(self.holder, self.key)
        except ValueError:  # a closure's variable that is not assigned yet
            return MISSING

    def set(self, value: object) -> None:
        """Assign the variable. ``MISSING`` deletes it."""
        if value is self.get():
            return
        if isinstance(self.holder, dict):
            self.holder[self.key] = value
            if value is MISSING:
                del self.holder[self.key]
        elif value is MISSING:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, value)


def package_of(module: str | None) -> str:
    """Return the top-level package of a dotted module name."""
    return str(module).partition(".")[0]


@lru_cache(maxsize=4096)
def _is_installed(module: str) -> bool:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    in_library = {"site-packages", "dist-packages"}.intersection(file.parts)
    return module != "__main__" and (
        bool(in_library) or file.is_relative_to(sysconfig.get_path("stdlib"))
    )


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    mentioned: tuple[str, ...]  # attribute names too, and strings that getattr could be given


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    own = _Names(
        tuple(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")),
        tuple(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        (*code.co_names, *(c for c in code.co_consts if isinstance(c, str) and c.isidentifier())),
    )
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return _Names(*(tuple(dict.fromkeys(sum(part, ()))) for part in zip(own, *inner, strict=True)))


class UserCode:
    """Finds the variables that the user's classes and functions refer to.

    Installed libraries are not searched, except for those that a plugin comes from.

    :param plugins: The strategy and its plugins.
    """

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self._packages = {package_of(type(plugin).__module__) for plugin in plugins}

    def includes(self, module: str | None) -> bool:
        """Tell whether the module of this name is the user's."""
        package = package_of(module)
        return package not in _FRAMEWORKS and (
            package in self._packages or not _is_installed(str(module))
        )

    def in_class(self, kind: type) -> Iterator[Place]:
        """Find the attributes and methods of a class and of its base classes."""
        for base in kind.__mro__:
            for key, value in vars(base).items() if self.includes(base.__module__) else ():
                is_special = key == "storage_kinds" or key.startswith("__") and key.endswith("__")
                if isinstance(value, FunctionType) or not is_special:
                    yield Place(f"{base.__name__}.{key}", base, key)

    def in_function(self, function: FunctionType) -> Iterator[Place]:
        """Find a function's closure, attributes, default arguments and named globals."""
        title, names = function.__qualname__.rpartition("<locals>.")[2], function.__code__
        for key, cell in zip(names.co_freevars, function.__closure__ or (), strict=True):
            yield Place(f"{key} in {title}", cell, "cell_contents")
            if isinstance(module := Place("", cell, "cell_contents").get(), ModuleType):
                yield from self._in_modules([module], _names_in(names).mentioned)
        yield Place(f"attributes of {title}", function, "__dict__")
        if self.includes(function.__globals__.get("__name__")):
            yield Place(f"default arguments of {title}", function, "__defaults__")
            yield Place(f"default arguments of {title}", function, "__kwdefaults__")
            yield from self._globals(function)

    def _globals(self, function: FunctionType) -> Iterator[Place]:
        scope, names = function.__globals__, _names_in(function.__code__)
        keys = names.globals
        if "globals" in keys:  # it may compute any name
            keys = (*keys, *scope)
        elif "__name__" in keys:  # as in sys.modules[__name__].buffer
            keys = names.mentioned
        keys = tuple(key for key in keys if not (key.startswith("__") and key.endswith("__")))
        yield from (Place(f"global {key}", scope, key) for key in keys)
        used = [*map(scope.get, keys), *map(sys.modules.get, names.imports)]
        yield from self._in_modules(used, names.mentioned)

    def _in_modules(self, values: list[object], keys: tuple[str, ...]) -> Iterator[Place]:
        """The variables of these names in those of the values that are the user's modules."""
        seen: set[ModuleType] = set()
        while values:
            module = values.pop()
            if isinstance(module, ModuleType) and module not in seen:
                seen.add(module)
                for key in keys if self.includes(module.__name__) else ():
                    if not key.startswith("__"):
                        yield Place(f"{module.__name__}.{key}", vars(module), key)
                        values.append(vars(module).get(key))
