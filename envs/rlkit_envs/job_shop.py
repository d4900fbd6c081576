"""Job-shop scheduling, with action masks."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

LONGEST_OPERATION = 9


class JobShopEnv(gymnasium.Env[NDArray[np.float32], np.int64]):
    """Each job visits every machine once, in an order and for times that are drawn at each reset.

    An action picks the job whose next operation is placed next, as early as job and machine allow.
    The rewards sum to minus the makespan. A job is legal if it is unfinished and could start before
    any waiting operation could end, which keeps a best schedule within reach. An illegal action raises.

    The observation has a row for each job, zero once it is finished: its next operation's duration,
    how much later than the earliest one that would start, the idle time it would leave on its machine,
    the job's remaining work and operations, and the work that remains for that machine.
    """

    N_FEATURES = 6

    def __init__(self, n_jobs: int = 6, n_machines: int = 6) -> None:
        if not all(isinstance(size, int) and size >= 1 for size in (n_jobs, n_machines)):
            raise ValueError(
                f"n_jobs and n_machines must be whole numbers from 1, not {n_jobs!r} and {n_machines!r}"
            )
        self.n_jobs, self.n_machines = n_jobs, n_machines
        self.observation_space = Box(0, np.inf, (n_jobs, self.N_FEATURES), np.float32)
        self.action_space = Discrete(n_jobs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """`options` may give an instance, as `machines` and `durations`, each [n_jobs, n_machines]."""
        super().reset(seed=seed)
        shape = (self.n_jobs, self.n_machines)
        if options:
            self._machines, self._durations = (
                np.reshape(options[key], shape) for key in ("machines", "durations")
            )
        else:
            self._machines = self.np_random.random(shape).argsort(1)
            self._durations = self.np_random.integers(1, LONGEST_OPERATION + 1, shape)
        self._placed = np.zeros(self.n_jobs, int)
        self._job_free, self._machine_free = np.zeros(self.n_jobs), np.zeros(self.n_machines)
        self._job_work = self._durations.sum(1)
        self._machine_work = np.bincount(self._machines.ravel(), self._durations.ravel(), self.n_machines)
        return self._look(), {}

    def step(self, action: np.int64) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        job = int(action)
        if not (0 <= job < self.n_jobs and self._legal[job]):
            raise ValueError(f"job {job} is not legal now; these are: {np.flatnonzero(self._legal).tolist()}")
        machine, duration = self._machines[job, self._placed[job]], self._durations[job, self._placed[job]]
        makespan_before = self._job_free.max()
        end = max(self._job_free[job], self._machine_free[machine]) + duration
        self._job_free[job] = self._machine_free[machine] = end
        self._job_work[job] -= duration
        self._machine_work[machine] -= duration
        self._placed[job] += 1
        makespan = float(self._job_free.max())
        finished = bool((self._placed == self.n_machines).all())
        return self._look(), float(makespan_before - makespan), finished, False, {"makespan": makespan}

    def action_masks(self) -> NDArray[np.bool_]:
        return self._legal.copy()

    def _look(self) -> NDArray[np.float32]:
        """Work out which jobs are legal, and the observation."""
        waiting = self._placed < self.n_machines
        operation = np.arange(self.n_jobs), np.minimum(self._placed, self.n_machines - 1)
        machine, duration = self._machines[operation], self._durations[operation]
        start = np.maximum(self._job_free, self._machine_free[machine])
        self._legal: NDArray[np.bool_] = waiting & (
            start < (start + duration).min(initial=np.inf, where=waiting)
        )
        features = [
            duration / LONGEST_OPERATION,
            (start - start.min(initial=start.max(), where=waiting)) / LONGEST_OPERATION,
            (start - self._machine_free[machine]) / LONGEST_OPERATION,
            self._job_work / (LONGEST_OPERATION * self.n_machines / 2),
            1 - self._placed / self.n_machines,
            self._machine_work[machine] / (LONGEST_OPERATION * self.n_jobs / 2),
        ]
        return np.where(waiting[:, None], np.array(features, np.float32).T, np.float32(0))
