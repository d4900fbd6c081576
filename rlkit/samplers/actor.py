"""Choosing actions for columns of a buffer, in whichever process holds the weights."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters.group import own_columns
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.agents import Agent
from rlkit.buffers import Array, Field, Tree, leaves, map_leaves
from rlkit.samplers.seat_memories import SeatMemories

# The maximum number of noise values to hold. It covers a whole batch, unless there are thousands of actions
# or envs.
_NOISE_BLOCK = 2**21

_Index = int | tuple[Array, Array]
"""An index into a [T, B] buffer: one row for all columns, or (rows, columns) with one row per column."""


class Actor:
    """Fills in the actions of some groups of columns, row by row."""

    def __init__(self, groups: Sequence[range], seed: int, heartbeat: Heartbeat | None = None) -> None:
        self._groups, self._heartbeat = (
            [_Columns(columns, seed) for columns in groups],
            heartbeat or Heartbeat(),
        )

    def begin(self, buffer: Tree, agent: Agent, stop: Stop | None) -> None:
        # Only the actor of the first env shows capture notices, so that each appears once.
        self._act, self._stop = agent.actor(agent.is_captured, quiet=0 not in self._groups[0].streams), stop
        self._batch_ended, self.seconds, self._may_capture = False, 0.0, agent.is_captured
        for group in self._groups:
            group.begin(buffer, agent)

    def state_dict(self) -> dict[str, object]:
        return {key: state for group in self._groups for key, state in group.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, object], seed: int) -> list[int]:
        for group in self._groups:
            group.load_state_dict(state, seed)
        return []

    def first_states(self) -> dict[int, Array]:
        """Returns a recurrent agent's states at row 0 of this batch, keyed by each group's first column."""
        return {min(group.streams): group.initial_state for group in self._groups if group.state is not None}

    def observed(self) -> None:
        """Does nothing, because the collector is in this process and calls `choose` next."""

    def choose(self, index: int, row: int) -> bool:
        """Writes this group's actions. Returns False, for every group, if the batch ends at this row."""
        started, group = time.perf_counter(), self._groups[index]
        if group.state is not None:
            group.update_state(row)
        if index == 0:
            self._batch_ended = row == group.horizon or bool(self._stop and self._stop())
        if self._batch_ended or row == group.block.stop:
            group.record_log_probs(row)
            if self._batch_ended:
                return False
            group.sample_noise(row)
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
        """The next row that needs `choose`. Earlier rows may use `choose_some`."""
        return min(group.block.stop for group in self._groups)

    def choose_some(self, index: int, rows: Array, ready: Array) -> None:
        """Write the actions of this group's `ready` [B] columns, each at its own row in `rows` [B].

        The other columns repeat their last row as input. So every call has the same shape, and no action
        depends on which other columns were ready.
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

    def _act_first(self, *inputs: Any) -> tuple[Field, Array, Array | None]:
        """Act with the heartbeat in the capture phase, because a batch's first call may build a graph."""
        previous = self._heartbeat.env, self._heartbeat.phase
        self._heartbeat.enter(previous[0], Phase.CAPTURE)
        try:
            return self._act(*inputs)
        finally:
            self._heartbeat.enter(*previous)


class _Columns:
    """One group's buffer views, noise and recurrent state. Noise and log-probs come in blocks of rows."""

    def __init__(self, columns: range, seed: int) -> None:
        self._columns = columns
        # One random stream per column, so that a batch does not depend on which process acts for which env.
        self.streams = {column: seeding.generator(seed, seeding.Stream.ACTIONS, column) for column in columns}
        self.state: Array | None = None
        self.hidden: Any = None
        self._seats: SeatMemories | None = None
        self._seat_states: Array | None = None

    def begin(self, buffer: Tree, agent: Agent) -> None:
        fields = dict(own_columns(buffer, self._columns).items())
        self.observation, self.action = leaves(fields["observation"]), fields["action"]
        self.mask, self.log_prob = fields.get("mask"), fields.get("log_prob")
        self._first, self._reward, self._valid = fields["first"], fields["reward"], fields["valid"]
        self._agent, self.block, self.horizon = agent, range(0), len(self._valid) - 1
        self.outputs = np.empty(0)
        """The distribution parameters that this block's actions were sampled from."""
        if self.state is None or self.state.shape[1] != agent.state_size:
            shape = len(self.streams), agent.state_size
            self.state = np.zeros(shape, np.float32) if agent.state_size else None
        self._seats = None
        if agent.state_size and "seat" in fields and agent.spec.game:
            by_seat = 2, len(self.streams), len(agent.spec.game.seats), agent.state_size
            if self._seat_states is None or self._seat_states.shape != by_seat:
                self._seat_states = np.zeros(by_seat, np.float32)
            takes_reward = getattr(agent.settings, "previous_reward", False)
            self._seats = SeatMemories(self._seat_states, fields, takes_reward)

    def update_state(self, row: int) -> None:
        """Advance the recurrent state to `row`."""
        assert self.state is not None
        if row:
            self.advance(row - 1, row, True)
        elif self._seats:
            self.state, self.initial_state = self._seats.at(0), self._seats.states[0].copy()
        else:
            self.state[self._first[0]] = 0
            self.initial_state = self.state.copy()

    def advance(self, previous: _Index, current: _Index, ready: Array | bool) -> None:
        """Advance the recurrent state by one row, only for the `ready` envs that really stepped."""
        assert self.state is not None
        new_state = self._agent.next_state(self.hidden, self.action[previous], self._reward[previous])
        if self._seats:
            self._seats.keep(previous, self._valid[previous] & ready, self.state, new_state)
            self.state = self._seats.at(current)
            return
        self.state = np.where((self._valid[previous] & ready)[:, None], new_state, self.state)
        self.state[self._first[current]] = 0

    def state_dict(self) -> dict[str, object]:
        saved: dict[str, object] = {
            f"noise {column}": s.bit_generator.state for column, s in self.streams.items()
        }
        if self.state is not None:
            saved |= {f"state {column}": each for column, each in zip(self.streams, self.state, strict=True)}
        if self._seat_states is not None:
            by_env = zip(self.streams, self._seat_states.swapaxes(0, 1), strict=True)
            saved |= {f"seat states {column}": each.copy() for column, each in by_env}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any], seed: int) -> None:
        for column in self.streams:
            self.streams[column] = stream = seeding.generator(seed, seeding.Stream.ACTIONS, column)
            stream.bit_generator.state = saved.get(f"noise {column}", stream.bit_generator.state)
        states = {
            i: saved[key] for i, column in enumerate(self.streams) if (key := f"state {column}") in saved
        }
        by_seat = [saved[key] for column in self.streams if (key := f"seat states {column}") in saved]
        self.state, self._seat_states = None, np.stack(by_seat, 1) if by_seat else None
        if states:
            self.state = np.zeros((len(self.streams), len(states[min(states)])), np.float32)
            self.state[list(states)] = list(states.values())

    def sample_noise(self, row: int) -> None:
        block_length = max(1, _NOISE_BLOCK // (len(self.streams) * self._agent.noise_size))
        self.block = range(row, min(row + block_length, self.horizon))
        self.noise = np.empty((len(self.block), len(self.streams), self._agent.noise_size), np.float32)
        for i, (column, stream) in enumerate(self.streams.items()):
            self.noise[:, i] = self._agent.noise(stream, len(self.block), column)

    def record_log_probs(self, end: int) -> None:
        """Store the behaviour policy's log-probabilities, for an algo whose weights will have changed."""
        if end > self.block.start and self.log_prob is not None:
            rows, count = slice(self.block.start, end), end - self.block.start
            mask = None if self.mask is None else np.concatenate(self.mask[rows])
            log_prob = self._agent.log_prob(
                np.concatenate(self.outputs[:count]), mask, map_leaves(np.concatenate, self.action[rows])
            )
            self.log_prob[rows] = log_prob.reshape(count, -1)
