"""A Stable-Baselines3 `VecEnv`, seen through gymnasium's vector API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.adapters import values
from rlkit.adapters.vector_info import FINAL_INFO, FINAL_OBSERVATION, InfoBatcher
from rlkit.adapters.wrappers import is_a


def is_vec_env(env: Any) -> bool:
    return is_a(env, "VecEnv") and hasattr(env, "step_wait")


class FromVecEnv(VectorEnv[Any, Any, Any]):
    """A `VecEnv` resets on the same step, and says in each env's info how its episode ended."""

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs, self.render_mode = venv, venv.num_envs, venv.render_mode
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        self.metadata = dict(venv.metadata)
        # Only DummyVecEnv shows its envs' metadata as its own.
        with suppress(AttributeError, NotImplementedError, TypeError):
            self.metadata |= venv.get_attr("metadata", 0)[0]
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        InfoBatcher.install(self)

    def reset(
        self, *, seed: int | list[int] | None = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed if isinstance(seed, int) else seed[0])
        if isinstance(seed, list):
            self.venv.unwrapped._seeds = seed  # `seed` can only count up from one number
        if options:
            self.venv.set_options(dict(options))
        observation = self.venv.reset()
        info: dict[str, Any] = {}
        for i, own in enumerate(self._reset_infos):
            self._add_info(info, own, i)
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if isinstance(actions, Mapping | tuple):
            actions = values.one_by_one(actions, self.single_action_space)
        observation, reward, done, infos = self.venv.step(actions)
        done, truncated = values.read_flags(done, "done", self.num_envs), np.zeros(self.num_envs, bool)
        info: dict[str, Any] = {}
        for i, given in enumerate(infos):
            own = dict(values.read_info(given))
            is_time_up, final = own.pop("TimeLimit.truncated", False), own.pop("terminal_observation", None)
            if done[i]:
                truncated[i] = values.read_flag(is_time_up, "truncated")
                self._add_info(info, {FINAL_OBSERVATION: final, FINAL_INFO: own}, i)
                own = self._reset_infos[i]
            self._add_info(info, own, i)
        return observation, reward, done & ~truncated, truncated, info

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **_: Any) -> None:
        self.venv.close()

    @property
    def _reset_infos(self) -> Any:
        return self.venv.unwrapped.reset_infos  # a wrapper's own stay empty
