"""Inspects an env's wrappers for normalisers, unnormalised rewards and hidden action bounds."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv

from rlkit.adapters import values
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.spaces import Env, Space, VectorEnv
from rlkit.buffers import Array
from rlkit.errors import UsageError

# The attribute that holds the wrapped env: in gymnasium and gym, in Stable-Baselines3, and in `OldGymEnv`.
_INNER = ("env", "venv", "old", "aec_env")
_OBSERVATIONS, _REWARDS = "NormalizeObservation", "NormalizeReward"
_STATISTICS = {_OBSERVATIONS: "obs_rms", _REWARDS: "return_rms"}
_VEC_NORMALIZE = {_OBSERVATIONS: "norm_obs", _REWARDS: "norm_reward"}


def is_a(env: object, class_name: str) -> bool:
    """Like `isinstance`, but by class name, so that the class's library need not be imported."""
    return class_name in [base.__name__ for base in type(env).__mro__]


def wrapper_chain(env: object) -> list[Any]:
    """Returns `env` and everything that it wraps, outermost first. A vector env's sub-envs are left out."""
    chain: dict[int, object] = {}
    while id(env) not in chain:
        chain[id(env)] = env
        # Read `__dict__`, because many wrappers forward attribute lookups to the inner env.
        attributes = getattr(env, "__dict__", {})
        for name in _INNER:
            if name in attributes and hasattr(attributes[name], "step"):
                env = attributes[name]
                break
    return list(chain.values())


def local_envs(env: object) -> list[Env]:
    """Returns the sub-envs of a vector env, if they are in this process."""
    base = wrapper_chain(env)[-1]
    return list(base.envs) if is_a(base, "SyncVectorEnv") or is_a(base, "DummyVecEnv") else []


def remote_caller(env: object) -> Callable[..., Any] | None:
    """Returns a function that calls a named method of each sub-env, if they are in other processes."""
    base = wrapper_chain(env)[-1]
    if isinstance(base, AsyncVectorEnv):
        return base.call
    return base.env_method if is_a(base, "SubprocVecEnv") else None


def all_layers(env: object) -> Iterator[Any]:
    """Yields every wrapper and env in this process, including a vector env's sub-envs."""
    yield from wrapper_chain(env)
    for inner in local_envs(env):
        yield from wrapper_chain(inner)


def running_observation_normalizer(env: object) -> str | None:
    """Returns the name of an observation normaliser that still updates its statistics, or None."""
    for layer in all_layers(env):
        if _is_running(layer, _OBSERVATIONS):
            return "VecNormalize(norm_obs=True)" if is_a(layer, "VecNormalize") else _OBSERVATIONS
    return _OBSERVATIONS if _is_running_remotely(env, _OBSERVATIONS) else None


def refuse_observation_normalizer(name: str | None) -> None:
    if name:
        raise UsageError(
            f"The env is wrapped in {name}, which still updates its statistics. They belong to one env and "
            "are not saved, so a policy would see other numbers on a new env. Remove it, and any clip after "
            "it: rlkit normalises observations itself and stores that in the policy (off-policy algorithms "
            "and your own modules need normalize_observations=True). Or give it fixed statistics and freeze "
            f"it, with {_how_to_freeze(name)}."
        )


def reward_normalizers(layers: Iterable[object]) -> list[object]:
    """Returns the reward normalisers among `layers` that still update their statistics."""
    return [layer for layer in layers if _is_running(layer, _REWARDS)]


def normalizes_rewards(env: object) -> bool:
    """Whether a reward normaliser is still updating. Raises if the unnormalised rewards cannot be read."""
    if _is_running_remotely(env, _REWARDS):
        raise UsageError(
            f"The envs are wrapped in {_REWARDS} inside a vector env's own processes, where rlkit cannot "
            "read the rewards beneath it, so no two returns could be compared. Wrap the vector env instead "
            f"(gymnasium.wrappers.vector.{_REWARDS}, VecNormalize), or let the factory make one single env."
        )
    return bool(reward_normalizers(all_layers(env)))


def hidden_action_bounds(env: object, action_space: Space) -> Box | None:
    """Returns the Box that a ClipAction clips to, if the declared action space is an unbounded Box."""
    if not isinstance(action_space, Box) or np.isfinite([action_space.low, action_space.high]).any():
        return None
    inner = local_envs(env)
    for layer in wrapper_chain(env) + (wrapper_chain(inner[0]) if inner else []):
        if is_a(layer, "ClipAction"):
            space = getattr(layer.env, "single_action_space", layer.env.action_space)
            if not isinstance(space, Box) or space.shape != action_space.shape:
                return None
            return hidden_action_bounds(layer.env, space) or space
        if _may_change_actions(layer):
            return None
    call = remote_caller(env)
    if call and _outermost(call, r"\w*Action\w*") == "ClipAction" and call("has_wrapper_attr", "action")[0]:
        low, high = (call("action", bound)[0] for bound in (action_space.low, action_space.high))
        return Box(low, high, dtype=action_space.dtype.type)
    return None


def _may_change_actions(layer: object) -> bool:
    is_action_wrapper = is_a(layer, "ActionWrapper") or is_a(layer, "VectorActionWrapper")
    return is_action_wrapper and not is_a(layer, "StickyAction")


def _is_running(layer: Any, kind: str) -> bool:
    """Whether `layer` is a normaliser of this kind that still updates its statistics."""
    attributes = getattr(layer, "__dict__", {})
    # A user's wrapper may have the same name but no statistics. Old gym's wrapper cannot be frozen.
    if _STATISTICS[kind] in attributes and is_a(layer, kind):
        return bool(attributes.get("_update_running_mean", True))
    return bool(attributes.get(_VEC_NORMALIZE[kind]) and is_a(layer, "VecNormalize") and layer.training)


def _is_running_remotely(env: object, kind: str) -> bool:
    """Like `_is_running`, for envs in other processes. Only their outermost normaliser can be queried."""
    call = remote_caller(env)
    if not (call and call("has_wrapper_attr", "update_running_mean")[0]):
        return False
    is_outermost = _outermost(call, f"{_OBSERVATIONS}|{_REWARDS}") == kind
    return is_outermost and any(call("get_wrapper_attr", "update_running_mean"))


def _outermost(call: Callable[..., Sequence[str]], names: str) -> str | None:
    """Returns the outermost wrapper name that matches `names`. An env prints as `<Outer<Inner<Env>>>`."""
    match = re.search(f"<({names})<", call("__str__")[0])
    return match[1] if match else None


def _how_to_freeze(name: str) -> str:
    return "training=False" if name.startswith("VecNormalize") else "update_running_mean = False"


class _RewardRecorder:
    """Replaces a step method and sums its rewards, because an action repeat calls it several times."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step, self.total = step, np.zeros(1)

    def __call__(self, *args: object, **kwargs: object) -> object:
        result = self._step(*args, **kwargs)
        self.total = self.total + as_numbers(result[1], "the reward").ravel()
        return result


class OwnRewards:
    """Steps a single or vector env, and records the rewards that enter its innermost reward normaliser."""

    def __init__(self, env: Env | VectorEnv, recorders: list[_RewardRecorder]) -> None:
        self._env, self._recorders = env, recorders

    @classmethod
    def of(cls, env: Env | VectorEnv) -> "OwnRewards | None":
        """Returns None unless `env` has a reward normaliser that still updates its statistics."""
        inner = local_envs(env)
        if any(reward_normalizers(wrapper_chain(one)) for one in inner):
            return cls(env, [_install_recorder(one) for one in inner])
        return cls(env, [_install_recorder(env)]) if reward_normalizers(wrapper_chain(env)) else None

    def step(self, action: object) -> tuple[Any, ...]:
        for recorder in self._recorders:
            recorder.total = np.zeros(1)
        return self._env.step(action)

    @property
    def latest(self) -> Array:
        """The last step's unnormalised reward for each env."""
        return np.concatenate([recorder.total for recorder in self._recorders])


def step_for_scoring(env: Env) -> Callable[[object], tuple[Any, ...]]:
    """Returns a single env's `step` function, changed if necessary to return the unnormalised reward."""
    if not (own_rewards := OwnRewards.of(env)):
        return env.step

    def step(action: object) -> tuple[object, ...]:
        observation, _, *rest = values.five_values(own_rewards.step(action))
        return observation, own_rewards.latest, *rest

    return step


def _install_recorder(env: object) -> _RewardRecorder:
    """Installs a recorder beneath the innermost reward normaliser, or on `env` itself if it has none."""
    name = "step"
    if normalizers := reward_normalizers(wrapper_chain(env)):
        normalizer, env, *_ = wrapper_chain(normalizers[-1])
        name = "step_wait" if is_a(normalizer, "VecNormalize") else "step"
    if not isinstance(recorder := getattr(env, name), _RewardRecorder):
        setattr(env, name, recorder := _RewardRecorder(recorder))
    return recorder
