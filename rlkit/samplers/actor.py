"""Choosing actions for columns of a buffer, in whichever process holds the weights."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters.group import own_columns
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.agents import Agent
from rlkit.buffers import Array, Tree, leaves, map_leaves

# The most noise values to hold at once: a whole batch's, unless there are thousands of actions or envs.
_NOISE_BLOCK = 2**21


class Actor:
    """Fills in the actions of some groups of columns, row by row."""

    def __init__(self, groups: Sequence[range], seed: int, heartbeat: Heartbeat | None = None) -> None:
        self._groups, self._heartbeat = (
            [_Columns(columns, seed) for columns in groups],
            heartbeat or Heartbeat(),
        )

    def begin(self, buffer: Tree, agent: Agent, stop: Stop | None) -> None:
        # Any notice comes from whoever acts for the first env, and so only once.
        self._act, self._stop = agent.actor(agent.is_captured, quiet=0 not in self._groups[0].streams), stop
        self._is_cut, self.seconds, self._may_capture = False, 0.0, agent.is_captured
        for group in self._groups:
            group.begin(buffer, agent)

    def state_dict(self) -> dict[str, Any]:
        return {key: state for group in self._groups for key, state in group.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Any], seed: int) -> list[int]:
        for group in self._groups:
            group.load_state_dict(state, seed)
        return []

    def first_states(self) -> dict[int, Array]:
        """A recurrent agent's states at this batch's row 0, by each group's first column."""
        return {min(group.streams): group.at_row_0 for group in self._groups if group.state is not None}

    def observed(self) -> None:
        """Nothing: whoever has stepped the envs calls `choose` next."""

    def choose(self, index: int, row: int) -> bool:
        """Write this group's actions. False, for every group of a row, if the batch ends there."""
        started, group = time.perf_counter(), self._groups[index]
        if group.state is not None:
            group.remember(row)
        if index == 0:
            self._is_cut = row == group.horizon or bool(self._stop and self._stop())
        if self._is_cut or row == group.block.stop:
            group.record_log_probs(row)
            if self._is_cut:
                return False
            group.draw_noise(row)
        mask = None if group.mask is None else group.mask[row]
        noise = group.noise[row - group.block.start]
        observation = [leaf[row] for leaf in group.observation]
        act = self._act if row or not self._may_capture else self._act_first
        group.action[row], outputs, hidden = act(observation, mask, noise, group.state)
        group.hidden = None if hidden is None else hidden.copy()
        if group.log_prob is not None:
            if row == group.block.start:
                group.outputs = np.empty((len(group.block), *outputs.shape), outputs.dtype)
            group.outputs[row - group.block.start] = outputs
        self.seconds += time.perf_counter() - started
        return True

    @property
    def block_end(self) -> int:
        """The next row that takes `choose`. Those before it may be chosen by `choose_some`."""
        return min(group.block.stop for group in self._groups)

    def choose_some(self, index: int, rows: Array, ready: Array) -> None:
        """Write the actions of this group's columns that are `ready` [B], each in its own of `rows` [B].

        The other columns give their last row again. So a call always has the same shape, and no action
        depends on who else was ready.
        """
        started, group, columns = time.perf_counter(), self._groups[index], np.arange(len(rows))
        if group.state is not None:
            group.advance((rows - 1, columns), (rows, columns), ready)
        mask = None if group.mask is None else group.mask[rows, columns]
        noise = group.noise[rows - group.block.start, columns]
        observation = [leaf[rows, columns] for leaf in group.observation]
        action, outputs, hidden = self._act(observation, mask, noise, group.state)
        group.action[rows[ready], columns[ready]] = action[ready]
        if hidden is not None:
            group.hidden[ready] = hidden[ready]
        if group.log_prob is not None:
            group.outputs[rows[ready] - group.block.start, ready] = outputs[ready]
        self.seconds += time.perf_counter() - started

    def _act_first(self, *inputs: Any) -> Any:
        place = self._heartbeat.env, self._heartbeat.phase
        self._heartbeat.enter(place[0], Phase.CAPTURE)
        try:
            return self._act(*inputs)
        finally:
            self._heartbeat.enter(*place)


class _Columns:
    """One group's views, noise and recurrent state. What can be is done in blocks of rows."""

    def __init__(self, columns: range, seed: int) -> None:
        self._columns = columns
        # A stream for each column, so that a batch does not depend on who acts for which env.
        self.streams = {column: seeding.generator(seed, seeding.Stream.ACTIONS, column) for column in columns}
        self.state: Array | None = None
        self.hidden: Any = None

    def begin(self, buffer: Tree, agent: Agent) -> None:
        fields = dict(own_columns(buffer, self._columns).items())
        self.observation, self.action = leaves(fields["observation"]), fields["action"]
        self.mask, self.log_prob = fields.get("mask"), fields.get("log_prob")
        self._first, self._reward, self._valid = fields["first"], fields["reward"], fields["valid"]
        self._agent, self.block, self.horizon = agent, range(0), len(self._valid) - 1
        self.outputs = np.empty(0)
        """What the actions of this block's rows were drawn from."""
        if self.state is None or self.state.shape[1] != agent.state_size:
            shape = len(self.streams), agent.state_size
            self.state = np.zeros(shape, np.float32) if agent.state_size else None

    def remember(self, row: int) -> None:
        """Bring the state to `row`."""
        assert self.state is not None
        if row:
            self.advance(row - 1, row, True)
        else:
            self.state[self._first[0]] = 0
            self.at_row_0 = self.state.copy()

    def advance(self, before: Any, now: Any, ready: Array | bool) -> None:
        """Between two indices into the buffer. The state moves on only for an env that really stepped."""
        assert self.state is not None
        after = self._agent.next_state(self.hidden, self.action[before], self._reward[before])
        self.state = np.where((self._valid[before] & ready)[:, None], after, self.state)
        self.state[self._first[now]] = 0

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {
            f"noise {column}": s.bit_generator.state for column, s in self.streams.items()
        }
        if self.state is not None:
            saved |= {f"state {column}": row for column, row in zip(self.streams, self.state, strict=True)}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any], seed: int) -> None:
        for column in self.streams:
            self.streams[column] = stream = seeding.generator(seed, seeding.Stream.ACTIONS, column)
            stream.bit_generator.state = saved.get(f"noise {column}", stream.bit_generator.state)
        rows = {i: saved[key] for i, column in enumerate(self.streams) if (key := f"state {column}") in saved}
        self.state = None
        if rows:
            self.state = np.zeros((len(self.streams), len(rows[min(rows)])), np.float32)
            self.state[list(rows)] = list(rows.values())

    def draw_noise(self, row: int) -> None:
        rows = max(1, _NOISE_BLOCK // (len(self.streams) * self._agent.noise_size))
        self.block = range(row, min(row + rows, self.horizon))
        self.noise = np.empty((len(self.block), len(self.streams), self._agent.noise_size), np.float32)
        for i, (column, stream) in enumerate(self.streams.items()):
            self.noise[:, i] = self._agent.noise(stream, len(self.block), column)

    def record_log_probs(self, end: int) -> None:
        """Those of the weights that acted, for an algo whose own will have moved on."""
        if end > self.block.start and self.log_prob is not None:
            rows, count = slice(self.block.start, end), end - self.block.start
            mask = None if self.mask is None else np.concatenate(self.mask[rows])
            log_prob = self._agent.log_prob(
                np.concatenate(self.outputs[:count]), mask, map_leaves(np.concatenate, self.action[rows])
            )
            self.log_prob[rows] = log_prob.reshape(count, -1)
