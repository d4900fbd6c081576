"""The rules of Connect Four and a scripted opponent, in operations that numpy and torch share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

ROWS, COLUMNS = 6, 7

Array = Any
"""A numpy array or a tensor."""

# A player's discs are the bits of one integer, column by column from the bottom up. Each column has
# a spare bit on top that is never set, so that no line runs from one column into the next.
_CELLS = 1 << (np.arange(ROWS)[:, None] + (ROWS + 1) * np.arange(COLUMNS))
_FULL = int(_CELLS.sum())
# A product moves each disc one cell along a line. onnxruntime has no shift for signed integers.
_DIRECTIONS = [1 << bits for bits in (1, ROWS, ROWS + 1, ROWS + 2)]


class Games(NamedTuple):
    """Each field is [games]."""

    ours: Array
    theirs: Array
    over: Array


class Rules:
    """Pure functions of `Games`. `convert` turns a numpy array into the kind that they are given."""

    def __init__(self, convert: Callable[[Any], Array]) -> None:
        self._columns = convert(np.arange(COLUMNS))
        self._bottom, self._whole_columns = convert(_CELLS[0]), convert(_CELLS.sum(0))
        self._cells, (self._first, self._second) = convert(_CELLS), convert(np.eye(2, dtype=np.int64))

    def play(
        self, games: Games, column: Array, is_alert: Array, whims: Array
    ) -> tuple[Games, Array, Array, Array]:
        """Our move and the reply: the games after them, and whether we won, lost or moved illegally.

        A game that was over starts anew instead. Where `is_alert`, [games, 1], the opponent wins if it can,
        else blocks a win. Otherwise it takes the open column with the greatest of `whims`, [games, 7].
        """
        (theirs, ours, is_over), won, illegal = self.move(games, column)

        free = self._free_cells(ours, theirs)
        urgency = 2 * _has_four(theirs[:, None] | free) + _has_four(ours[:, None] | free)
        preference = (urgency * is_alert + whims) - 5 * (free == 0)
        theirs = theirs | self._in_column(free, preference.argmax(1)) * ~(games.over | is_over)
        lost = _has_four(theirs)

        return Games(ours, theirs, is_over | lost | ((ours | theirs) == _FULL)), won, lost, illegal

    def move(self, games: Games, column: Array) -> tuple[Games, Array, Array]:
        """One move of two players: the games as the next player sees them, who won, and who moved illegally.

        A game that was over starts anew instead.
        """
        playing = ~games.over
        ours, theirs = games.ours * playing, games.theirs * playing
        move = self._in_column(self._free_cells(ours, theirs), column) * playing
        illegal, won = playing & (move == 0), _has_four(ours | move)
        return Games(theirs, ours | move, won | illegal | ((ours | move | theirs) == _FULL)), won, illegal

    def mask(self, games: Games) -> Array:
        return self._free_cells(games.ours, games.theirs) != 0

    def observation(self, games: Games) -> Array:
        both = games.ours[:, None] * self._first + games.theirs[:, None] * self._second
        return (both[:, :, None, None] & self._cells) != 0

    def _free_cells(self, ours: Array, theirs: Array) -> Array:
        """[games, columns]: the bit of each column's lowest empty cell, or 0 if it is full."""
        return ((ours | theirs)[:, None] + self._bottom) & self._whole_columns

    def _in_column(self, cells: Array, column: Array) -> Array:
        return (cells * (column[:, None] == self._columns)).sum(1)


def _has_four(discs: Array) -> Array:
    lines = None
    for step in _DIRECTIONS:
        pairs = discs & (discs * step)
        fours = pairs & (pairs * step**2)
        lines = fours if lines is None else lines | fours
    return lines != 0


def spaces() -> tuple[Space[Any], Space[Any]]:
    """Of one game's observation and action."""
    return Box(0, 1, (2, ROWS, COLUMNS), np.bool_), Discrete(COLUMNS)


def checked_blunder(blunder: float) -> float:
    if not 0 <= blunder <= 1:
        raise ValueError(f"blunder must be from 0 to 1, not {blunder!r}")
    return blunder
