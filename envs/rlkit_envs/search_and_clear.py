"""A task of macro-actions that take time, which a low-level controller carries out."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from numpy.typing import NDArray

from rlkit_envs.steering import FIELD, Controller, Vehicle, scripted_controller

SEARCH, LOCATE, CLEAR, RELOAD, DONE = range(5)
DISTANCE, CHANCE = 4, 5
"""Columns of a site's features, after its job's four."""
WORK_TICKS, CHARGES = 2, 2
_MOST_TICKS_A_LEG = 100

Observation = dict[str, NDArray[np.float32]]


class SearchAndClearEnv(gymnasium.Env[Observation, int]):
    """Clear all targets in the least time. They are hidden at some of the sites, with known odds.

    An action picks a site, drives there, and does its next job: search it, locate the contact that the
    search found nearby, or clear the located target, which uses up a charge. Site 0 is the base, whose job
    is to reload. A step's `info["duration"]` is its ticks, and its reward is minus that.

    `sites` has a row for each: its job one-hot, its distance, its chance of hiding a target, its offset, and
    how far it is from the base and from the other open sites. `status` has the charges, the targets that are
    not found and not cleared, and the base's offset.
    """

    metadata = {"duration_key": "duration", "render_modes": []}  # noqa: RUF012

    def __init__(
        self, n_sites: int = 8, n_targets: int = 6, controller: Controller = scripted_controller
    ) -> None:
        if not (isinstance(n_sites, int) and isinstance(n_targets, int) and 1 <= n_targets <= n_sites):
            raise ValueError(
                f"n_targets must be a whole number from 1 to n_sites, not {n_targets!r} of {n_sites!r}"
            )
        if not callable(controller):
            raise ValueError(f"controller must be a function, such as a policy's act, not {controller!r}")
        self._n_sites, self._n_targets, self._controller = n_sites, n_targets, controller
        sites, status = (Box(-np.inf, np.inf, shape, np.float32) for shape in ((n_sites + 1, 10), (5,)))
        self.observation_space = Dict({"sites": sites, "status": status})  # type: ignore[assignment]
        self.action_space = Discrete(n_sites + 1)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        random, count = self.np_random, self._n_sites + 1
        self._places = random.uniform(0, FIELD, (count, 2)) @ [1, 1j]
        self._drifts = random.uniform(-2, 2, (count, 2)) @ [1, 1j]
        self._odds = np.append(0, random.uniform(0.2, 1, self._n_sites))
        self._hidden = set(
            random.choice(count, self._n_targets, False, self._odds / self._odds.sum()).tolist()
        )
        self._jobs = np.array([RELOAD] + [SEARCH] * self._n_sites)
        self._vehicle = Vehicle(complex(self._places[0]))
        self._charges, self._uncleared, self._time = CHARGES, self._n_targets, 0
        return self._look(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self._legal[action]:
            raise ValueError(f"site {action} has no job that can be done now")
        goal, vehicle, ticks = complex(self._places[action]), self._vehicle, 0
        while not vehicle.is_at(goal) and ticks < _MOST_TICKS_A_LEG:
            vehicle.tick(self._controller(vehicle.view(goal)))
            ticks += 1
        if vehicle.is_at(goal):
            vehicle.velocity, ticks = 0j, ticks + WORK_TICKS
            self._work(int(action))
        self._time += ticks
        info = {"duration": ticks, "time": self._time, "success": not self._uncleared}
        return self._look(), -ticks, not self._uncleared, False, info

    def action_masks(self) -> NDArray[np.bool_]:
        return self._legal.copy()

    def _work(self, site: int) -> None:
        job = self._jobs[site]
        if job == RELOAD:
            self._charges = CHARGES
        elif job == CLEAR:
            self._jobs[site], self._charges, self._uncleared = DONE, self._charges - 1, self._uncleared - 1
        elif job == LOCATE:
            self._jobs[site] = CLEAR
        elif site in self._hidden:
            self._hidden.remove(site)
            self._jobs[site] = LOCATE
            self._places[site] += self._drifts[site]
        else:
            self._jobs[site] = DONE
        if not self._hidden:
            self._jobs[self._jobs == SEARCH] = DONE

    def _look(self) -> Observation:
        jobs, places = self._jobs, self._places
        needs_charges = self._charges < min(CHARGES, self._uncleared)
        self._legal: NDArray[np.bool_] = np.array([True, True, self._charges > 0, needs_charges, False])[jobs]
        odds, is_open = self._odds * (jobs == SEARCH), jobs < RELOAD
        chance = np.minimum(1, odds * len(self._hidden) / (odds.sum() or 1))
        offsets = places - self._vehicle.position
        from_others = abs(places[:, None] - places) @ is_open / max(1, is_open.sum())
        columns = [abs(offsets), chance, offsets.real, offsets.imag, abs(places - places[0]), from_others]
        sites = np.vstack([jobs == np.arange(DONE)[:, None], columns]).T
        status = [self._charges, len(self._hidden), self._uncleared, offsets[0].real, offsets[0].imag]
        return {"sites": sites.astype(np.float32), "status": np.array(status, np.float32)}


def greedy(observation: Observation, mask: NDArray[np.bool_]) -> int:
    """Does the job with the most progress a tick: a search is worth its chance of a find, any other job 1.

    It reloads only once it is out of charges.
    """
    sites = observation["sites"]
    worth = np.where(sites[:, SEARCH], sites[:, CHANCE], 1.0)
    worth[0] = observation["status"][0] == 0
    return int(np.where(mask, worth / (sites[:, DISTANCE] + WORK_TICKS), -1).argmax())
