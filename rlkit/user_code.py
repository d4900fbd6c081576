"""Importing what the user names as `module:name`.

The current folder goes on `sys.path` only once a module in it is named. Otherwise a file that merely lies
there, such as a matplotlib.py beside a downloaded run, would be imported in a library's place.
"""

import ast
import importlib
import importlib.util
import inspect
import numbers
import os
import pkgutil
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from rlkit.errors import UsageError

OWN_PACKAGES = ("gymnasium", "ale_py", "rlkit", "rlkit_envs")
"""Never taken from the current folder, so any run may name them."""


def import_module(name: str) -> ModuleType:
    """From the current folder if it is there, else as `import` would."""
    if _in_current_folder(package_of(name)) and sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())  # it stays, for the module's own imports and for workers
    return importlib.import_module(name)


def resolve(what: str, name: str) -> Any:
    module, colon, _ = name.partition(":")
    if not colon:  # `trust` takes such a name for one of rlkit's, so it must import nothing
        raise UsageError(f"Cannot load the {what} {name}. Write it as module:name.")
    try:
        import_module(module)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and not module.endswith(".py")
        fix = "Install that, or start in its folder" if is_missing else "Write it as module:name"
        raise UsageError(f"Cannot load the {what} {name}: {error}. {fix}.") from None


def name_of(definition: Any) -> str:
    """Of a class or function, as `resolve` takes it if it `is_importable`."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__
    return f"{module}:{named.__qualname__}"


def is_named(definition: Any) -> bool:
    """Whether its name leads to it in this process. That of a lambda or a local class does not."""
    module, _, path = name_of(definition).partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    # A class's method is bound anew each time that it is looked up.
    return found is definition or (inspect.ismethod(found) and found == definition)


def is_importable(definition: Any) -> bool:
    """Whether another process would find it by its name too, unlike one from a script or notebook."""
    return is_named(definition) and package_of(name_of(definition)) != "__main__"


def package_of(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def location(name: str) -> str:
    """Where its package would be imported from, found without importing it. Empty if nowhere."""
    spec = _package_spec(name)
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return os.path.realpath(place) if place else ""


def source_of(name: str) -> bytes:
    """The content of its module's file, found without importing it. Empty if there is none."""
    spec = _package_spec(name)
    for part in name.partition(":")[0].split(".")[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    with suppress(OSError):
        return Path(spec.origin).read_bytes() if spec and spec.origin else b""
    return b""


def _package_spec(name: str) -> ModuleSpec | None:
    return _in_current_folder(package_of(name)) or _on_the_path(package_of(name))


def _in_current_folder(package: str) -> ModuleSpec | None:
    if package in OWN_PACKAGES or not (here := PathFinder.find_spec(package, [os.getcwd()])):
        return None
    elsewhere = _on_the_path(package)
    # As in `import`, a plain folder yields to a real package, and what has been imported stays.
    yields = elsewhere and elsewhere.origin != here.origin and (not here.origin or package in sys.modules)
    return None if yields else here


def _on_the_path(package: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(package)
    except ValueError:  # an empty name, or a script's __main__
        return None


class NotesArguments:
    """Keeps what its constructor was called with, as a subclass may take arguments of its own."""

    arguments: dict[str, str | None]
    """All but the first: each as a literal, or None if it is no literal."""
    argument_names: dict[str, str]
    """Those of them that another process can import, each as module:name."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        made, given = super().__new__(cls), dict[str, Any]()
        with suppress(TypeError):  # which the constructor will explain; and a copy is made with no arguments
            bound = inspect.signature(cls.__init__).bind(made, *args, **keywords)
            for name, value in list(bound.arguments.items())[2:]:
                is_rest = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                given |= value if is_rest else {name: value}
        vars(made)["arguments"] = {name: _as_literal(value) for name, value in given.items()}
        vars(made)["argument_names"] = {
            name: name_of(value) for name, value in given.items() if callable(value) and is_importable(value)
        }
        return made


def _as_literal(value: Any) -> str | None:
    text = str(value) if isinstance(value, numbers.Number) else repr(value)  # numpy's repr names its type
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text
