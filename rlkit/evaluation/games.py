"""Whom a policy plays when it is evaluated on a game."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rlkit import seeding
from rlkit.adapters import EnvSource
from rlkit.adapters.game_env import GameEnv
from rlkit.adapters.matches import SELF, Match, Opponents
from rlkit.agents.opponents import RANDOM, RandomOpponent, as_opponent
from rlkit.errors import EnvError, RlkitError, UsageError, describe
from rlkit.system.working_folder import WorkingFolder

_MIN_GAMES, _MAX_GAMES, _MAX_TURNS = 2, 16, 1_000


def opponents_for(env: object, policy: object, opponent: object, stochastic: bool) -> Opponents | None:
    """Returns the players of the other seats, or None if `env` is no game. A network opponent samples."""
    if not isinstance(env, GameEnv):
        if opponent is not None:
            raise UsageError("This env has only one agent. Leave out the opponent.")
        return None
    if opponent is None:
        opponent = default_opponent(env)
    own = {SELF: as_opponent(policy, stochastic)}
    if isinstance(opponent, str) and opponent == SELF:
        return Opponents(own)
    return Opponents(own | {"opponent": as_opponent(opponent)}, {"opponent": 1.0})


def default_opponent_in(source: EnvSource) -> str:
    with WorkingFolder().active(), closing(source.make()) as env:
        return default_opponent(env)


def default_opponent(env: GameEnv) -> str:
    """Returns "random" if the seats compete or the policy has only some, and "self" for a team."""
    if env.game_spec.has_other_seats:
        return RANDOM
    try:
        with seeding.GlobalStreams(0).active():
            returns = _random_returns(env.match)
    except RlkitError:
        raise
    except Exception as error:
        raise EnvError(
            f"The game failed in random play, with seed {env.match.seed}: {describe(error)}"
        ) from error
    return RANDOM if seats_compete(returns, env.match.game.is_turn_based) else SELF


def seats_compete(returns: Sequence[Sequence[float]], is_turn_based: bool) -> bool:
    """Whether the seats' returns in some games [games, seats] differ more than their total varies.

    Then one seat's gain is another's loss. Without any such sign, a turn-based game counts as a contest.
    """
    table = np.array(returns)
    between_seats, between_games = table.var(1).mean() * table.shape[1], table.sum(1).var()
    if table.shape[1] > 1 and not (between_seats or between_games):
        return is_turn_based
    return bool(between_games < between_seats / 2)


def _random_returns(match: Match) -> list[list[float]]:
    """Plays a few games, always the same ones. Long games are fewer, and are cut."""
    player, returns, n_turns = RandomOpponent(), list[list[float]](), 0
    while len(returns) < _MIN_GAMES or (len(returns) < _MAX_GAMES and n_turns < _MIN_GAMES * _MAX_TURNS):
        match.begin(len(returns), 0, SELF)
        end = n_turns + _MAX_TURNS
        while match.turn and n_turns < end:
            match.step(None if match.turn.is_done else player.act([match])[0])
            n_turns += 1
        returns.append(match.returns)
    return returns
