"""An agent as a function from one raw observation to one action."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.masks import MaskReader
from rlkit.agents import Agent
from rlkit.agents.network_agent import critic_keys
from rlkit.buffers import Array, Field, allocate, leaves
from rlkit.errors import UsageError
from rlkit.system.resources import torch_threads


def policy_spec(agent: Agent) -> EnvSpec:
    """The agent's env spec without the observation keys that only the critic uses."""
    return agent.spec.without(critic_keys(agent))


class Policy:
    """Acts with `agent`'s current weights, and never changes them.

    It holds a recurrent agent's state, so each policy can play only one episode at a time.
    """

    def __init__(self, agent: Agent, longest_episode: int | None = None) -> None:
        self.agent, self.spec = agent, policy_spec(agent)
        self.longest_episode = longest_episode
        """The longest training episode, in steps. Evaluation cuts episodes that run far longer."""
        self._read_observation = values.observation_reader(self.spec.observation_space)
        self._observation = allocate(spaces.example(self.spec.observation_space), (1,))
        self._actions_for_env = values.actions_for_env(self.spec.action_space)
        self._mask_reader = (
            MaskReader(self.spec.action_space, self.spec.mask_source)
            if spaces.choices(self.spec.action_space)
            else None
        )
        self._generator = np.random.default_rng()
        self.reset()

    def __getstate__(self) -> dict[str, object]:
        """A copy keeps its class and a subclass's attributes, and starts a new episode."""
        rebuilt = vars(Policy(self.agent)).keys() - {"agent", "longest_episode"}
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        Policy.__init__(self, self.agent, self.longest_episode)

    @property
    def acts_as_its_agent(self) -> bool:
        """False if `act` or `reset` has been replaced. Evaluation then calls them, and cannot batch."""
        methods = (self.act, Policy.act), (self.reset, Policy.reset)
        return all(getattr(method, "__func__", None) is default for method, default in methods)

    def reset(self, seed: int | None = None) -> None:
        """Call at the start of each episode. `seed` makes the following stochastic actions reproducible."""
        self._last_step: tuple[Any, Field] | None = None
        if seed is not None:
            self._generator = seeding.generator(seed, seeding.Stream.ACTIONS)

    def act(
        self, observation: object, mask: object = None, *, reward: object = None, stochastic: bool = False
    ) -> Any:
        """Returns an action for `env.step`: the most likely legal one, or a sample if `stochastic`.

        A policy trained with masks needs `mask`, unless the observation holds it. One trained with
        `previous_reward` needs the last step's `reward`.
        """
        source = self.spec.mask_source
        if mask is None and source and source.place == "observation" and isinstance(observation, Mapping):
            mask = observation.get(source.key)
        if mask is None and source:
            raise UsageError(f"This policy was trained with masks. Call act(observation, mask={source}).")
        if mask is not None:
            if self._mask_reader is None:
                raise UsageError(f"Masks do not apply to {self.spec.action_space}.")
            mask = self._mask_reader.read(mask).astype(bool)[None]
        self._observation[0] = self._read_observation(observation)
        noise = self.agent.noise(self._generator, 1).astype(np.float32) if stochastic else None
        with torch_threads(self.agent.useful_threads):
            action, _, hidden = self.agent.actor()(
                leaves(self._observation), mask, noise, self._state(reward)
            )
        self._last_step = hidden, action
        return values.one_by_one(self._actions_for_env(action), self.spec.action_space)[0]

    def _state(self, reward: object) -> Array | None:
        if not self.agent.state_size:
            return None
        if self._last_step is None:
            return np.zeros((1, self.agent.state_size), np.float32)
        if reward is None and getattr(self.agent.settings, "previous_reward", False):
            raise UsageError(
                "This policy was trained on the previous reward. Call act(observation, reward=reward), "
                "and reset() at each episode's start."
            )
        last_reward = np.array([0 if reward is None else values.read_reward(reward)], np.float32)
        return self.agent.next_state(*self._last_step, last_reward)
