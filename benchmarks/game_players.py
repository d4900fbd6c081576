"""Strong opponents to measure self-play against."""

import functools

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    """Returns each free square's value for the player to move, by minimax."""

    def value(square: int) -> int:
        taken = own | {square}
        if any(taken.issuperset(line) for line in LINES):
            return 1
        return -max(move_values(other, taken).values(), default=0)

    return {square: value(square) for square in range(9) if square not in own | other}


def perfect_tic_tac_toe(observation: dict[str, np.ndarray], generator: np.random.Generator) -> int:
    """Picks at random among the best moves, so that it tests every line that a perfect player may take."""
    own, other = (
        frozenset(plane.nonzero()[0].tolist()) for plane in observation["observation"].reshape(9, 2).T
    )
    values = move_values(own, other)
    return int(generator.choice([square for square in values if values[square] == max(values.values())]))


class ConnectFourMcts:
    """OpenSpiel's MCTS for one game of TensorConnectFour, with the settings of OpenSpiel's own example."""

    def __init__(self, simulations: int = 100) -> None:
        import pyspiel

        self._spiel, self._simulations = pyspiel, simulations
        self._game = pyspiel.load_game("connect_four")
        self._state, self._seen = self._game.new_initial_state(), np.zeros(7, int)

    def __call__(self, observation: np.ndarray, generator: np.random.Generator) -> int:
        discs = observation[1].sum(0)
        for column in np.flatnonzero(discs - self._seen):
            self._state.apply_action(int(column))
        seeds = generator.integers(2**31, size=2).tolist()
        rollouts = self._spiel.RandomRolloutEvaluator(1, seeds[0])
        bot = self._spiel.MCTSBot(self._game, rollouts, 2.0, self._simulations, 1000, True, seeds[1], False)
        self._seen, action = discs, bot.step(self._state)
        self._state.apply_action(action)
        return action
