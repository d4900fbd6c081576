"""Wrappers that rlkit must see through: those that normalise as they go, and one that hides bounds."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlkit.adapters.layers import all_layers, is_a, local_envs, remote_caller, wrapper_chain
from rlkit.errors import UsageError

_OBSERVATIONS, _REWARDS = "NormalizeObservation", "NormalizeReward"
_STATISTICS = {_OBSERVATIONS: "obs_rms", _REWARDS: "return_rms"}
_VEC_NORMALIZE = {_OBSERVATIONS: "norm_obs", _REWARDS: "norm_reward"}


def running_observation_normalizer(env: Any) -> str | None:
    """The name of a wrapper that scales observations by statistics that it still updates."""
    return next(_running(env, _OBSERVATIONS), None)


def refuse_observation_normalizer(name: str | None) -> None:
    if name:
        raise UsageError(
            f"The env is wrapped in {name}, which still updates its statistics. They belong to one env and "
            "are not saved, so a policy would see other numbers on a new env. Remove it, and any clip after "
            "it: rlkit normalises observations itself and stores that in the policy (off-policy algorithms "
            "and your own modules need normalize_observations=True). Or give it fixed statistics and freeze "
            f"it, with {_how_to_freeze(name)}."
        )


def refuse_reward_normalizer(env: Any) -> None:
    if name := next(_running(env, _REWARDS), None):
        raise UsageError(
            f"The env is wrapped in {name}, which rescales rewards as it goes, so no two returns could be "
            "compared. Remove it, and any clip after it: PPO and A2C scale rewards themselves "
            "(normalize_rewards), and report the env's own. For a fixed scale, use TransformReward, or "
            f"freeze it, with {_how_to_freeze(name)}."
        )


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


def _running(env: Any, kind: str) -> Iterator[str]:
    for layer in all_layers(env):
        # A user's own wrapper may have the name but no statistics. Old gym's has no way to freeze them.
        has_statistics = is_a(layer, kind) and _STATISTICS[kind] in vars(layer)
        if has_statistics and vars(layer).get("_update_running_mean", True):
            yield kind
        elif is_a(layer, "VecNormalize") and layer.training and getattr(layer, _VEC_NORMALIZE[kind]):
            yield f"VecNormalize({_VEC_NORMALIZE[kind]}=True)"
    # Of envs in other processes, only the outermost normaliser can be asked.
    call = remote_caller(env)
    if call and call("has_wrapper_attr", "update_running_mean")[0]:
        is_outermost = _outermost(call, f"{_OBSERVATIONS}|{_REWARDS}") == kind
        if is_outermost and any(call("get_wrapper_attr", "update_running_mean")):
            yield kind


def _outermost(call: Any, names: str) -> str | None:
    """Of the wrappers with these names. An env prints as `<Outer<Inner<Env>>>`."""
    found = re.search(f"<({names})<", call("__str__")[0])
    return found[1] if found else None


def _how_to_freeze(name: str) -> str:
    return "training=False" if name.startswith("VecNormalize") else "update_running_mean = False"
