"""Sampling in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np

from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, close_seconds, stuck_for
from rlkit.agents import Agent
from rlkit.buffers import Batch
from rlkit.errors import EnvError
from rlkit.samplers.base import Sampler
from rlkit.samplers.chooser import Chooser, Stop
from rlkit.samplers.collector import Collector
from rlkit.system.resources import torch_threads
from rlkit.system.watchdog import watchdog


class SerialSampler(Sampler):
    """Steps every env in this process, where a debugger can reach it. See `Sampler` for the arguments."""

    mode = "serial"

    def _start(self) -> None:
        self._pulse = Pulse(np.zeros(3, np.int64))
        self._collector = Collector(self.source, [range(self.n_envs)], self.seed, self._pulse)
        with self._watched(self.timeout):
            spec = self._collector.probe()
            self._allocate(spec, shared=False)
            self._collector.start(spec)
        self._chooser = Chooser([range(self.n_envs)], self.seed)

    def _collect(self, agent: Agent, stop: Stop | None) -> Batch:
        self._chooser.begin(self._buffers[0], agent, stop)
        with self._watched(self.timeout), torch_threads(agent.useful_threads):
            report = self._collector.collect(self._buffers[0], self._chooser)
        return self._batch(0, [report], waiting=0.0)

    def _shut_down(self) -> None:
        with self._watched(close_seconds(self.timeout)):
            self._collector.close()

    @contextmanager
    def _watched(self, timeout: float) -> Iterator[None]:
        patience = timeout

        def is_stuck() -> bool:
            return self._pulse.still_for() > patience and self._pulse.place[1] is not Phase.IDLE

        def fail() -> NoReturn:
            nonlocal patience
            if self._pulse.place[1] is not Phase.CLOSE:
                raise EnvError(stuck_for(timeout))
            # Closing goes on to the other envs, and must end soon even if all of them are stuck.
            waited, patience = patience, patience / 3
            raise EnvError(
                f"it was given up on after {waited:.2g} s. With timeout=inf it would be waited for"
            )

        self._pulse.watch()
        with watchdog(is_stuck, fail, POLL_SECONDS):
            yield
