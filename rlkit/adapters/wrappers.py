"""Looking inside an env's wrappers: for normalisers, the rewards beneath them, and hidden action bounds."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv

from rlkit.adapters import values
from rlkit.adapters.conversion import as_numbers
from rlkit.buffers import Array
from rlkit.errors import UsageError

# Where the wrappers of gymnasium and gym, of Stable-Baselines3, and `OldGymEnv` keep what they wrap.
_INNER = ("env", "venv", "old")
_OBSERVATIONS, _REWARDS = "NormalizeObservation", "NormalizeReward"
_STATISTICS = {_OBSERVATIONS: "obs_rms", _REWARDS: "return_rms"}
_VEC_NORMALIZE = {_OBSERVATIONS: "norm_obs", _REWARDS: "norm_reward"}


def is_a(env: Any, class_name: str) -> bool:
    """By name, so that the class's library need not be imported."""
    return class_name in [base.__name__ for base in type(env).__mro__]


def wrapper_chain(env: Any) -> list[Any]:
    """`env` and all that it wraps, from the outside in. It ends at the envs of a vector env."""
    chain: dict[int, Any] = {}
    while id(env) not in chain:
        chain[id(env)] = env
        own = getattr(
            env, "__dict__", {}
        )  # not its attributes, which many wrappers pass on to the env inside
        for name in _INNER:
            if name in own and hasattr(own[name], "step"):
                env = own[name]
                break
    return list(chain.values())


def local_envs(env: Any) -> list[Any]:
    """The single envs of a vector env, if they are in this process."""
    base = wrapper_chain(env)[-1]
    return list(base.envs) if is_a(base, "SyncVectorEnv") or is_a(base, "DummyVecEnv") else []


def remote_caller(env: Any) -> Callable[..., Any] | None:
    """If a vector env has its envs in other processes: what calls a method of each, by name."""
    base = wrapper_chain(env)[-1]
    if isinstance(base, AsyncVectorEnv):
        return base.call
    return base.env_method if is_a(base, "SubprocVecEnv") else None


def all_layers(env: Any) -> Iterator[Any]:
    """Every wrapper and env in this process."""
    yield from wrapper_chain(env)
    for inner in local_envs(env):
        yield from wrapper_chain(inner)


def running_observation_normalizer(env: Any) -> str | None:
    """The name of a wrapper that scales observations by statistics that it still updates."""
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


def reward_normalizers(layers: Iterable[Any]) -> list[Any]:
    """Those of `layers` that scale rewards by statistics that they still update."""
    return [layer for layer in layers if _is_running(layer, _REWARDS)]


def normalizes_rewards(env: Any) -> bool:
    """It raises if the rewards beneath the normaliser are out of reach."""
    if _is_running_remotely(env, _REWARDS):
        raise UsageError(
            f"The envs are wrapped in {_REWARDS} inside a vector env's own processes, where rlkit cannot "
            "read the rewards beneath it, so no two returns could be compared. Wrap the vector env instead "
            f"(gymnasium.wrappers.vector.{_REWARDS}, VecNormalize), or let the factory make one single env."
        )
    return bool(reward_normalizers(all_layers(env)))


def hidden_action_bounds(env: Any, action_space: Any) -> Box | None:
    """The Box that a ClipAction clips to, while it declares one without bounds."""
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


def _may_change_actions(layer: Any) -> bool:
    is_action_wrapper = is_a(layer, "ActionWrapper") or is_a(layer, "VectorActionWrapper")
    return is_action_wrapper and not is_a(layer, "StickyAction")


def _is_running(layer: Any, kind: str) -> bool:
    own = getattr(layer, "__dict__", {})
    # A user's own wrapper may have the name but no statistics. Old gym's has no way to freeze them.
    if _STATISTICS[kind] in own and is_a(layer, kind):
        return bool(own.get("_update_running_mean", True))
    return bool(own.get(_VEC_NORMALIZE[kind]) and is_a(layer, "VecNormalize") and layer.training)


def _is_running_remotely(env: Any, kind: str) -> bool:
    """Of envs in other processes, only the outermost normaliser can be asked."""
    call = remote_caller(env)
    if not (call and call("has_wrapper_attr", "update_running_mean")[0]):
        return False
    is_outermost = _outermost(call, f"{_OBSERVATIONS}|{_REWARDS}") == kind
    return is_outermost and any(call("get_wrapper_attr", "update_running_mean"))


def _outermost(call: Any, names: str) -> str | None:
    """Of the wrappers with these names. An env prints as `<Outer<Inner<Env>>>`."""
    found = re.search(f"<({names})<", call("__str__")[0])
    return found[1] if found else None


def _how_to_freeze(name: str) -> str:
    return "training=False" if name.startswith("VecNormalize") else "update_running_mean = False"


class _Tap:
    """Stands in for a step method, and adds up its rewards, as an action repeat calls it several times."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step, self.total = step, np.zeros(1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        self.total = self.total + as_numbers(result[1], "the reward").ravel()
        return result


class OwnRewards:
    """Steps a single or vector env, and notes the rewards that its innermost reward normaliser was given."""

    def __init__(self, env: Any, taps: list[_Tap]) -> None:
        self._env, self._taps = env, taps

    @classmethod
    def of(cls, env: Any) -> "OwnRewards | None":
        """None for an env without a normaliser that still updates."""
        inner = local_envs(env)
        if any(reward_normalizers(wrapper_chain(one)) for one in inner):
            return cls(env, [_tap(one) for one in inner])
        return cls(env, [_tap(env)]) if reward_normalizers(wrapper_chain(env)) else None

    def step(self, action: Any) -> Any:
        for tap in self._taps:
            tap.total = np.zeros(1)
        return self._env.step(action)

    @property
    def latest(self) -> Array:
        """One for each env."""
        return np.concatenate([tap.total for tap in self._taps])


def step_for_scoring(env: Any) -> Callable[[Any], Any]:
    """A single env's `step`, with the reward from beneath any normaliser."""
    if not (own := OwnRewards.of(env)):
        return env.step  # type: ignore[no-any-return]

    def step(action: Any) -> tuple[Any, ...]:
        observation, _, *rest = values.five_values(own.step(action))
        return observation, own.latest, *rest

    return step


def _tap(env: Any) -> _Tap:
    """Beneath the innermost normaliser, or on `env` itself if it has none."""
    name = "step"
    if normalizers := reward_normalizers(wrapper_chain(env)):
        normalizer, env, *_ = wrapper_chain(normalizers[-1])
        name = "step_wait" if is_a(normalizer, "VecNormalize") else "step"
    if not isinstance(tap := getattr(env, name), _Tap):
        setattr(env, name, tap := _Tap(tap))
    return tap
