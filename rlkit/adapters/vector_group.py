"""A group that steps one vector env. It normally loops in Python only over the envs whose episodes end."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlkit import seeding
from rlkit.adapters import values, vector
from rlkit.adapters.attributes import Request
from rlkit.adapters.conversion import as_arrays, as_numbers, device_of, with_shape
from rlkit.adapters.group import Group
from rlkit.adapters.heartbeat import Phase
from rlkit.adapters.masks import mask_shapes, mask_spans, refuse_late_masks
from rlkit.adapters.spaces import Info, VectorEnv
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.vector_info import FINAL_OBSERVATION, batched_info, entries_under, info_of, split_at_reset
from rlkit.adapters.wrappers import OwnRewards
from rlkit.buffers import Array, Episode, Tree
from rlkit.errors import UsageError

T = TypeVar("T")


class VectorGroup(Group):
    """Writes a vector env's steps into the buffer, where a final observation takes an invalid row.

    With next-step resets, the env produces that row itself. With same-step resets it does not, and one
    sub-env cannot pause while the others step. So final observations are set aside and inserted into their
    columns when the batch ends. Stepping stops as soon as any column would run out of rows.
    """

    def probe(self, first_env: VectorEnv, saved: Mapping[str, object] | None = None) -> EnvSpec:
        self._env, size = first_env, len(self.columns)
        self._unclosed[self.columns[0]] = first_env
        if first_env.num_envs != size:
            raise UsageError(
                f"{self.source.name} made a vector env of {first_env.num_envs}, but {size} envs step "
                "together here. Each worker has its own, or two beside an action server. "
                "Let the factory take their number, as in `lambda num_envs: ...`. If it cannot, "
                f"use the serial or device mode, with n_envs={first_env.num_envs}."
            )
        if not vector.steps_all_at_once(first_env):
            raise UsageError("A vector env must step all of its envs at once. Leave out its batch_size.")
        if (mode := vector.autoreset_mode(first_env)) is AutoresetMode.DISABLED:
            raise UsageError(
                "This vector env never resets by itself. Give it the autoreset mode NextStep or SameStep."
            )
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._heartbeat.enter(self.columns[0], Phase.RESET)
        self._prepare(first_env, self.columns, saved or {})
        observation, info = self._probed = vector.reset_with_seeds(first_env, self._seed, self.columns)
        self._device = device_of(observation)
        first_reset = self._observation_of(observation, 0), info_of(info, 0, size)
        self._probed_spec = self.source.spec_of(vector.FirstOfVector(first_env), *first_reset)
        return self._probed_spec

    def _start(self) -> None:
        size = len(self.columns)
        self._heartbeat.enter(self.columns[0], Phase.RESET)
        self._require_alike(self._probed_spec)
        self._read_observations = values.observation_reader(self.spec.observation_space, batch=(size,))
        if source := self.spec.mask_source:
            method = vector.mask_method(self._env, source.key) if source.place == "method" else None
            self._get_masks = (lambda *_: method()) if method else source.getter(self._env)
            self._part_starts = [
                start for start, _ in mask_spans(mask_shapes(self.spec.action_space, source))
            ]
        self._own_rewards = OwnRewards.of(self._env)
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._resetting = np.zeros(size, bool)
        self._calls, self._error_env_is_known = 0, False
        # For same-step resets: maps each env to the (row, state) of each of its final observations.
        self._set_aside: dict[int, list[tuple[int, dict[str, object]]]] = defaultdict(list)
        self._first[0] = True
        self._write(0, *self._probed)

    def begin(self, buffer: Tree, restarts_left: int) -> None:
        super().begin(buffer, restarts_left)
        self._max_set_aside = int(bool(self._set_aside))

    def _step(self, row: int, stop: object) -> None:
        if row + self._max_set_aside >= len(self._valid) - 1:
            self.hold(slice(row, row + 1))
            return
        self._calls += 1
        self._heartbeat.enter(self.columns[0], Phase.STEP)
        actions, size = self._actions_for_env(self._action[row]), len(self.columns)
        own_rewards = self._own_rewards
        observation, reward, terminated, truncated, info = vector.step(
            self._env, actions, own_rewards, self._device
        )
        terminated = values.read_flags(terminated, "terminated", size)
        truncated = values.read_flags(truncated, "truncated", size)
        if type(info) is not dict:
            info = batched_info(info, size)
        if self._watch_for_masks and info:
            refuse_late_masks(info)
        self._valid[row] = stepped = ~self._resetting
        self._reward[row] = reward = self._rewards(reward, stepped)
        self._returns += reward if own_rewards is None else np.where(stepped, own_rewards.latest, 0)
        self._lengths += stepped
        ended = (terminated | truncated) & stepped
        self._first[row + 1] = ended if self._same_step else self._resetting
        if key := self.spec.duration_key:
            self._duration[row] = self._durations(info, key, stepped, ended)
        for key, shape, kept in self._step_info:
            kept[row] = self._info_entries(info, key, shape, ended)
        if not self._same_step:
            self._resetting = ended
        self._write(row + 1, observation, info)
        if ended.any():
            info = as_arrays(info) if self._device else info  # avoids a device sync for every entry
            self._terminated[row] = terminated = terminated & stepped
            self._truncated[row] = ended & ~terminated
            for i in np.flatnonzero(ended).tolist():
                self._end_episode(row, i, info)
            self._returns[ended] = self._lengths[ended] = 0

    def finish(self) -> list[Episode]:
        episodes, last = super().finish(), len(self._valid) - 1
        set_aside, self._set_aside = self._set_aside, defaultdict(list)
        for i, finals in set_aside.items():
            is_final = np.zeros(last + 1, bool)
            is_final[[row for row, _ in finals]] = True
            column = self._rows[:, i]
            column[~is_final] = column[np.arange(last + 1 - len(finals))]
            column[is_final] = 0
            for row, state in finals:
                self._state[row, i] = state
                if row == last:  # the last row is also the next batch's row 0
                    self._set_aside[i].append((0, state))
        return episodes

    def _access(self, request: Request) -> list[object]:
        self._heartbeat.enter(self.columns[0], Phase.CALL)
        results = request.for_columns(self.columns).on(self._env, len(self.columns))
        if self.spec.has_mask_method and request.may_change_the_env:
            self._write_masks(0, None, {}, self._mask[0].copy())
        return results

    def _restore(self, state: Mapping[str, object]) -> list[int]:
        """Restart all envs. They share one random generator, so a single episode cannot be replayed."""
        if vector.is_envpool(self._env):  # envpool can be seeded only at construction
            self.close()
            self._env = self.source.make(len(self.columns), seeding.next_seed(self._seed, self.columns[0]))
        self.probe(self._env, state)
        self._start()
        return list(self.columns)

    def _place(self) -> tuple[int | str, str]:
        column, span = self._heartbeat.env, f"{self.columns[0]} to {self.columns[-1]}"
        return column if self._error_env_is_known else span, f"in step {self._calls} of a vector env"

    def _end_episode(self, row: int, i: int, info: Info) -> None:
        if self._same_step:
            final_observation, env_info, _ = split_at_reset(self._env, info, i)
            final_row = row + len(self._set_aside.get(i, ()))
            if self._truncated[row, i]:
                state = self._read_env(i, lambda _: self._final_state(row, i, final_observation, env_info))
                self._set_aside[i].append((final_row + 1, state))
                self._max_set_aside = max(self._max_set_aside, len(self._set_aside[i]))
        else:
            env_info, final_row = info_of(info, i, len(self.columns)), row
        total, length = float(self._returns[i]), int(self._lengths[i])
        self._episodes.append(Episode(total, length, values.copy_info(env_info), self.columns[i], final_row))

    def _final_state(self, row: int, i: int, observation: object, info: Info) -> dict[str, object]:
        if observation is None and self._device:
            # A simulator may keep no final observation, so the previous observation is used.
            previous = {name: copy.deepcopy(field[row, i]) for name, field in self._state.items()}
            return previous | {"first": False}
        if observation is None:
            raise UsageError(
                "a truncated episode's final observation is missing. Give it in "
                f"info[{FINAL_OBSERVATION!r}], or from a VecEnv in info['terminal_observation']"
            )
        state = {"observation": copy.deepcopy(self._read_observation(observation)), "first": False}
        if source := self.spec.mask_source:
            raw = None if source.place == "method" else self._get_masks(observation, info)
            state["mask"] = self._read_mask(raw, self._mask[row, i]).copy()
        return state

    def _durations(self, info: Info, key: str, stepped: Array, ended: Array) -> Array:
        def read_one(i: int) -> float:
            return values.read_duration(self._info_of(info, i, ended), key) if stepped[i] else 0.0

        with suppress(UsageError):
            durations = np.where(stepped, entries_under(key, (), info, ended & self._same_step), 0)
            if ((durations >= 0) & (durations <= values.FLOAT32_MAX)).all():
                return durations
        return np.array(self._one_by_one(read_one))

    def _info_entries(self, info: Info, key: str, shape: tuple[int, ...], ended: Array) -> Array:
        def read_one(i: int) -> Array:
            return np.broadcast_to(values.read_step_info(self._info_of(info, i, ended), key, shape), shape)

        with suppress(UsageError):
            return entries_under(key, shape, info, ended & self._same_step)
        return np.array(self._one_by_one(read_one))

    def _info_of(self, info: Info, i: int, ended: Array) -> Info:
        """Returns the info of env i's step, and not that of a reset which has followed it."""
        if ended[i] and self._same_step:
            return split_at_reset(self._env, info, i)[1]
        return info_of(info, i, len(self.columns))

    def _rewards(self, raw: Any, stepped: Array) -> Array:
        size = len(self.columns)

        def read_one(i: int) -> float:
            return values.read_reward(vector.entry_of(raw, i, size, "the reward")) if stepped[i] else 0.0

        try:
            is_plain = type(raw) is np.ndarray and raw.shape == (size,) and raw.dtype.kind in "fiu"
            reward = np.where(stepped, raw if is_plain else with_shape(raw, "the reward", (), (size,)), 0)
            if float(np.abs(reward).max()) <= values.FLOAT32_MAX:
                return reward
        except UsageError:
            pass
        return np.array(self._one_by_one(read_one))

    def _observation_of(self, batch: object, i: int) -> object:
        return vector.observation_of(batch, i, len(self.columns), self._env.single_observation_space)

    def _write(self, row: int, observation: object, info: Info) -> None:
        try:
            self._observation[row] = self._read_observations(observation)
        except UsageError:
            by_env = self._one_by_one(lambda i: self._read_observation(self._observation_of(observation, i)))
            for i, env_observation in enumerate(by_env):
                self._observation[row, i] = env_observation
        if self._read_mask:
            self._write_masks(row, observation, info, self._mask[row - 1])

    def _write_masks(self, row: int, observation: object, info: Info, previous: Array) -> None:
        raw, mask = self._get_masks(observation, info), self._mask[row]
        if type(raw) is not np.ndarray and isinstance(raw, Tensor):
            raw = as_numbers(raw, "the mask")
        is_numbers = isinstance(raw, np.ndarray) and raw.dtype.kind in "biuf"
        if is_numbers and raw.ndim > 2 and len(self._part_starts) == 1:  # flatten board-shaped masks
            raw = raw.reshape(len(raw), -1)
        is_flat = is_numbers and raw.shape == mask.shape
        if is_flat and not self.spec.mask_given:
            mask[:] = raw
            has_legal = np.logical_or.reduceat(mask, self._part_starts, 1).all(1)
            if (has_legal | self._resetting).all() and (raw.dtype == bool or (mask == raw).all()):
                for i in np.flatnonzero(~has_legal).tolist():
                    mask[i] = self._read_mask(raw[i], previous[i])
                return

        def read_one(i: int) -> object:
            if self.spec.mask_source and self.spec.mask_source.place == "observation":
                env_mask = self._get_masks(self._observation_of(observation, i), info)
            else:
                env_mask = vector.mask_of(raw, i, len(mask), self.spec.action_space)
            return self._read_mask(env_mask, previous[i] if self._resetting[i] else None)

        mask[:] = self._one_by_one(read_one)

    def _one_by_one(self, read: Callable[[int], T]) -> list[T]:
        """Read each env separately. This slow path handles unusual formats and finds the env at fault."""
        return [self._read_env(i, read) for i in range(len(self.columns))]

    def _read_env(self, i: int, read: Callable[[int], T]) -> T:
        """Returns `read(i)`. If that raises, the error message names env i rather than the whole group."""
        self._heartbeat.enter(self.columns[i], self._heartbeat.phase)
        self._error_env_is_known = True
        result, self._error_env_is_known = read(i), False
        return result
