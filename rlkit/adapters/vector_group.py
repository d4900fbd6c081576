"""One vector env for a whole group, with no Python loop over the envs that go on."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters import values, vector
from rlkit.adapters.group import LATE_MASK, Group
from rlkit.adapters.masks import DEFAULT_KEY, mask_shapes, mask_spans
from rlkit.adapters.pulse import Phase
from rlkit.adapters.spec import EnvSpec
from rlkit.buffers import Array, Episode, Tree
from rlkit.errors import UsageError


class VectorGroup(Group):
    """An env that resets on the next step spends an invalid row on each final observation by itself.

    One that resets on the same step does not, and no env of a vector can wait a row for the others.
    So its final observations are set aside, and put into their columns when the batch ends. Stepping
    stops as soon as some column would have no room left.
    """

    def probe(self, first_env: Any) -> EnvSpec:
        self._env, size = first_env, len(self.columns)
        self._unclosed[self.columns[0]] = first_env
        if first_env.num_envs != size:
            raise UsageError(
                f"{self.source.name} made a vector env of {first_env.num_envs}, but {size} envs step "
                "together here. Each worker has its own, or two beside an action server. "
                "Let the factory take their number, as in `lambda num_envs: ...`."
            )
        if not vector.steps_all_at_once(first_env):
            raise UsageError("A vector env must step all of its envs at once. Leave out its batch_size.")
        self._same_step = vector.resets_on_the_same_step(first_env)
        self._pulse.enter(self.columns[0], Phase.RESET)
        observation, info = self._probed = vector.reset_with_seeds(first_env, self._seed, self.columns)
        own = vector.observation_of(observation, 0), vector.info_of(info, 0, size)
        self._own_spec = self.source.spec_of(vector.FirstOfVector(first_env), *own)
        return self._own_spec

    def _start(self) -> None:
        size = len(self.columns)
        self._pulse.enter(self.columns[0], Phase.RESET)
        self._require_alike(self._own_spec)
        self._read_observations = values.observation_reader(self.spec.observation_space, batch=(size,))
        if source := self.spec.mask_source:
            method = vector.mask_method(self._env) if source.place == "method" else None
            self._get_masks = (lambda *_: method()) if method else source.getter(self._env)
            self._part_starts = [
                start for start, _ in mask_spans(mask_shapes(self.spec.action_space, source))
            ]
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)
        self._resetting = np.zeros(size, bool)
        self._calls, self._is_narrowed_down = 0, False
        # For same-step resets, by env: the rows that its final observations belong in, and those states.
        self._set_aside: dict[int, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        self._first[0] = True
        self._write(0, *self._probed)

    def begin(self, buffer: Tree, restarts_left: int) -> None:
        super().begin(buffer, restarts_left)
        self._most_set_aside = int(bool(self._set_aside))

    def _step(self, row: int, stop: object) -> None:
        if row + self._most_set_aside >= len(self._valid) - 1:
            self.hold(slice(row, row + 1))
            return
        self._calls += 1
        self._pulse.enter(self.columns[0], Phase.STEP)
        observation, reward, terminated, truncated, info = self._env.step(
            self._actions_for_env(self._action[row])
        )
        if self._watch_for_masks and DEFAULT_KEY in info:
            raise UsageError(LATE_MASK)
        self._valid[row] = stepped = ~self._resetting
        self._reward[row] = reward = self._checked_rewards(np.where(stepped, np.reshape(reward, -1), 0))
        self._returns += reward
        self._lengths += stepped
        ended = np.logical_or(terminated, truncated) & stepped
        self._first[row + 1] = ended if self._same_step else self._resetting
        if key := self.spec.duration_key:
            self._duration[row] = self._durations(info, key, stepped, ended)
        if not self._same_step:
            self._resetting = ended
        self._write(row + 1, observation, info)
        if ended.any():
            self._terminated[row] = terminated = np.logical_and(terminated, stepped)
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
                if row == last:  # which is the next batch's first
                    self._set_aside[i].append((0, state))
        return episodes

    def _restore(self, state: Mapping[str, Any]) -> list[int]:
        """Its envs draw from one generator, so no single episode can be replayed."""
        if vector.is_envpool(self._env):  # which takes a seed only as it is made
            self.close()
            self._env = self.source.make(len(self.columns), seeding.next_seed(self._seed, self.columns[0]))
        self.probe(self._env)
        self._start()
        return list(self.columns)

    def _place(self) -> tuple[int | str, str]:
        column, span = self._pulse.place[0], f"{self.columns[0]} to {self.columns[-1]}"
        return column if self._is_narrowed_down else span, f"in step {self._calls} of a vector env"

    def _end_episode(self, row: int, i: int, info: Any) -> None:
        own, final_row = vector.info_of(info, i, len(self.columns)), row
        if self._same_step:
            final_observation, final_row = own.pop("final_obs", None), row + len(self._set_aside.get(i, ()))
            # The rest is the next episode's, but for what a vector wrapper has added.
            own |= (final_info := own.pop("final_info", {}))
            if self._truncated[row, i]:
                self._pulse.enter(self.columns[i], Phase.STEP)
                state = {
                    "observation": copy.deepcopy(self._read_observation(final_observation)),
                    "first": False,
                }
                if source := self.spec.mask_source:
                    raw = None if source.place == "method" else self._get_masks(final_observation, final_info)
                    state["mask"] = self._read_mask(raw, self._mask[row, i]).copy()
                self._set_aside[i].append((final_row + 1, state))
                self._most_set_aside = max(self._most_set_aside, len(self._set_aside[i]))
        total, length = float(self._returns[i]), int(self._lengths[i])
        self._episodes.append(Episode(total, length, values.copy_info(own), self.columns[i], final_row))

    def _durations(self, info: Any, key: str, stepped: Array, ended: Array) -> Any:
        def of_all(own: Any) -> Any:
            return np.where(own.get(f"_{key}", True), own.get(key, np.nan), np.nan)

        durations = of_all(info)
        if self._same_step:
            durations = np.where(ended, of_all(info.get("final_info", {})), durations)
        durations = np.where(stepped, durations, 0)
        if durations.dtype.kind not in "fiu" or not (np.isfinite(durations) & (durations >= 0)).all():
            self._one_by_one(lambda i: values.read_duration({key: durations[i]}, key))
        return durations

    def _checked_rewards(self, reward: Array) -> Array:
        if not np.abs(reward).max() <= values.FLOAT32_MAX:
            self._one_by_one(lambda i: values.read_reward(reward[i]))
        return reward

    def _write(self, row: int, observation: Any, info: Any) -> None:
        try:
            self._observation[row] = self._read_observations(observation)
        except UsageError:
            self._one_by_one(lambda i: self._read_observation(vector.observation_of(observation, i)))
            raise
        if not self._read_mask:
            return
        raw, mask, before = self._get_masks(observation, info), self._mask[row], self._mask[row - 1]
        is_flat = isinstance(raw, np.ndarray) and raw.shape == mask.shape and raw.dtype != object
        if is_flat and not self.spec.mask_given:
            mask[:] = raw
            has_legal = np.logical_or.reduceat(mask, self._part_starts, 1).all(1)
            if (has_legal | self._resetting).all() and (raw.dtype == bool or (mask == raw).all()):
                for i in np.flatnonzero(~has_legal).tolist():
                    mask[i] = self._read_mask(raw[i], before[i])
                return
        if raw is not None and self.spec.mask_source and self.spec.mask_source.place == "observation":
            raw = [vector.observation_of(raw, i) for i in range(len(mask))]
        mask[:] = self._one_by_one(
            lambda i: self._read_mask(
                vector.mask_of(raw, i, self.spec.action_space), before[i] if self._resetting[i] else None
            )
        )

    def _one_by_one(self, read: Any) -> list[Any]:
        """The slow way, for odd forms, and to find the env that an error should name."""
        results, self._is_narrowed_down = [], True
        for i, column in enumerate(self.columns):
            self._pulse.enter(column, self._pulse.place[1])
            results.append(read(i))
        self._is_narrowed_down = False
        return results
