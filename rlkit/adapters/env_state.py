"""What an env saves by itself, through its own `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from rlkit.adapters.attributes import Assignment
from rlkit.adapters.wrappers import all_layers, local_envs, remote_caller, wrapper_chain
from rlkit.buffers import storable
from rlkit.errors import warn

_METHODS = "state_dict", "load_state_dict"


class EnvState:
    """The layers that have both methods, among a single or vector env, its wrappers and its sub-envs.

    A layer's key names its columns, so a sub-env finds its state again with any number of workers.
    """

    def __init__(self, env: object, columns: range) -> None:
        self._layers: dict[str, Any] = {}
        if len(columns) == 1:
            self._add(f"env {columns[0]}", all_layers(env))
        else:
            self._add(f"envs {columns[0]} to {columns[-1]}", wrapper_chain(env))
            for column, inner in zip(columns, local_envs(env), strict=False):
                self._add(f"env {column}", wrapper_chain(inner))
        if (call := remote_caller(env)) and all(call("has_wrapper_attr", name)[0] for name in _METHODS):
            warn(
                "The state_dict of envs inside a vector env's own processes is not saved. Let the factory "
                "make a single env, and use rlkit's cpu mode for the processes."
            )

    def __bool__(self) -> bool:
        return bool(self._layers)

    def save(self) -> dict[str, object]:
        """Returns copies. A state that no checkpoint can hold is left out, so that the weights are saved."""
        states = {}
        for key, layer in list(self._layers.items()):
            if storable.is_storable(state := layer.state_dict()):
                states[key] = copy.deepcopy(state)
            else:
                del self._layers[key]
                warn(f"{type(layer).__name__}.state_dict() is not saved. It must hold only {storable.KINDS}.")
        return states

    def load(self, saved: Mapping[str, object]) -> None:
        for key, layer in self._layers.items():
            if key in saved:
                layer.load_state_dict(copy.deepcopy(saved[key]))
            elif any(name.startswith("state of ") for name in saved):
                warn(f"The checkpoint has no {key}, which starts afresh. Were there other workers?")

    def _add(self, owner: str, layers: Iterable[object]) -> None:
        # The class is asked, because many wrappers forward attribute reads to the env inside.
        stateful = [each for each in layers if all(hasattr(type(each), name) for name in _METHODS)]
        self._layers |= {f"state of {owner}, layer {i}": each for i, each in enumerate(reversed(stateful))}


def prepared(
    env: object, columns: range, attributes: Iterable[Assignment], saved: Mapping[str, object]
) -> EnvState:
    """The env's own state is loaded last, because it may have changed an attribute since that was set."""
    for assignment in attributes:
        assignment.on(env, len(columns))
    state = EnvState(env, columns)
    state.load(saved)
    return state
