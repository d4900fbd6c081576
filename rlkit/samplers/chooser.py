"""Choosing actions for columns of a buffer, in whichever process holds the weights."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.agents import Agent
from rlkit.buffers import Array, Tree, leaves

Stop = Callable[[], object]

# The most noise values to hold at once: a whole batch's, unless there are thousands of actions or envs.
_NOISE_BLOCK = 2**21


class Chooser:
    """Fills in the actions of some groups of columns, row by row."""

    def __init__(self, groups: Sequence[range], seed: int) -> None:
        self._groups = [_Columns(columns, seed) for columns in groups]

    def begin(self, buffer: Tree, agent: Agent, stop: Stop | None) -> None:
        self._act, self._stop = agent.actor(), stop
        self._is_cut, self.seconds = False, 0.0
        for group in self._groups:
            group.begin(buffer, agent)

    def state_dict(self) -> dict[str, Any]:
        streams = (item for group in self._groups for item in group.streams.items())
        return {f"noise {column}": stream.bit_generator.state for column, stream in streams}

    def load_state_dict(self, state: Mapping[str, Any], seed: int) -> list[int]:
        for group in self._groups:
            for column in group.streams:
                group.streams[column] = stream = seeding.generator(seed, seeding.Stream.ACTIONS, column)
                stream.bit_generator.state = state.get(f"noise {column}", stream.bit_generator.state)
        return []

    def observed(self) -> None:
        """Nothing: whoever has stepped the envs calls `choose` next."""

    def choose(self, index: int, row: int) -> bool:
        """Write this group's actions. False, for every group of a row, if the batch is cut there."""
        started, group = time.perf_counter(), self._groups[index]
        if index == 0 and self._stop is not None:
            self._is_cut = bool(self._stop())
        if self._is_cut:
            group.record_log_probs(row)
            return False
        if row == group.block.stop:
            group.draw_noise(row)
        mask = None if group.mask is None else group.mask[row]
        noise = group.noise[row - group.block.start]
        group.action[row], outputs = self._act([leaf[row] for leaf in group.observation], mask, noise)
        if group.log_prob is not None:
            group.outputs.append(outputs)
            if row + 1 == group.block.stop:
                group.record_log_probs(row + 1)
        self.seconds += time.perf_counter() - started
        return True


class _Columns:
    """One group's views and noise. What can be done for many rows at once is done in blocks."""

    def __init__(self, columns: range, seed: int) -> None:
        self._columns = slice(columns.start, columns.stop)
        # A stream for each column, so that a batch does not depend on who acts for which env.
        self.streams = {column: seeding.generator(seed, seeding.Stream.ACTIONS, column) for column in columns}

    def begin(self, buffer: Tree, agent: Agent) -> None:
        fields = dict(buffer[:, self._columns].items())
        self.observation, self.action = leaves(fields["observation"]), fields["action"]
        self.mask, self.log_prob = fields.get("mask"), fields.get("log_prob")
        self._agent, self.block = agent, range(0)
        self.outputs: list[Array] = []

    def draw_noise(self, row: int) -> None:
        rows = max(1, _NOISE_BLOCK // (len(self.streams) * self._agent.noise_size))
        self.block = range(row, min(row + rows, len(self.action) - 1))
        self.noise = np.empty((len(self.block), len(self.streams), self._agent.noise_size), np.float32)
        for i, stream in enumerate(self.streams.values()):
            self.noise[:, i] = self._agent.noise(stream, len(self.block))

    def record_log_probs(self, end: int) -> None:
        """Those of the weights that acted, for an algo whose own will have moved on."""
        if self.outputs and self.log_prob is not None:
            rows = slice(end - len(self.outputs), end)
            mask = None if self.mask is None else np.concatenate(self.mask[rows])
            log_prob = self._agent.log_prob(
                np.concatenate(self.outputs), mask, np.concatenate(self.action[rows])
            )
            self.log_prob[rows] = log_prob.reshape(len(self.outputs), -1)
            self.outputs = []
