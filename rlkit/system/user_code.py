"""Importing what the user names as `module:name`.

The current folder goes on `sys.path` only once a module in it is named. Otherwise a file that merely lies
there, such as a matplotlib.py beside a downloaded run, would be imported in a library's place.
"""

import importlib
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rlkit.errors import UsageError

OWN_PACKAGES = ("gymnasium", "ale_py", "rlkit", "rlkit_envs")
"""Never taken from the current folder, so any run may name them."""


def import_module(name: str) -> ModuleType:
    """From the current folder if it is there, else as `import` would."""
    if _in_current_folder(package_of(name)) and sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())  # it stays, for the module's own imports and for workers
    return importlib.import_module(name)


def resolve(what: str, name: str) -> Any:
    try:
        import_module(name.partition(":")[0])
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot load the {what} {name}: {error}. Write it as module:name.") from None


def name_of(definition: Any) -> str:
    """Of a class or function, as `resolve` takes it if it `is_importable`."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__
    return f"{module}:{named.__qualname__}"


def is_importable(definition: Any) -> bool:
    """Whether another process would find it by its name. One from a script, notebook or function is not."""
    module, _, path = name_of(definition).partition(":")
    found: Any = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    return module != "__main__" and found is definition


def package_of(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def location(name: str) -> str:
    """Where its package would be imported from, found without importing it. Empty if nowhere."""
    spec = _in_current_folder(package_of(name)) or _on_the_path(package_of(name))
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return os.path.realpath(place) if place else ""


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
