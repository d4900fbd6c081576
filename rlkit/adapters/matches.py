"""A game in progress, with opponents in some of its seats."""

import copy
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium
import numpy as np

from rlkit import seeding
from rlkit.adapters import masks, spaces
from rlkit.adapters.games import Game, Turn
from rlkit.adapters.spaces import Info
from rlkit.adapters.spec import EnvSpec
from rlkit.buffers import Array

SELF = "self"
"""The name that stands for the policy itself among the opponents."""
RESULTS = "win", "draw", "loss"
OPPONENT_RETURN = "opponent_return"
# A game ends after this many turns running of the opponent's alone, because it might go on for ever.
_MAX_OPPONENT_TURNS = 10_000


class Opponent(Protocol):
    def act(self, matches: "Sequence[Match]") -> list[object]:
        """Returns an action for the present turn of each match."""


@dataclass(frozen=True)
class Opponents:
    """The players that the policy may meet, by name, and each one's odds of being drawn for a game."""

    players: Mapping[str, Opponent] = field(default_factory=dict)
    odds: Mapping[str, float] = field(default_factory=lambda: {SELF: 1.0})

    def draw(self, generator: np.random.Generator) -> str:
        names, totals = list(self.odds), np.cumsum(list(self.odds.values()))
        return names[int(totals.searchsorted(generator.random() * totals[-1], "right"))]


class SeatView(gymnasium.Env[object, object]):
    """One seat's spaces and mask method, in the form in which masks and specs are looked for."""

    def __init__(self, game: Game, seat: int) -> None:
        self.env, self.metadata = game.env, dict(getattr(game.env, "metadata", {}))
        self.observation_space, self.action_space = game.spaces(seat)

    def __getattr__(self, name: str) -> Any:
        if name in masks.NAMES:
            return getattr(self.env, name)
        raise AttributeError(name)


class Match:
    """Plays one env's games. The policy holds the seats in `side`, and one opponent holds the others."""

    turn: Turn | None
    """None once the game is over."""

    def __init__(self, game: Game, own_seats: Sequence[int], mask_key: str | None) -> None:
        """Without `own_seats`, the policy takes one seat against an opponent, and every seat otherwise."""
        self.game, self._own_seats, self._mask_key = game, own_seats, mask_key
        self._seat_inputs: dict[tuple[int, bool], tuple[EnvSpec, Callable[[], Array | None]]] = {}

    def begin(self, seed: int, number: int, opponents: Opponents | str, options: Info | None = None) -> None:
        """Starts a game, against one drawn from `opponents` or named by it. `number` rotates the seats."""
        n_seats, self.seed, self.number = len(self.game.seats), seed, number
        self.generator = seeding.generator(seed, seeding.Stream.OPPONENTS)
        """For all of the opponent's random choices."""
        self.opponent = opponents if isinstance(opponents, str) else opponents.draw(self.generator)
        self.side = self._own_seats or (range(n_seats) if self.opponent == SELF else [number % n_seats])
        self.memory: dict[int, Any] = {}
        """What the opponent keeps from turn to turn, by seat."""
        self.returns, self.has_acted = [0.0] * n_seats, [False] * n_seats
        self.has_appeared, self._opponent_turns = [False] * n_seats, 0
        self._show(self.game.reset(seed, copy.deepcopy(options)))

    def step(self, action: object) -> None:
        """Takes the present turn. `action` is ignored if its agent is done."""
        assert self.turn
        is_done = self.turn.is_done
        self.has_acted[self.turn.seat] = not is_done
        self._opponent_turns = 0 if self.turn.seat in self.side else self._opponent_turns + 1
        turn = self.game.step(None if is_done else action)
        self._show(turn if self._opponent_turns < _MAX_OPPONENT_TURNS else None)

    def seat_inputs(self, takes_masks: bool = True) -> tuple[EnvSpec, Array | None]:
        """Returns the spec of the seat that is to move, and its flat mask."""
        assert self.turn
        if (key := (self.turn.seat, takes_masks)) not in self._seat_inputs:
            self._seat_inputs[key] = self._find_inputs(self.turn, takes_masks)
        spec, read_mask = self._seat_inputs[key]
        return spec, read_mask()

    @property
    def side_returns(self) -> list[float]:
        """The returns of the policy's seats, without any whose agent never joined the game."""
        return [self.returns[seat] for seat in self.side if self.has_appeared[seat]]

    @property
    def side_return(self) -> float:
        return statistics.fmean(self.side_returns)

    def result(self, is_cut: bool = False) -> dict[str, float]:
        """Returns the flags in `RESULTS`, and the best opposing seat's return. Empty in self-play.

        To share the highest return is a win unless all do, so that a teammate's equal return is no draw.
        """
        seats = range(len(self.returns))
        others = [self.returns[seat] for seat in seats if self.has_appeared[seat] and seat not in self.side]
        if not others:
            return {}
        own = self.side_return
        has_lost = own < max(others) and not is_cut
        has_won = own > min(others) and not (has_lost or is_cut)
        flags = has_won, not (has_won or has_lost), has_lost
        return {**dict(zip(RESULTS, flags, strict=True)), OPPONENT_RETURN: max(others)}

    def _show(self, turn: Turn | None) -> None:
        self.turn = turn
        if turn:
            self.returns[turn.seat] += turn.reward
            self.has_appeared[turn.seat] = True

    def _find_inputs(self, turn: Turn, takes_masks: bool) -> tuple[EnvSpec, Callable[[], Array | None]]:
        view = SeatView(self.game, turn.seat)
        source = (
            masks.find_mask_source(view, turn.observation, turn.info, self._mask_key) if takes_masks else None
        )
        spec = EnvSpec.of(view, source, caps=(1, 1))
        if source is None:
            return spec, lambda: None
        get, read = source.getter(view), masks.MaskReader(spec.action_space, source).read

        def read_mask() -> Array:
            assert self.turn
            return read(get(self.turn.observation, self.turn.info)).astype(bool)

        return spec, read_mask


def opponents_actions(matches: Sequence[Match], opponents: Opponents) -> list[object]:
    """Returns each match's opponent's action. Each player acts once, on a batch."""
    by_name, actions = defaultdict(list), dict[int, object]()
    for i, match in enumerate(matches):
        by_name[match.opponent].append(i)
    for name, indices in by_name.items():
        actions.update(zip(indices, opponents.players[name].act([matches[i] for i in indices]), strict=True))
    return [actions[i] for i in range(len(matches))]


def seats_differ(game: Game, seats: Sequence[int]) -> str | None:
    """Describes two of these seats that no one policy can play, or returns None."""

    def outline(seat: int) -> str:
        observations, actions = game.spaces(seat)
        return f"observes {spaces.outline(observations)} and acts in {actions}"

    first, *others = seats
    expected = outline(first)
    for seat in others:
        if (found := outline(seat)) != expected:
            return f"{game.seats[first]} {expected}, but {game.seats[seat]} {found}"
    return None
