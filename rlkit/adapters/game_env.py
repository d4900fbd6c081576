"""A game as a single env, seen from one seat. Evaluation plays it, and a sampler reads its spec."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.spaces import Box

from rlkit import checks
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.games import Game, Turn, tensor_seats
from rlkit.adapters.matches import SELF, Match, Opponents, SeatView, seats_differ
from rlkit.adapters.spaces import Env, Info, Space
from rlkit.adapters.spec import GameSpec
from rlkit.adapters.vector import FirstOfVector
from rlkit.errors import UsageError

MAX_UNPLAYED_GAMES = 100
NEVER_MOVES = (
    f"in {MAX_UNPLAYED_GAMES} games running, no seat of the policy got a turn. Check seats (--seats)"
)


class UnplayedGame(Exception):
    """The game ended before the policy's first turn, as when a poker opponent folds."""

    def __init__(self, total_reward: float, info: Info) -> None:
        self.total_reward, self.info = total_reward, info


class GameEnv(SeatView):
    """The reset's seed picks the seat. The player named `SELF` holds the other seats of the policy's side.

    The rewards sum to the mean return of that side, and the last info says who won.
    """

    skips_unplayed_games = True
    """If false, `reset` raises `UnplayedGame` instead of going on to the next seed."""
    step_limit = math.inf
    """The game is cut once a teammate has taken this many turns since the seat's last one."""
    own_reward = 0.0
    """What the seat itself got from the last step."""

    def __init__(
        self, game: Game, seats: Sequence[str], mask_key: str | None, opponents: Callable[[], Opponents]
    ) -> None:
        checks.known("seat", seats, game.seats)
        own = sorted({game.seats.index(name) for name in seats})
        own = [] if len(own) == len(game.seats) else own
        if difference := seats_differ(game, own or range(len(game.seats))):
            raise UsageError(
                f"One policy cannot play agents with different spaces: {difference}. Name alike agents with "
                "seats (--seats NAME ...), and give the others an opponent (--opponent), or pad the spaces."
            )
        super().__init__(game, own[0] if own else 0)
        self.game_spec = GameSpec(
            game.seats, tuple(game.seats[seat] for seat in own), is_turn_based=game.is_turn_based
        )
        self.match, self._opponents = Match(game, own, mask_key), opponents
        self.render_mode = getattr(game.env, "render_mode", None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[object, Any]:
        match, first_seed = self.match, self.match.seed + 1 if seed is None else seed
        for attempt in range(MAX_UNPLAYED_GAMES):
            # A seat may stay empty in a game, so the others are tried before the next seed.
            number = first_seed + attempt
            match.begin(first_seed + attempt // len(match.game.seats), number, self._opponents(), options)
            self.seat, self._paid = match.side[number % len(match.side)], 0.0
            self._last_turn: Turn | None = None
            if turn := self._play_others():
                return turn.observation, turn.info
            if match.side_returns and not self.skips_unplayed_games:
                raise UnplayedGame(match.side_return, match.result(self.is_cut))
        raise UsageError(NEVER_MOVES)

    def step(self, action: object) -> tuple[object, float, bool, bool, Any]:
        match, self._last_turn = self.match, self.match.turn
        match.step(action)
        if turn := self._play_others():
            self._paid, self.own_reward = self._paid + turn.reward, turn.reward
            return turn.observation, turn.reward, False, False, turn.info
        last = self._last_turn
        assert last
        self.own_reward = match.returns[self.seat] - self._paid
        truncated = last.truncated or (self.is_cut and not last.terminated)
        info = {**last.info, **match.result(self.is_cut)}
        return last.observation, match.side_return - self._paid, not truncated, truncated, info

    @property
    def is_cut(self) -> bool:
        """After an episode, whether its game was still going on."""
        return self.match.turn is not None

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _play_others(self) -> Turn | None:
        """Returns the seat's next turn to act, or None once the game is over or cut."""
        match, players = self.match, self._opponents().players
        turns_taken = [0] * len(match.game.seats)
        while turn := match.turn:
            if turn.seat == self.seat and not turn.is_done:
                return turn
            if turn.seat == self.seat:
                self._last_turn = turn
            name = SELF if turn.seat in match.side else match.opponent
            if not (turn.is_done or name in players):
                self.seat = turn.seat  # only the spec is being read, for which any seat of the side will do
                return turn
            turns_taken[turn.seat] += name == SELF and not turn.is_done
            if turns_taken[turn.seat] > self.step_limit:
                return None
            match.step(None if turn.is_done else players[name].act([match])[0])
        return None


def game_of(env: Env) -> GameSpec | None:
    if isinstance(env, GameEnv):
        return env.game_spec
    seats = tensor_seats(env.env) if isinstance(env, FirstOfVector) else ()
    return GameSpec(seats) if seats else None


def state_space(game: Game) -> Space:
    try:
        state = game.state()
    except NotImplementedError:
        raise UsageError("This game has no state(). Write one, or leave out critic_state.") from None
    if (declared := getattr(game.env, "state_space", None)) is not None:
        return declared  # type: ignore[no-any-return]
    return Box(-math.inf, math.inf, as_numbers(state, "state()").shape)
