"""An adapter for simulators, such as Isaac Lab's, that step many envs but are not a gymnasium `VectorEnv`."""

from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.adapters.wrappers import is_a
from rlkit.buffers import ArrayOrTensor
from rlkit.errors import UsageError

# The check is infrequent, because reading a flag waits for the device.
_STEPS_BETWEEN_CHECKS = 64


def is_simulator(env: Any, is_batched: bool) -> bool:
    """Whether `env` needs `FromSimulator`. It does not if a wrapper presents it as a single env.

    `is_batched` says whether the env's factory takes `num_envs`.
    """
    base = getattr(env, "unwrapped", env)
    names = "num_envs", "single_observation_space", "single_action_space"
    if not all(hasattr(base, name) for name in names) or is_a(base, "VectorEnv"):
        return False
    is_single = getattr(env, "observation_space", None) == base.single_observation_space
    return base.num_envs > 1 or (is_batched and (env is base or not is_single))


class FromSimulator(VectorEnv[object, object, ArrayOrTensor]):
    """Assumes that the simulator resets in the same step, unless its metadata says otherwise."""

    def __init__(self, env: Any) -> None:
        self._env, base = env, getattr(env, "unwrapped", env)
        self.num_envs, self.render_mode = base.num_envs, getattr(env, "render_mode", None)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **getattr(env, "metadata", {})}
        self._declares_mode, self._steps = "autoreset_mode" in getattr(env, "metadata", {}), 0
        self._always_truncated: Any = True
        outermost = getattr(env, "get_wrapper_attr", partial(getattr, env))
        self.single_observation_space = outermost("single_observation_space")
        self.single_action_space = outermost("single_action_space")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)  # such as a method for masks

    def reset(self, **keywords: object) -> Any:
        return self._env.reset(**keywords)

    def step(self, actions: object) -> Any:
        result = self._env.step(actions)
        if not self._declares_mode:
            self._check_for_resets(result[3])
        return result

    def _check_for_resets(self, truncated: ArrayOrTensor) -> None:
        """Raise if an env was truncated at every step since the last check, a sign that it never resets."""
        self._always_truncated, self._steps = self._always_truncated & (truncated != 0), self._steps + 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            if self._always_truncated.any():
                raise UsageError(
                    f"an episode was truncated in {_STEPS_BETWEEN_CHECKS} steps running, so the simulator "
                    "seems not to reset by itself. Use its vector wrapper, or if it does reset, say so with "
                    'metadata["autoreset_mode"] = AutoresetMode.SAME_STEP'
                )
            self._always_truncated = True

    def render(self) -> Any:
        return [self._env.render()]

    def close_extras(self, **_: object) -> None:
        self._env.close()
