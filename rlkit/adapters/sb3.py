"""An adapter from a Stable-Baselines3 `VecEnv` to gymnasium's vector API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.adapters import values
from rlkit.adapters.spaces import Info
from rlkit.adapters.vector_info import FINAL_INFO, FINAL_OBSERVATION, InfoBatcher
from rlkit.adapters.wrappers import is_a
from rlkit.buffers import Array


def is_vec_env(env: object) -> bool:
    return is_a(env, "VecEnv") and hasattr(env, "step_wait")


class FromVecEnv(VectorEnv[object, object, Array]):
    """A `VecEnv` resets on the same step, and reports in each env's info how its episode ended."""

    def __init__(self, venv: Any) -> None:
        self.venv, self.num_envs, self.render_mode = venv, venv.num_envs, venv.render_mode
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        self.metadata = dict(venv.metadata)
        # Only DummyVecEnv exposes its envs' metadata itself, so ask the first env.
        with suppress(AttributeError, NotImplementedError, TypeError):
            self.metadata |= venv.get_attr("metadata", 0)[0]
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        InfoBatcher.install(self)

    def reset(
        self, *, seed: int | list[int] | None = None, options: Info | None = None
    ) -> tuple[object, dict[str, object]]:
        if seed is not None:
            self.venv.seed(seed if isinstance(seed, int) else seed[0])
        if isinstance(seed, list):
            self.venv.unwrapped._seeds = seed  # `VecEnv.seed` can only count up from one number
        if options:
            self.venv.set_options(dict(options))
        observation = self.venv.reset()
        info: dict[str, object] = {}
        for i, env_info in enumerate(self._reset_infos):
            self._add_info(info, env_info, i)
        return observation, info

    def step(self, actions: object) -> tuple[object, Array, Array, Array, dict[str, object]]:
        if isinstance(actions, Mapping | tuple):
            actions = values.one_by_one(actions, self.single_action_space)
        observation, reward, done, infos = self.venv.step(actions)
        done, truncated = values.read_flags(done, "done", self.num_envs), np.zeros(self.num_envs, bool)
        info: dict[str, object] = {}
        for i, raw_info in enumerate(infos):
            env_info = dict(values.read_info(raw_info))
            is_time_up = env_info.pop("TimeLimit.truncated", False)
            final = env_info.pop("terminal_observation", None)
            if done[i]:
                truncated[i] = values.read_flag(is_time_up, "truncated")
                self._add_info(info, {FINAL_OBSERVATION: final, FINAL_INFO: env_info}, i)
                env_info = self._reset_infos[i]
            self._add_info(info, env_info, i)
        return observation, reward, done & ~truncated, truncated, info

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **_: object) -> None:
        self.venv.close()

    @property
    def _reset_infos(self) -> Any:
        return self.venv.unwrapped.reset_infos  # a wrapper's `reset_infos` stay empty
