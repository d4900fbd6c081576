"""Keeps a player ready for each recent size of its sets."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Player = TypeVar("Player")

_MAX_SIZES = 64


class SizeCache(Generic[Player]):
    """Drops its oldest entry when it is full. Threads may share it, because no dict is changed in place."""

    def __init__(self) -> None:
        self._players: dict[Hashable, Player] = {}

    def get(self, size: Hashable, make: Callable[[], Player]) -> Player:
        if (player := self._players.get(size)) is None:
            player = make()
            kept = list(self._players.items())[1 - _MAX_SIZES :]
            self._players = dict([*kept, (size, player)])
        return player
