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
_STANDARD_ERRORS, _UNEVEN_CORRELATION, _EVEN_CORRELATION = 3, -0.2, -0.7


def opponents_for(env: object, policy: object, opponent: object, stochastic: bool) -> Opponents | None:
    """Returns the players of the other seats, or None if `env` is no game. A network opponent samples."""
    if not isinstance(env, GameEnv):
        if opponent is not None:
            raise UsageError("This env has only one agent, so it takes no opponent, given or from the run.")
        return None
    if opponent is None:
        opponent = default_opponent(env)
    own = {SELF: as_opponent(policy, stochastic)}
    if isinstance(opponent, str) and opponent == SELF:
        return Opponents(own)
    return Opponents(own | {"opponent": as_opponent(opponent)}, {"opponent": 1.0})


def default_opponent_in(source: EnvSource) -> str:
    """Makes one more env, beside any that a sampler has."""
    with WorkingFolder().active():
        try:
            env = source.make()
        except Exception as error:
            raise EnvError(
                f"A second {source.name} failed to start ({describe(error)}). It was to show whether the "
                "seats compete. For a team, pass eval_opponent='self' (--eval-opponent self)."
            ) from error
        with closing(env):
            return default_opponent(env)


def default_opponent(env: GameEnv) -> str:
    """Returns "random" if the seats compete or the policy has only some, and "self" for a team."""
    if env.game_spec.own_seats:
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
    """Whether some games' returns [games, seats] show that one seat's gain is another's loss.

    Without any rewards, a turn-based game counts as a contest.
    """
    table = np.array(returns, float)
    between_seats, between_games = table.var(1).mean() * table.shape[1], table.sum(1).var()
    if not (between_seats or between_games):
        return is_turn_based
    if between_games < between_seats / 2:
        return True
    # With sides of different sizes the total varies too, but one side's return moves against the other's.
    # Less of that suffices if one seat is steadily ahead, as it would not be in a team of equals.
    means = table.mean(0)
    ahead, behind = table[:, means.argmax()], table[:, means.argmin()]
    is_steady = (ahead - behind).mean() * len(table) ** 0.5 > _STANDARD_ERRORS * (ahead - behind).std()
    limit = (_UNEVEN_CORRELATION if is_steady else _EVEN_CORRELATION) * ahead.std() * behind.std()
    return bool(len(table) >= _MAX_GAMES // 2 and np.cov(ahead, behind, bias=True)[0, 1] < limit)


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
