"""Sending the user's code to workers, so that it finds there what it finds in the main process.

cloudpickle copies the functions and classes of a script or notebook. Left at that, the copies have no home:
plain pickle cannot find them by name, so an env could not give one to a process pool of its own. So they are
put into the worker's `__main__`, and share its globals as the originals do.
"""

import io
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from rlkit.adapters import EnvSource
from rlkit.buffers import Array
from rlkit.errors import UsageError

_copies: dict[str, Any] = {}
"""In a worker: the copies that have been put into `__main__`, by name."""


def pickled(what: str, value: Any) -> Array:
    """`value` as bytes for a worker's `pickle.loads`. Lambdas and classes from a script or notebook work."""
    try:
        return np.frombuffer(_dumps(value), np.uint8)
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to the workers: {error}. Create what cannot be pickled "
            "(files, locks, connections) inside it, on first use, or use SerialSampler."
        ) from error


def pickled_source(source: EnvSource) -> Array:
    """Loading it also registers this process's env ids, of which a factory or a wrapper may make any."""
    entries = []
    for spec in gymnasium.registry.values():
        with suppress(Exception):  # most have nothing to do with this env
            entries.append(_dumps((spec, _named_in_main(spec.entry_point, spec.vector_entry_point))))
    return pickled("The env's factory", _Call(_with_ids_registered, source, entries))


class _Call:
    """Is loaded as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, FunctionType | type):
            return reduced
        make, args, *state = reduced
        if isinstance(value, FunctionType) and value.__globals__ is _main_globals():
            args = tuple(
                _Call(_main_globals) if arg is self.globals_ref[id(value.__globals__)] else arg
                for arg in args
            )
        name = value.__qualname__
        if value.__module__ == "__main__" and _main_globals().get(name) is value:
            make, args = _put_into_main, (name, make, args)
        return make, args, *state


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _named_in_main(*entry_points: Any) -> list[Any]:
    """What entry points such as "__main__:MyEnv" name."""
    texts = (entry for entry in entry_points if isinstance(entry, str) and entry.startswith("__main__:"))
    return [_main_globals()[entry.partition(":")[2]] for entry in texts]


def _put_into_main(name: str, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    made, earlier = make(*args), _copies.get(name)
    # A function that comes again, with a policy for one, must stay the object that an env may hold.
    if isinstance(made, FunctionType) and made.__code__ == getattr(earlier, "__code__", None):
        made = earlier
    _main_globals()[name] = _copies[name] = made
    return made


def _with_ids_registered(source: EnvSource, entries: list[bytes]) -> EnvSource:
    specs = []
    for entry in entries:
        with suppress(Exception):  # a cluster's node may lack the package of an env that is not used
            specs.append(pickle.loads(entry)[0])
    # Only now, since loading imports modules, whose own ids the user may have registered anew.
    gymnasium.registry.update({spec.id: spec for spec in specs})
    # A module that a factory imports later will find its ids here already.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    return source
