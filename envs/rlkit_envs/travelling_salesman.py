"""The travelling salesman problem, with action masks."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray


class TravellingSalesmanEnv(gymnasium.Env[NDArray[np.float32], np.int64]):
    """Visit each of `n_cities` random points in the unit square once, starting and ending at city 0.

    An action picks the next city, and the rewards sum to minus the tour's length. A city is legal until it
    is visited. An illegal action raises.

    The observation has a row for each city, which is zero once it is visited. The map is turned so that the
    salesman is at the origin and city 0 lies along the first axis. The unit of length is the mean distance
    from an open city to its nearest neighbour, so that maps of any density look alike. A row has:

    - the city's position, with far ones drawn in, and its direction from the salesman (4 values)
    - its distances from the salesman, from city 0, and from its two nearest open neighbours (4 values)
    - the same in every row: the distance from the salesman to city 0, and the unit of length (2 values)
    """

    N_FEATURES = 10

    def __init__(self, n_cities: int = 20) -> None:
        if not (isinstance(n_cities, int) and n_cities >= 3):
            raise ValueError(f"n_cities must be a whole number from 3, not {n_cities!r}")
        self.n_cities = n_cities
        self.observation_space = Box(-np.inf, np.inf, (n_cities, self.N_FEATURES), np.float32)
        self.action_space = Discrete(n_cities)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """`options` may give an instance, as `cities` [n_cities, 2]."""
        super().reset(seed=seed)
        shape = self.n_cities, 2
        self.cities = np.reshape(options["cities"], shape) if options else self.np_random.random(shape)
        self.city = 0
        """Where the salesman is."""
        # As complex numbers, the map turns by one product.
        self._points = self.cities @ np.array([1, 1j])
        self.distances: NDArray[np.float64] = abs(self._points[:, None] - self._points)
        self._is_open, self._length = np.arange(self.n_cities) > 0, 0.0
        self._to_others = self.distances + np.diag(np.full(self.n_cities, np.inf))
        return self._look(), {}

    def step(self, action: np.int64) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        city = int(action)
        if not (0 <= city < self.n_cities and self._is_open[city]):
            raise ValueError(f"city {city} is not open; these are: {np.flatnonzero(self._is_open).tolist()}")
        distance = float(self.distances[self.city, city])
        self.city, self._is_open[city] = city, False
        finished = not self._is_open.any()
        distance += float(self.distances[city, 0]) if finished else 0.0
        self._length += distance
        return self._look(), -distance, finished, False, {"tour_length": self._length}

    def action_masks(self) -> NDArray[np.bool_]:
        return self._is_open.copy()

    def _look(self) -> NDArray[np.float32]:
        observation = np.zeros((self.n_cities, self.N_FEATURES), np.float32)
        if not len(open_cities := self._is_open.nonzero()[0]):
            return observation
        # The tour may also reach a city from where the salesman is, or leave it for city 0.
        neighbours = self._to_others.take(open_cities, 0).take([*open_cities, self.city, 0], 1)
        neighbours.sort(1)
        unit = max(neighbours[:, 0].sum() / len(open_cities), 1e-9)
        home = self._points[0] - self._points[self.city]
        offset = (self._points[open_cities] - self._points[self.city]) * (abs(home) / home if home else 1)
        distance = abs(offset)
        direction = offset / np.maximum(distance, 1e-9)
        rows = np.empty((self.N_FEATURES, len(open_cities)))
        rows[4], rows[5], rows[6:8] = distance, self.distances[0, open_cities], neighbours[:, :2].T
        rows[8], rows[9] = abs(home), unit
        rows[4:9] = np.log1p(rows[4:9] / unit)
        rows[2], rows[3] = direction.real, direction.imag
        rows[:2] = rows[2:4] * rows[4]
        observation[open_cities] = rows.T
        return observation
