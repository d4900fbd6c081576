"""Sending the user's code to workers, so that it behaves there as it does in the main process.

cloudpickle copies the functions and classes of a script or notebook by value. Plain pickle cannot find such
copies by name, so an env could not pass one to its own process pool. The copies are therefore put into the
worker's `__main__`, where they share its globals as the originals do.
"""

import io
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType

import cloudpickle
import gymnasium
import numpy as np

from rlkit.adapters import EnvSource
from rlkit.buffers import Array
from rlkit.errors import UsageError

_copies: dict[str, object] = {}
"""In a worker: the copies that have been put into `__main__`, by name."""


def pickled(what: str, value: object) -> Array:
    """Pickles `value` for a worker's `pickle.loads`. Supports lambdas and classes from `__main__`."""
    try:
        return np.frombuffer(_dumps(value), np.uint8)
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to the workers: {error}. Create what cannot be pickled "
            "(files, locks, connections) inside it, on first use, or use SerialSampler."
        ) from error


def pickled_source(source: EnvSource) -> Array:
    """Pickles `source` with this process's registered env ids, because a factory or wrapper may make any."""
    entries = []
    for spec in gymnasium.registry.values():
        with suppress(Exception):  # skip specs that fail to pickle: most are unrelated to this env
            entries.append(_dumps((spec, _named_in_main(spec.entry_point, spec.vector_entry_point))))
    return pickled("The env's factory", _Call(_with_ids_registered, source, entries))


class _Call:
    """Unpickles as the result of `function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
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


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _main_globals() -> dict[str, object]:
    return vars(sys.modules["__main__"])


def _named_in_main(*entry_points: object) -> list[object]:
    """Returns the objects that entry points such as "__main__:MyEnv" refer to."""
    texts = (entry for entry in entry_points if isinstance(entry, str) and entry.startswith("__main__:"))
    return [_main_globals()[entry.partition(":")[2]] for entry in texts]


def _put_into_main(name: str, make: Callable[..., object], args: tuple[object, ...]) -> object:
    loaded, previous = make(*args), _copies.get(name)
    # If a function is sent again (with a policy, say), keep the first copy, because an env may hold it.
    if isinstance(loaded, FunctionType) and loaded.__code__ == getattr(previous, "__code__", None):
        loaded = previous
    _main_globals()[name] = _copies[name] = loaded
    return loaded


def _with_ids_registered(source: EnvSource, entries: list[bytes]) -> EnvSource:
    specs = []
    for entry in entries:
        with suppress(Exception):  # a cluster's node may lack the package of an env that is not used
            specs.append(pickle.loads(entry)[0])
    # Register last, because unpickling imports modules that may register ids that the user has overridden.
    gymnasium.registry.update({spec.id: spec for spec in specs})
    # A module that a factory imports later will find its ids already registered, so silence that warning.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    return source
