"""The one collection loop. Every sampler runs it, on all of a buffer's columns or on some."""

from collections.abc import Callable, Iterator

import numpy as np

from rlkit import seeding
from rlkit.adapters import EnvGroup, EnvSource, EnvSpec
from rlkit.adapters.pulse import Pulse
from rlkit.agents import Agent
from rlkit.buffers import Array, Episode, Tree, leaves

Stop = Callable[[], object]

# The most noise values to hold at once: a whole batch's, unless there are thousands of actions.
_NOISE_BLOCK = 2**18


class Collector:
    def __init__(self, source: EnvSource, columns: range, seed: int, pulse: Pulse) -> None:
        self._envs = EnvGroup(source, columns, seed, pulse)
        self._columns, self._seed = columns, seed
        self._global_streams = seeding.GlobalStreams(seed, column=columns[0])

    def probe(self) -> EnvSpec:
        with self._global_streams.active():
            return self._envs.probe()

    def start(self, buffer: Tree, spec: EnvSpec) -> None:
        """Make the envs. `buffer` has T + 1 rows and everyone's columns."""
        self._buffer = buffer[:, self._columns.start : self._columns.stop]
        self._observation = leaves(self._buffer.observation)
        self._mask = self._buffer.mask if spec.mask_source else None
        with self._global_streams.active():
            self._envs.start(self._buffer, spec)
        # A stream for each column, so that a batch does not depend on who steps which env.
        self._generators = [seeding.generator(self._seed, seeding.Stream.ACTIONS, c) for c in self._columns]

    def collect(self, agent: Agent, stop: Stop | None) -> list[Episode]:
        """Fill the buffer, going on from its last row."""
        buffer, observation, mask = self._buffer, self._observation, self._mask
        carried = observation if mask is None else [*observation, mask]
        for leaf in carried:
            leaf[0] = leaf[-1]
        action, horizon = buffer.action, len(buffer.action) - 1
        buffer.reward[:], buffer.terminated[:], buffer.truncated[:], buffer.valid[:] = 0, False, False, True

        act, step = agent.actor(), self._envs.step
        episodes: list[Episode] = []
        with self._global_streams.active():
            for row, noise in enumerate(self._noise(agent, horizon)):
                if stop is not None and stop():
                    buffer.valid[row:] = False
                    for leaf in carried:
                        leaf[row + 1 :] = leaf[row]
                    break
                action[row] = act(
                    [leaf[row] for leaf in observation], mask if mask is None else mask[row], noise
                )
                step(row, action[row], episodes)
        return episodes

    def close(self) -> None:
        self._envs.close()

    def _noise(self, agent: Agent, horizon: int) -> Iterator[Array]:
        """[B, noise_size] for each row."""
        block = max(1, _NOISE_BLOCK // (len(self._columns) * agent.noise_size))
        for start in range(0, horizon, block):
            rows = min(block, horizon - start)
            yield from np.stack(
                [agent.noise(stream, rows) for stream in self._generators], 1, dtype=np.float32
            )
