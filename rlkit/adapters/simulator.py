"""Simulators that step many envs at once without being a gymnasium `VectorEnv`, as Isaac Lab's do."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.adapters.layers import is_a


def is_simulator(env: Any) -> bool:
    base = getattr(env, "unwrapped", env)
    names = "num_envs", "single_observation_space", "single_action_space"
    return all(hasattr(base, name) for name in names) and not is_a(base, "VectorEnv")


class FromSimulator(VectorEnv[Any, Any, Any]):
    """They reset in the same step, unless their metadata says otherwise."""

    def __init__(self, env: Any) -> None:
        self._env, base = env, getattr(env, "unwrapped", env)
        self.num_envs, self.render_mode = base.num_envs, getattr(env, "render_mode", None)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **getattr(env, "metadata", {})}
        self.single_observation_space = base.single_observation_space
        self.single_action_space = base.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)  # such as a method for masks

    def reset(self, **keywords: Any) -> Any:
        return self._env.reset(**keywords)

    def step(self, actions: Any) -> Any:
        return self._env.step(actions)

    def render(self) -> Any:
        return [self._env.render()]

    def close_extras(self, **_: Any) -> None:
        self._env.close()
