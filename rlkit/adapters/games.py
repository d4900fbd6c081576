"""One interface to envs with several agents: PettingZoo's two kinds, and games on tensors.

A game is a series of turns. An agent that is done gets one more turn, to learn its last reward.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlkit.adapters import values, vector
from rlkit.adapters.conversion import as_arrays, with_shape
from rlkit.adapters.spaces import Info, Space, VectorEnv
from rlkit.adapters.wrappers import is_a
from rlkit.errors import UsageError

SEATS_KEY, SEAT_KEY = "seats", "seat"
"""A game on tensors names its seats in `metadata["seats"]`, and says whose turn it is in `info["seat"]`."""


class Turn(NamedTuple):
    seat: int
    """The agent's index in `Game.seats`."""
    observation: object
    reward: float
    """All that the agent has gathered since its last turn."""
    terminated: bool
    truncated: bool
    info: Info

    @property
    def is_done(self) -> bool:
        return self.terminated or self.truncated


class Game(ABC):
    seats: tuple[str, ...]
    is_turn_based = True

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def spaces(self, seat: int) -> tuple[Space, Space]:
        """Returns a seat's observation and action spaces."""

    @abstractmethod
    def reset(self, seed: int, options: Info | None) -> Turn | None: ...

    @abstractmethod
    def step(self, action: object) -> Turn | None:
        """Takes the present turn, with None if its agent is done. Returns the next, or None at the end."""

    def state(self) -> object:
        raise NotImplementedError


class _PettingZooGame(Game):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._agents = list(getattr(env, "possible_agents", ()))
        if not self._agents:
            raise UsageError(f"{env} must list every agent that can appear, in possible_agents.")
        self.seats = tuple(map(str, self._agents))
        self._seat_of = {agent: seat for seat, agent in enumerate(self._agents)}

    def spaces(self, seat: int) -> tuple[Space, Space]:
        return self.env.observation_space(self._agents[seat]), self.env.action_space(self._agents[seat])

    def state(self) -> object:
        return self.env.state()

    def _turn(self, agent: Hashable, observation: object, reward: object, *rest: object) -> Turn:
        if agent not in self._seat_of:
            raise UsageError(f"the agent {agent!r} is not in possible_agents")
        terminated = values.read_flag(rest[0], "terminated")
        truncated = values.read_flag(rest[1], "truncated") and not terminated
        seat, info = self._seat_of[agent], values.read_info(rest[2])
        return Turn(seat, observation, values.read_reward(reward), terminated, truncated, info)


class TurnBasedGame(_PettingZooGame):
    """PettingZoo's `AECEnv`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        is_parallel = getattr(env, "metadata", {}).get("is_parallelizable")
        self.is_turn_based = len(self.seats) > 1 and not is_parallel

    def reset(self, seed: int, options: Info | None) -> Turn | None:
        self.env.reset(seed=seed, options=options)
        return self._next_turn()

    def step(self, action: object) -> Turn | None:
        agent = self.env.agent_selection if action is None else None
        self.env.step(action)
        if agent is not None and agent in self.env.agents and agent == self.env.agent_selection:
            raise UsageError(f"{agent} is done, so step(None) must remove it. Call _was_dead_step there")
        if (turn := self._next_turn()) is None and action is not None:
            raise UsageError(
                "the agents vanished before their last turns, in which they get their last rewards. Set "
                "terminations or truncations, and let _was_dead_step remove them"
            )
        return turn

    def _next_turn(self) -> Turn | None:
        return self._turn(self.env.agent_selection, *self.env.last()) if self.env.agents else None


class SimultaneousGame(_PettingZooGame):
    """PettingZoo's `ParallelEnv`. The agents' actions are gathered in turn, and then applied together."""

    is_turn_based = False

    def reset(self, seed: int, options: Info | None) -> Turn | None:
        observations, infos = values.read_reset(self.env.reset(seed=seed, options=options))
        self._actions: dict[Hashable, object] = {}
        self._state: object = None
        return self._queue_turns(observations, {}, {}, {}, infos)

    def step(self, action: object) -> Turn | None:
        turn = self._turns.popleft()
        if not turn.is_done:
            self._actions[self._agents[turn.seat]] = action
        if self._turns:
            return self._turns[0]
        return self._queue_turns(*values.five_values(self.env.step(self._actions))) if self._actions else None

    def state(self) -> object:
        if self._state is None:
            self._state = super().state()
        return self._state

    def _queue_turns(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> Turn | None:
        if not all(
            isinstance(each, Mapping) for each in (observations, rewards, terminated, truncated, infos)
        ):
            raise UsageError("a parallel env must return dicts that are keyed by the agents")
        live, turns = dict.fromkeys(self.env.agents), []
        for agent in self._actions | live:
            is_truncated = truncated.get(agent, False)
            # An agent that has just vanished can expect nothing more.
            has_ended = terminated.get(agent, False) or not (is_truncated or agent in live)
            if not (has_ended or agent in observations):
                raise UsageError(
                    f"there is no observation for {agent}. A truncated agent needs its last one too"
                )
            results = rewards.get(agent, 0), has_ended, is_truncated, infos.get(agent)
            turns.append(self._turn(agent, observations.get(agent), *results))
        self._turns, self._actions, self._state = deque(turns), {}, None
        return turns[0] if turns else None


class TensorGame(Game):
    """A game on tensors with one sub-env, for evaluation and for the modes that run Python envs."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.seats, self._single = tensor_seats(env), vector.FirstOfVector(env)

    def spaces(self, seat: int) -> tuple[Space, Space]:
        return self._single.observation_space, self._single.action_space

    def reset(self, seed: int, options: Info | None) -> Turn | None:
        self._gathered = np.zeros(len(self.seats))
        self._last_turns: deque[Turn] | None = None
        return self._turn(*self._single.reset(seed=seed, options=options))

    def step(self, action: object) -> Turn | None:
        if self._last_turns is None:
            observation, rewards, terminated, truncated, info = self._single.step_all(action)
            self._gathered += with_shape(as_arrays(rewards), "the reward", (len(self.seats),), (1,))[0]
            observation, info = self._single.first_of(observation, info)
            if not (terminated[0] or truncated[0]):
                return self._turn(observation, info)
            flags = bool(terminated[0]), not terminated[0]
            self._last_turns = deque(
                Turn(seat, observation, values.read_reward(reward), *flags, info)
                for seat, reward in enumerate(self._gathered)
            )
        return self._last_turns.popleft() if self._last_turns else None

    def _turn(self, observation: object, info: Any) -> Turn:
        if (seat := int(info.get(SEAT_KEY, -1))) not in range(len(self.seats)):
            raise UsageError(f"info[{SEAT_KEY!r}] must be the index of the seat that is to move")
        reward, self._gathered[seat] = values.read_reward(self._gathered[seat]), 0
        return Turn(seat, observation, reward, False, False, info)


def is_pettingzoo(env: object) -> bool:
    return is_a(env, "AECEnv") or is_a(env, "ParallelEnv")


def from_pettingzoo(env: object) -> Game:
    return TurnBasedGame(env) if is_a(env, "AECEnv") else SimultaneousGame(env)


def tensor_seats(env: object) -> tuple[str, ...]:
    """Returns the seats of a game on tensors, and nothing for any other env."""
    is_vector = is_a(env, "VectorEnv")
    return tuple(map(str, getattr(env, "metadata", {}).get(SEATS_KEY, ()))) if is_vector else ()
