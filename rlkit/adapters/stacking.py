"""Naming the field that a SyncVectorEnv or a DummyVecEnv failed on.

They stack their envs' values before rlkit can check any, and fail in numpy's words. The traceback tells
where, so that steps which succeed cost nothing more.
"""

import traceback
from typing import Any

from rlkit.adapters import values
from rlkit.adapters.layers import local_envs, wrapper_chain
from rlkit.errors import UsageError, describe


def name_the_field(error: Exception, env: Any) -> None:
    """Raise a clearer error if `error`, from the step or reset of this vector env, arose in stacking."""
    base, inner = wrapper_chain(env)[-1], local_envs(env)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if frame.f_locals.get("self") is base]
    if not (inner and own) or any(frame.f_locals.get("self") is one for frame in frames for one in inner):
        return
    names = {frame.f_code.co_name for frame in frames[frames.index(own[-1]) :]}
    variables, kind = own[-1].f_locals, type(base).__name__
    if names & {"concatenate", "_concatenate_base", "_save_obs"}:
        given = {variables["env_idx"]: variables["obs"]} if "_save_obs" in names else base._env_obs
        for i, observation in given.items() if isinstance(given, dict) else enumerate(given):
            try:
                values.observation_reader(inner[i].observation_space)(observation)
            except UsageError as reason:
                raise UsageError(f"in env {i} of the {kind}, {reason}") from error
        raise UsageError(
            f"a {kind} needs each observation in the shape and dtype of {inner[0].observation_space} "
            f"({describe(error)})"
        ) from error
    if names <= {"step", "step_wait"} and (i := variables.get("env_idx", variables.get("i"))) is not None:
        raise UsageError(
            f"in env {i} of the {kind}, step must return five values, with the reward, terminated and "
            f"truncated each a plain number, and info a dict ({describe(error)})"
        ) from error
