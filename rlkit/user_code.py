"""Importing the code that the user names as `module:name`.

The current folder is added to `sys.path` only when the user names a module in it. Otherwise a stray file,
such as a matplotlib.py beside a downloaded run, could be imported in place of a library.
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
"""These packages are never imported from the current folder, so any run may name them."""


def import_module(name: str) -> ModuleType:
    """Import a module from the current folder if it is there, and otherwise as `import` would."""
    if _in_current_folder(package_of(name)) and sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())  # kept, for the module's own imports and for workers
    return importlib.import_module(name)


def resolve(what: str, name: str) -> Any:
    module, colon, _ = name.partition(":")
    if not colon:  # `trust` treats a name without a colon as built in, so it must not import anything
        raise UsageError(f"Cannot load the {what} {name}. Write it as module:name.")
    try:
        import_module(module)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and not module.endswith(".py")
        fix = "Install that, or start in its folder" if is_missing else "Write it as module:name"
        raise UsageError(f"Cannot load the {what} {name}: {error}. {fix}.") from None


def name_of(definition: object) -> str:
    """Returns the module:name of a class or function. `resolve` accepts it if `is_importable` is true."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__
    return f"{module}:{named.__qualname__}"


def is_named(definition: object) -> bool:
    """Returns whether this process can find `definition` by name. False for lambdas and local classes."""
    module, _, path = name_of(definition).partition(":")
    resolved: object = sys.modules.get(module)
    for attribute in path.split("."):
        resolved = getattr(resolved, attribute, None)
    # A method is bound again on every lookup, so compare methods with ==.
    return resolved is definition or (inspect.ismethod(resolved) and resolved == definition)


def is_importable(definition: object) -> bool:
    """Returns whether other processes can import `definition`. False if a script or notebook defines it."""
    return is_named(definition) and package_of(name_of(definition)) != "__main__"


def package_of(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def location(name: str) -> str:
    """Returns the path of the package in `name` without importing it, or "" if it is not found."""
    spec = _package_spec(name)
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return os.path.realpath(place) if place else ""


def source_of(name: str) -> bytes:
    """Returns the source file of the module in `name` without importing it, or b"" if there is none."""
    spec = _package_spec(name)
    for part in name.partition(":")[0].split(".")[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    with suppress(OSError):
        return Path(spec.origin).read_bytes() if spec and spec.origin else b""
    return b""


def _package_spec(name: str) -> ModuleSpec | None:
    return _in_current_folder(package_of(name)) or _on_the_path(package_of(name))


def _in_current_folder(package: str) -> ModuleSpec | None:
    if package in OWN_PACKAGES or not (local := PathFinder.find_spec(package, [os.getcwd()])):
        return None
    elsewhere = _on_the_path(package)
    # As with `import`, a real package beats a plain folder, and an already imported module is kept.
    is_shadowed = (
        elsewhere and elsewhere.origin != local.origin and (not local.origin or package in sys.modules)
    )
    return None if is_shadowed else local


def _on_the_path(package: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(package)
    except ValueError:  # an empty name, or a script's __main__
        return None


class NotesArguments:
    """Records its constructor's arguments, because a subclass may take arguments of its own."""

    arguments: dict[str, str | None]
    """Every argument but the first, as the text of a Python literal, or None if it is not a literal."""
    argument_names: dict[str, str]
    """The module:name of each argument that another process can import."""

    def __new__(cls, *args: object, **keywords: object) -> Self:
        instance, passed = super().__new__(cls), dict[str, object]()
        with suppress(TypeError):  # __init__ reports bad arguments, and `copy` passes none
            bound = inspect.signature(cls.__init__).bind(instance, *args, **keywords)
            for name, value in list(bound.arguments.items())[2:]:
                is_kwargs = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                passed |= value if is_kwargs else {name: value}
        vars(instance)["arguments"] = {name: _as_literal(value) for name, value in passed.items()}
        vars(instance)["argument_names"] = {
            name: name_of(value) for name, value in passed.items() if callable(value) and is_importable(value)
        }
        return instance


def _as_literal(value: object) -> str | None:
    text = str(value) if isinstance(value, numbers.Number) else repr(value)  # numpy's repr names its type
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text
