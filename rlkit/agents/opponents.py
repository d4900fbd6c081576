"""The players that take a game's other seats: a network, a function, or random play."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlkit import checks
from rlkit.adapters import EnvSpec, spaces, values
from rlkit.adapters.matches import SELF, Match, Opponent, Opponents
from rlkit.agents.base import Agent
from rlkit.agents.network_agent import NetworkAgent, policy_spec
from rlkit.agents.scripted import FunctionPolicy, RandomPolicy
from rlkit.agents.size_cache import SizeCache
from rlkit.buffers import Array, allocate, leaves
from rlkit.errors import UsageError
from rlkit.system.resources import torch_threads

RANDOM = "random"


def as_opponent(player: Any, stochastic: bool = True, frozen: bool = False) -> Opponent:
    """Takes an agent, a `Policy`, a function or "random". A `frozen` network is a copy on the CPU."""
    if isinstance(player, AgentOpponent | FunctionOpponent | RandomOpponent):
        return player
    if isinstance(player, str) and player == RANDOM:
        return RandomOpponent()
    if hasattr(player, "acts_as_its_agent"):
        player = player.agent if player.acts_as_its_agent else partial(_PolicyInOneGame, player, stochastic)
    if isinstance(player, Agent):
        return AgentOpponent(copy.deepcopy(player).cpu() if frozen else player, stochastic)
    if not callable(player):
        raise UsageError(
            f"An opponent is a policy, such as rlkit.load_policy(RUN), a function or 'random', not {player!r}"
        )
    return FunctionOpponent(player)


def checked_opponents(
    spec: EnvSpec, players: Mapping[str, object], odds: Mapping[str, float] | None
) -> Opponents:
    """Takes the arguments of `Sampler.set_opponents`."""
    if not spec.game:
        raise UsageError("This env has only one agent, so it takes no opponents.")
    odds = dict.fromkeys(players, 1.0) if odds is None else odds
    checks.known("opponent", odds, [*players, SELF])
    odds = {name: checks.positive(f"the odds of {name}", each) for name, each in odds.items()}
    if not odds or SELF in players or (SELF in odds and spec.game.own_seats):
        raise UsageError(
            'Give the seats that the policy does not play an opponent other than "self": league, random, '
            "a run or a function."
        )
    for player in players.values():
        require_same_preprocessing(player, spec.preprocess)
    return Opponents({name: as_opponent(each, frozen=True) for name, each in players.items()}, odds)


def require_same_preprocessing(opponent: object, preprocess: object) -> None:
    """All seats see one env, so a trained opponent must have learned under the same wrappers."""
    if isinstance(spec := getattr(opponent, "spec", None), EnvSpec) and spec.preprocess != preprocess:
        raise UsageError(
            f"The opponent trained with the preprocessing {spec.preprocess or 'none'}, but the game has "
            f"{preprocess or 'none'}. Use the same for both."
        )


def checksum(opponents: Opponents) -> int:
    """Of the networks' weights, to notice that a fixed opponent has changed."""
    networks = (
        each.agent for _, each in sorted(opponents.players.items()) if isinstance(each, AgentOpponent)
    )
    return zlib.crc32(
        b"".join(p.detach().float().numpy().tobytes() for each in networks for p in each.parameters())
    )


class AgentOpponent:
    """Acts for all its matches in one call of the network. Each seat has a recurrent state of its own."""

    def __init__(self, agent: Agent, stochastic: bool) -> None:
        self.agent, self._stochastic, self._spec = agent, stochastic, policy_spec(agent)
        self._read_observation = values.observation_reader(self._spec.observation_space)
        self._actions_for_env = values.actions_for_env(self._spec.action_space)
        self._observation = allocate(spaces.example(self._spec.observation_space), (1,))
        self._checked_seats: set[int] = set()
        self._sizes = agent.sizes() if isinstance(agent, NetworkAgent) else None
        self._by_size = SizeCache[AgentOpponent]()

    def __reduce__(self) -> tuple[type, tuple[Agent, bool]]:
        return AgentOpponent, (self.agent, self._stochastic)

    def act(self, matches: Sequence[Match]) -> list[object]:
        if (sized := self._sized_for(matches)) is not self:
            return sized.act(matches)
        agent, n = self.agent, len(matches)
        if n > len(leaves(self._observation)[0]):
            self._observation = allocate(spaces.example(self._spec.observation_space), (2 * n,))
        turns, masks = [match.turn for match in matches if match.turn], []
        state = np.zeros((n, agent.state_size), np.float32) if agent.state_size else None
        for i, (match, turn) in enumerate(zip(matches, turns, strict=True)):
            masks.append(self._checked_mask(match, turn.seat))
            self._observation[i] = self._read_observation(turn.observation)
            if state is not None and turn.seat in match.memory:
                state[i] = match.memory[turn.seat]
                if getattr(agent.settings, "previous_reward", False):
                    state[i, -1] = turn.reward
        mask = None if masks[0] is None else np.array(masks)
        noise = None
        if self._stochastic:
            noise = np.concatenate([agent.noise(match.generator, 1) for match in matches], dtype=np.float32)
        with torch_threads(1):
            action, _, hidden = agent.actor()(
                [leaf[:n] for leaf in leaves(self._observation)], mask, noise, state
            )
        if hidden is not None:
            states = agent.next_state(hidden, action, np.zeros(n, np.float32))
            for match, turn, next_state in zip(matches, turns, states, strict=True):
                match.memory[turn.seat] = next_state
        return values.one_by_one(self._actions_for_env(action), self._spec.action_space)

    def _sized_for(self, matches: Sequence[Match]) -> "AgentOpponent":
        """Returns this opponent, or one with the same weights whose sets are as large as the matches'."""
        agent, sizes = self.agent, self._sizes
        if not (sizes and sizes.free and isinstance(agent, NetworkAgent)):
            return self
        needed = sizes.for_acting_in(matches[0].seat_inputs(self._spec.masks)[0])
        if needed == sizes.current:
            each_match = (sizes.grown_for(match.turn.observation) for match in matches if match.turn)
            needed = tuple(map(max, zip(*each_match, strict=True)))
        if needed == sizes.current:
            return self
        return self._by_size.get(needed, lambda: AgentOpponent(agent.resized(needed), self._stochastic))

    def _checked_mask(self, match: Match, seat: int) -> Array | None:
        spec, mask = match.seat_inputs(self._spec.masks)
        if seat not in self._checked_seats:
            if difference := self._spec.difference(spec, with_caps=False):
                raise UsageError(
                    f"the opponent cannot play {match.game.seats[seat]}, where {difference}. Choose one that "
                    "trained for that seat. A league needs all seats to be alike"
                )
            self._checked_seats.add(seat)
        return mask


class FunctionOpponent:
    """Calls a function at each turn. A class gets a new instance for each seat and game."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._by_seat: dict[int, FunctionPolicy] = {}

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return FunctionOpponent, (self._function,)

    def act(self, matches: Sequence[Match]) -> list[object]:
        return [self._act_in(match) for match in matches]

    def _act_in(self, match: Match) -> object:
        (spec, mask), turn, function = match.seat_inputs(), match.turn, self._function
        assert turn
        is_class = isinstance(getattr(function, "func", function), type)
        if turn.seat not in (policies := match.memory if is_class else self._by_seat):
            policies[turn.seat] = FunctionPolicy(function() if is_class else function, spec.action_space)
        offered = {"info": turn.info, "env": match.game.env, "seat": match.game.seats[turn.seat]}
        return policies[turn.seat](
            turn.observation, mask, offered | {"reward": turn.reward, "generator": match.generator}
        )


class _PolicyInOneGame:
    """A `Policy` whose methods were overridden, which must therefore be called one turn at a time."""

    def __init__(self, policy: Any, stochastic: bool) -> None:
        self._policy, self._stochastic = copy.copy(policy), stochastic
        self._policy.reset()

    def __call__(self, observation: object, mask: Array | None, reward: float = 0.0) -> object:
        return self._policy.act(observation, mask, reward=reward, stochastic=self._stochastic)


class RandomOpponent:
    def __init__(self) -> None:
        self._by_seat: dict[int, RandomPolicy] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RandomOpponent, ()

    def act(self, matches: Sequence[Match]) -> list[object]:
        return [self._act_in(match, *match.seat_inputs()) for match in matches]

    def _act_in(self, match: Match, spec: EnvSpec, mask: Array | None) -> object:
        space, generator = spec.action_space, match.generator
        if isinstance(space, Discrete):  # without the calls into torch that the general way takes
            legal = np.arange(space.n) if mask is None else mask.nonzero()[0]
            return space.start + legal[generator.integers(len(legal))]
        assert match.turn
        if match.turn.seat not in self._by_seat:
            self._by_seat[match.turn.seat] = RandomPolicy(spec)
        return self._by_seat[match.turn.seat](mask, generator, space, partial(_sample_of, generator))


def _sample_of(generator: np.random.Generator, box: Box) -> Array:
    """Uniform between finite bounds, and otherwise standard normal. It is clipped later."""
    is_bounded = box.bounded_below & box.bounded_above
    low, high = np.where(is_bounded, box.low, 0), np.where(is_bounded, box.high, 0)
    return np.where(is_bounded, generator.uniform(low, high), generator.standard_normal(box.shape))
