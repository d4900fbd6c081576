"""An agent as a function from raw observations to actions, probabilities and values."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit import checks, seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.spec import OBSERVATION
from rlkit.agents import ActorCriticAgent, Agent, NetworkAgent
from rlkit.agents.network_agent import critic_keys, policy_spec
from rlkit.agents.size_cache import SizeCache
from rlkit.buffers import Array, Field, Tree, allocate, leaves, to_device
from rlkit.errors import NonFiniteError, UsageError
from rlkit.evaluation.batch_inputs import BatchReader, Chunk
from rlkit.evaluation.estimates import values_of, why_no_probabilities, why_no_values
from rlkit.saving import policy_file
from rlkit.system.files import PathLike
from rlkit.system.resources import torch_threads


class Policy:
    """Acts with `agent`'s current weights, and never changes them.

    For `act` it holds a recurrent agent's state, so each policy can play only one episode at a time.
    `act_batch`, `probabilities` and `values` keep no state, and several threads may call them at once.
    All of them take candidates, sequences and graphs of any size.
    """

    origin: Mapping[str, Any] | None = None
    """The meta of the checkpoint that this policy was loaded from. `save` keeps its env and tags."""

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
        self._agent_spec, self._sizes = agent.spec, agent.sizes() if isinstance(agent, NetworkAgent) else None
        self._by_size = SizeCache[Policy]()
        self.reset()

    def __getstate__(self) -> dict[str, object]:
        """A copy keeps its class and a subclass's attributes, and starts a new episode."""
        rebuilt = vars(Policy(self.agent)).keys() - {"agent", "longest_episode"}
        rebuilt |= {"_policy_reader", "_critic_reader"}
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
        if (sized := self._sized_for(observation, mask, False)) is not self:
            sized._last_step = self._last_step
            action = sized.act(observation, mask, reward=reward, stochastic=stochastic)
            self._last_step = sized._last_step
            return action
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

    @checks.keywords
    def act_batch(
        self,
        observations: object,
        mask: object = None,
        *,
        state: object = None,
        reward: object = None,
        stochastic: bool = False,
    ) -> Any:
        """Returns N actions as an array, or a dict or tuple of arrays. If recurrent: (actions, next_state).

        Args:
            observations: an array [N, ...], a dict or tuple of such, or a list of N single observations.
            mask: the same for masks. It is needed as for `act`.
            state: for a recurrent agent, [N, size], from `initial_state` or the last call. Set a row to 0
                when its episode ends.
            reward: with `previous_reward`, the rewards [N] of the last actions, and 0 at an episode's start.
            stochastic: sample the actions. `reset(seed)` makes the samples reproducible.
        """
        if (sized := self._sized_for(observations, mask, True)) is not self:
            return sized.act_batch(observations, mask, state=state, reward=reward, stochastic=stochastic)
        agent, actor = self.agent, self.agent.actor()

        def act(chunk: Chunk) -> list[Array]:
            n_rows = len(chunk.observation[0])
            noise = agent.noise(self._generator, n_rows).astype(np.float32) if stochastic else None
            action, _, hidden = actor(chunk.observation, chunk.mask, noise, chunk.state)
            for_env = self._actions_for_env(action)
            parts = leaves(for_env if isinstance(for_env, np.ndarray) else Tree(for_env))
            if hidden is None:
                return parts
            return [*parts, agent.next_state(hidden, action, np.zeros(n_rows, np.float32))]

        results = self._map(act, *self._policy_reader.read(observations, mask, state, reward))
        actions = spaces.nest(self.spec.action_space, iter(results))
        return (actions, results[-1]) if agent.state_size else actions

    @checks.keywords
    def probabilities(
        self, observations: object, mask: object = None, *, state: object = None, reward: object = None
    ) -> Array:
        """Returns the actions' probabilities [N, actions], with 0 for illegal ones. Inputs as in `act_batch`.

        An action with several discrete parts has one part's values after another's, and each part sums to 1.
        A part whose mask depends on other parts is conditional on the greedy choice of those.
        """
        if (sized := self._sized_for(observations, mask, True)) is not self:
            return sized.probabilities(observations, mask, state=state, reward=reward)
        if reason := why_no_probabilities(agent := self.agent):
            raise UsageError(reason)
        assert isinstance(agent, ActorCriticAgent)
        actor = agent.actor()

        def probabilities(chunk: Chunk) -> list[Array]:
            outputs = to_device(actor(chunk.observation, chunk.mask, None, chunk.state)[1], agent.device)
            legal = None if chunk.mask is None else to_device(chunk.mask, agent.device)
            return [agent.distribution.probabilities(outputs, legal).numpy(force=True)]

        return self._map(probabilities, *self._policy_reader.read(observations, mask, state, reward))[0]

    @checks.keywords
    def values(
        self, observations: object, mask: object = None, *, state: object = None, reward: object = None
    ) -> Array:
        """Returns the expected discounted returns [N], in the env's own units. Inputs as in `act_batch`.

        A Q agent gives its best legal action's value, and an actor-Q agent its greedy action's. The
        observations must include any `critic_only` keys.
        """
        if (sized := self._sized_for(observations, mask, True, has_state=True)) is not self:
            return sized.values(observations, mask, state=state, reward=reward)
        if reason := why_no_values(agent := self.agent):
            raise UsageError(reason)
        assert isinstance(agent, NetworkAgent)
        given = observations[0] if isinstance(observations, list) and observations else observations
        if isinstance(given, Mapping) and (
            missing := [key for key in critic_keys(agent) if key not in given]
        ):
            raise UsageError(f"Values need the critic_only keys too. Add {missing} to the observations.")

        def estimate(chunk: Chunk) -> list[Array]:
            observation = [to_device(leaf, agent.device) for leaf in chunk.observation]
            legal = None if chunk.mask is None else to_device(chunk.mask, agent.device)
            value = values_of(agent, observation, legal, agent.past_of(chunk.state)).numpy(force=True)
            if not np.isfinite(value).all():
                raise NonFiniteError("The policy gave a NaN or infinite value. Check the model's outputs.")
            return [value]

        return self._map(estimate, *self._critic_reader.read(observations, mask, state, reward))[0]

    def initial_state(self, n: int) -> Array:
        """Returns a recurrent agent's state [n, size] at the start of n episodes. It is all zeros."""
        if not self.agent.state_size:
            raise UsageError("This policy is not recurrent, so it needs no state.")
        return np.zeros((checks.count_or_zero("n", n), self.agent.state_size), np.float32)

    def save(self, path: PathLike, *, tags: Mapping[str, object] | None = None) -> Path:
        """Write the weights, without any training state, as one file that `load_policy` opens.

        It replaces an earlier saved policy atomically, and nothing else. A policy that was loaded keeps its
        run's env and tags, to which `tags` adds. Returns the path.
        """
        if not isinstance(self.agent, NetworkAgent):
            raise UsageError(f"Only rlkit's own agents can be saved, not {self.agent!r}")
        path = Path(checks.path("path", path)).expanduser()
        policy_file.write(
            path, self.agent, self.longest_episode, checks.tags("tags", tags or {}), self.origin
        )
        return path

    def _sized_for(
        self, observation: object, mask: object, is_batch: bool, has_state: bool = False
    ) -> "Policy":
        """Returns this policy, or one with the same weights whose sets are as large as these."""
        agent, sizes = self.agent, self._sizes
        if not (sizes and sizes.free and isinstance(agent, NetworkAgent)):
            return self
        if mask is None and (source := self.spec.mask_source) and source.place == "observation":
            one = observation[0] if isinstance(observation, list) and observation else observation
            mask = one.get(source.key) if isinstance(one, Mapping) else None
            mask = mask if one is observation or mask is None else [mask]
        if agent.spec.has_state and not has_state:
            observation = {OBSERVATION: observation}
        needed = sizes.to_hold(observation, is_batch, mask)
        if needed == sizes.current and agent.spec is self._agent_spec:  # a curriculum resizes the agent
            return self
        # A copy shares the agent's tensors, but not these.
        key = needed, agent.device, agent.values_are_rescaled, has_state and agent.value_units is None
        sized = self._by_size.get(key, lambda: Policy(agent.resized(needed)))
        sized._sizes, sized._generator = None, self._generator
        return sized

    @cached_property
    def _policy_reader(self) -> BatchReader:
        return BatchReader(self.agent, self.spec)

    @cached_property
    def _critic_reader(self) -> BatchReader:
        return BatchReader(self.agent, self.agent.spec)

    def _map(self, function: Callable[[Chunk], list[Array]], n: int, chunks: Iterable[Chunk]) -> list[Array]:
        """Gathers what `function` gives for each chunk into new arrays [n, ...]."""
        results: list[Array] = []
        start = 0
        with torch.no_grad(), torch_threads(self.agent.useful_threads):
            for parts in map(function, chunks):
                results = results or [np.empty((n, *part.shape[1:]), part.dtype) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[start : start + len(part)] = part[:n]
                start += len(parts[0])
        return results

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
