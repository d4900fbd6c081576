"""Calling an env's methods and setting its attributes, through any wrappers and vector envs."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from rlkit import checks
from rlkit.adapters.array_attributes import array_like
from rlkit.adapters.wrappers import all_layers, is_a, local_envs, remote_caller, wrapper_chain
from rlkit.buffers.storable import is_storable
from rlkit.errors import UsageError, warn

_MISSING = object()


class Call(NamedTuple):
    """A request for an attribute of each env, which is called if it is a method."""

    name: str
    args: Sequence[object]
    keywords: Mapping[str, object]
    may_change_the_env: bool = True

    def for_columns(self, columns: range) -> "Call":
        return self

    def on(self, env: object, n_envs: int) -> list[object]:
        """Returns a result for each of the `n_envs` envs that `env` stands for."""
        if (inner := local_envs(env)) and _owner(inner[0], self.name) is not None:
            return [self.on(each, 1)[0] for each in inner]
        if _is_remote(env, self.name):
            return self._on_remote(wrapper_chain(env)[-1])
        # A copy, as from a worker, because the env or `set_attr` may later change an array in place.
        result = copy_if_data(self._result(getattr(_required_owner(env, self.name), self.name)))
        if not any(hasattr(layer, "single_action_space") for layer in wrapper_chain(env)):
            return [result]
        return list(result) if _has_an_entry_per_env(result, n_envs) else [result] * n_envs

    def _result(self, attribute: Any) -> Any:
        if callable(attribute):
            return attribute(*self.args, **self.keywords)
        if self.args or self.keywords:
            raise UsageError(f"{self.name} is not a method, so it takes no arguments. Use set_attr to set it")
        return attribute

    def _on_remote(self, vector_env: Any) -> list[object]:
        if isinstance(vector_env, AsyncVectorEnv):
            return list(vector_env.call(self.name, *self.args, **self.keywords))
        if self.args or self.keywords or callable(vector_env.get_attr(self.name, 0)[0]):
            return list(vector_env.env_method(self.name, *self.args, **self.keywords))
        return list(vector_env.get_attr(self.name))


class Assignment(NamedTuple):
    """A request to set an attribute to `value`, or with `per_env` to one entry of `value` in each env."""

    name: str
    value: Any
    per_env: bool = False

    @property
    def may_change_the_env(self) -> bool:
        return True

    def for_columns(self, columns: range) -> "Assignment":
        """Returns the part of a sampler's assignment that concerns these envs."""
        return self._replace(value=self.value[columns.start : columns.stop]) if self.per_env else self

    def on(self, env: object, n_envs: int) -> list[object]:
        """Sets the attribute where it is defined, so that the env sees it and not only a wrapper."""
        if (inner := local_envs(env)) and _owner(inner[0], self.name) is not None:
            for i, each in enumerate(inner):
                self.for_columns(range(i, i + 1)).on(each, 1)
        elif _is_remote(env, self.name):
            self._on_remote(
                wrapper_chain(env)[-1], list(self.value) if self.per_env else [self.value] * n_envs
            )
        elif hasattr(owner := _required_owner(env, self.name), "num_envs"):
            self._on_vector_env(owner, n_envs)
        else:
            setattr(owner, self.name, copy_if_data(self.value[0] if self.per_env else self.value))
        return []

    def _on_remote(self, vector_env: Any, values: list[object]) -> None:
        if is_a(vector_env, "SubprocVecEnv"):  # whose own set_attr reaches only the outermost wrapper
            for i, value in enumerate(values):
                vector_env.env_method("set_wrapper_attr", self.name, value, indices=i)
        else:
            vector_env.set_attr(self.name, values)

    def _on_vector_env(self, env: object, n_envs: int) -> None:
        """Its envs share one attribute, which may have an entry for each of them."""
        current, value = getattr(env, self.name), copy_if_data(self.value)
        has_entries = _has_an_entry_per_env(current, n_envs)
        if self.per_env and not has_entries:
            if not all(np.array_equal(each, value[0]) for each in value):
                raise UsageError(f"the envs of this vector env share one {self.name}. Give a single value")
            value = value[0]
        if isinstance(current, Tensor | np.ndarray):
            value = array_like(current, value, self.per_env and has_entries, has_entries)
        elif has_entries and not self.per_env:
            value = [value] * n_envs
        setattr(env, self.name, value)


Request = Call | Assignment


class Attributes:
    """The latest assignment to each attribute. Envs that are made later get them before their first reset."""

    def __init__(self) -> None:
        self._by_name: dict[str, Assignment] = {}

    def add(self, *assignments: Assignment) -> None:
        for assignment in assignments:
            # Keep the order of setting, because one attribute's setter may change another attribute.
            self._by_name.pop(assignment.name, None)
            self._by_name[assignment.name] = assignment

    def discard(self, names: Collection[str]) -> None:
        self._by_name = {name: each for name, each in self._by_name.items() if name not in names}

    def all(self) -> list[Assignment]:
        return list(self._by_name.values())

    def for_columns(self, columns: range) -> list[Assignment]:
        return [assignment.for_columns(columns) for assignment in self._by_name.values()]

    def state_dict(self) -> dict[str, object]:
        objects = [each.name for each in self.all() if not is_storable(each.value)]
        return {"data": [tuple(each) for each in self.all() if each.name not in objects], "objects": objects}

    def load_state_dict(self, state: Mapping[str, Any], n_envs: int) -> None:
        saved = [Assignment(*each) for each in state.get("data", ())]
        misfits = [each.name for each in saved if each.per_env and len(each.value) != n_envs]
        self.add(*(each for each in saved if each.name not in misfits))
        for names, why in (
            (state.get("objects", ()), "are Python objects, which a checkpoint cannot hold"),
            (misfits, "were for another number of envs"),
        ):
            if lost := [name for name in names if name not in self._by_name]:
                warn(f"The values that set_attr gave to {lost} {why}. Set them again, best before resuming.")


def copy_if_data(value: object) -> Any:
    """Each env gets its own copy of data, as it would in a worker. Other objects are shared."""
    return copy.deepcopy(value) if is_storable(value) else value


def _owner(env: object, name: str) -> object | None:
    """Returns the outermost layer that defines `name` itself. Many wrappers only forward reads."""
    layers = wrapper_chain(env)
    defining = (each for each in layers if inspect.getattr_static(each, name, _MISSING) is not _MISSING)
    return next(defining, layers[-1] if hasattr(layers[-1], name) else None)


def _required_owner(env: object, name: str) -> object:
    if (owner := _owner(env, name)) is None:
        meant = checks.nearest(name, {each for layer in all_layers(env) for each in dir(layer)})
        fix = f"Did you mean {meant!r}?" if meant else "Give it a first value in the env's constructor"
        raise UsageError(f"neither the env nor its wrappers have {name!r}. {fix}")
    return owner


def _is_remote(env: object, name: str) -> bool:
    call: Callable[..., Any] | None = remote_caller(env)
    return bool(call and call("has_wrapper_attr", name)[0])


def _has_an_entry_per_env(value: object, n_envs: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None) or ()
    return tuple(shape[:1]) == (n_envs,)
