"""Running a policy for whole episodes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlkit import checks, seeding
from rlkit.adapters import EnvSource, values
from rlkit.adapters.source import EnvLike, reset_with_seed
from rlkit.adapters.vector import FirstOfVector
from rlkit.agents import Agent
from rlkit.errors import EnvError, UsageError, describe
from rlkit.evaluation.policy import Policy


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return and length, in the order of their seeds."""

    returns: list[float]
    lengths: list[int]

    @property
    def return_mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def return_std(self) -> float:
        return float(np.std(self.returns))


def evaluate(
    policy: Policy | Agent,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    vectorized: bool = False,
    stochastic: bool = False,
    step_limit: int = 1_000_000,
) -> Evaluation:
    """Run `episodes` episodes to their ends, the i-th reset with `seed + i`, with masks as in training.

    An episode that passes `step_limit` is an error, since a greedy policy can walk in a circle for ever.
    """
    policy = policy if isinstance(policy, Policy) else Policy(policy)
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, least=0)
    source = EnvSource(env, env_args, policy.spec.masks, policy.spec.mask_key, vectorized)
    with seeding.GlobalStreams(seed).active():
        instance = source.make(1, seed)
    results = []
    with closing(instance):
        if isinstance(instance, VectorEnv):
            if instance.num_envs != 1:
                raise UsageError("To evaluate on a vector env, let its factory take the keyword num_envs.")
            instance = FirstOfVector(instance)
        for episode_seed in range(seed, seed + episodes):
            with seeding.GlobalStreams(episode_seed).active():
                results.append(_run_episode(policy, source, instance, episode_seed, stochastic, step_limit))
    return Evaluation([total for total, _ in results], [length for _, length in results])


def _run_episode(
    policy: Policy, source: EnvSource, env: Any, seed: int, stochastic: bool, step_limit: int
) -> tuple[float, int]:
    try:
        observation, info = reset_with_seed(env, seed)
    except Exception as error:
        raise EnvError(f"{source.name} failed in reset with seed {seed}: {describe(error)}") from error
    spec = source.spec_of(env, info)
    if difference := policy.spec.difference(spec):
        raise UsageError(f"The policy was trained on another kind of env: in {source.name}, {difference}.")
    get_mask = spec.mask_source.getter(env) if spec.mask_source else lambda *_: None
    policy.reset(seed)
    total = 0.0
    for step in range(1, step_limit + 1):
        try:
            action = policy.act(observation, get_mask(observation, info), stochastic=stochastic)
            observation, reward, terminated, truncated, info = env.step(action)
            total += values.read_reward(reward)
        except Exception as error:
            raise EnvError(
                f"{source.name} failed in step {step} of the episode with seed {seed}: {describe(error)}"
            ) from error
        if terminated or truncated:
            return total, step
    raise UsageError(
        f"The episode of {source.name} with seed {seed} has not ended after {step_limit:,} steps. "
        "Give the env a time limit, as with --env-args max_episode_steps=1000."
    )
