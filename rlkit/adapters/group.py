"""Several envs that step together and write rows of a buffer."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.masks import DEFAULT_KEY, MaskReader
from rlkit.adapters.pulse import Phase, Pulse
from rlkit.adapters.source import EnvSource, reset_with_seed
from rlkit.adapters.spec import EnvSpec
from rlkit.buffers import Array, Episode, Tree
from rlkit.errors import EnvError, RlkitError, UsageError


def row_example(spec: EnvSpec) -> dict[str, Any]:
    """What one env writes in one row."""
    return {
        "observation": spaces.example(spec.observation_space),
        **({"mask": np.zeros(spec.mask_size, bool)} if spec.mask_source else {}),
        "action": np.zeros(spec.action_space.shape or (), values.stored_action_dtype(spec.action_space)),
        "reward": np.float32(0),
        "terminated": False,
        "truncated": False,
        "valid": False,
    }


class _Slot:
    """One env, and where it stands."""

    __slots__ = ("column", "earlier_steps", "env", "get_mask", "length", "needs_reset", "total_reward")

    def __init__(self, column: int, env: Any) -> None:
        self.column, self.env = column, env
        self.get_mask: Any = None
        self.earlier_steps = self.length = 0
        self.total_reward = 0.0
        self.needs_reset = False


class EnvGroup:
    """The envs of some of a buffer's columns.

    `probe` makes only the first env, so that a buffer too large is refused before the time goes
    into making the rest. `start` makes those.
    """

    def __init__(self, source: EnvSource, columns: range, seed: int, pulse: Pulse) -> None:
        self.source, self.columns, self._seed, self._pulse = source, columns, seed, pulse
        self._slots: list[_Slot] = []

    def probe(self) -> EnvSpec:
        with self._naming_the_env():
            self._first = self._open(self.columns[0])
        return self._first[0]

    def start(self, buffer: Tree, spec: EnvSpec) -> None:
        """Write each env's first observation into the last row of `buffer`, which has our columns."""
        self._observation, self._mask = buffer.observation, buffer.mask if spec.mask_source else None
        self._reward, self._valid = buffer.reward, buffer.valid
        self._terminated, self._truncated = buffer.terminated, buffer.truncated
        self._read_observation = values.observation_reader(spec.observation_space)
        self._read_mask = MaskReader(spec.action_space).read if spec.mask_source else None
        self._actions_for_env = values.actions_for_env(spec.action_space)
        takes_masks = self.source.masks and spaces.choices(spec.action_space) is not None
        self._watch_for_masks = takes_masks and not spec.mask_source
        with self._naming_the_env():
            for i, column in enumerate(self.columns):
                own_spec, (observation, info) = self._open(column) if i else self._first
                difference = spec.difference(own_spec) or own_spec.difference(spec)
                if difference or own_spec.mask_source != spec.mask_source:
                    raise UsageError(
                        f"all envs must be alike, but here {difference or 'masks are elsewhere'}"
                    )
                self._pulse.enter(column, Phase.RESET)
                self._write(-1, i, self._slots[i], observation, info)

    def step(self, row: int, actions: Array, episodes: list[Episode]) -> None:
        """Fill in `row`, whose flags must read valid and not ended, and the next row's observation."""
        pulse, rewards, write = self._pulse.cells, self._reward[row], self._write
        pulse[Pulse.ROWS] += 1
        pulse[Pulse.PHASE] = Phase.STEP
        try:
            for i, (slot, action) in enumerate(zip(self._slots, self._actions_for_env(actions), strict=True)):
                pulse[Pulse.ENV] = slot.column
                if slot.needs_reset:
                    self._valid[row, i] = False
                    self._reset(row + 1, i, slot)
                    continue
                slot.length += 1
                observation, reward, terminated, truncated, info = slot.env.step(action)
                rewards[i] = reward = values.read_reward(reward)
                slot.total_reward += reward
                if self._watch_for_masks and DEFAULT_KEY in info:
                    raise UsageError(
                        f"info[{DEFAULT_KEY!r}] comes from step but not from reset. Return it from both, add "
                        "a method action_masks(), or train without masks (masks=False, --masks false)"
                    )
                if not (terminated or truncated):
                    write(row + 1, i, slot, observation, info)
                    continue
                episodes.append(
                    Episode(slot.total_reward, slot.length, values.copy_info(info), slot.column, row)
                )
                if terminated:
                    self._terminated[row, i] = True
                    self._reset(row + 1, i, slot)
                else:
                    self._truncated[row, i] = slot.needs_reset = True
                    write(row + 1, i, slot, observation, info)
        except Exception as error:
            raise self._named(error, EnvError) from error
        pulse[Pulse.PHASE] = Phase.IDLE

    def close(self) -> None:
        while self._slots:
            slot = self._slots.pop()
            self._pulse.enter(slot.column, Phase.CLOSE)
            try:
                slot.env.close()
            except Exception as error:
                # Raising would hide the error that led here, and leave the other envs open.
                warnings.warn(str(self._named(error, EnvError)), stacklevel=2)

    def _open(self, column: int) -> tuple[EnvSpec, tuple[Any, Any]]:
        self._pulse.enter(column, Phase.CONSTRUCTOR)
        slot = _Slot(column, self.source.make())
        if self._slots and slot.env.unwrapped is self._slots[-1].env.unwrapped:
            raise UsageError("the factory returned the same env twice. It must make a new one at each call")
        self._slots.append(slot)
        self._pulse.enter(column, Phase.RESET)
        (seed,) = seeding.derive_seeds(self._seed, seeding.Stream.ENV, column)
        observation, info = reset_with_seed(slot.env, seed)
        spec = self.source.spec_of(slot.env, info)
        if spec.mask_source:
            slot.get_mask = spec.mask_source.getter(slot.env)
        return spec, (observation, info)

    def _reset(self, row: int, i: int, slot: _Slot) -> None:
        self._pulse.cells[Pulse.PHASE] = Phase.RESET
        slot.earlier_steps += slot.length
        slot.length, slot.total_reward, slot.needs_reset = 0, 0.0, False
        observation, info = slot.env.reset()
        self._write(row, i, slot, observation, info)
        self._pulse.cells[Pulse.PHASE] = Phase.STEP

    def _write(self, row: int, i: int, slot: _Slot, observation: Any, info: Any) -> None:
        self._observation[row, i] = self._read_observation(observation)
        if self._read_mask is not None and self._mask is not None:
            self._mask[row, i] = self._read_mask(slot.get_mask(observation, info), slot.needs_reset)

    @contextmanager
    def _naming_the_env(self) -> Iterator[None]:
        """While starting, what rlkit's own checks refuse is the user's mistake and stays one."""
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) and self._pulse.place[1] is Phase.CONSTRUCTOR:
                raise
            raise self._named(error, UsageError if isinstance(error, UsageError) else EnvError) from error
        self._pulse.cells[Pulse.PHASE] = Phase.IDLE

    def _named(self, error: Exception, kind: type[RlkitError]) -> RlkitError:
        column, phase = self._pulse.place
        where = f"in {phase!s}"
        for slot in self._slots:
            if slot.column == column and (steps := slot.earlier_steps + slot.length):
                in_step = f"in step {steps} (step {slot.length} of its episode)"
                where = in_step if phase is Phase.STEP else f"{where} after step {steps}"
        reason = error if isinstance(error, RlkitError) else f"{type(error).__name__}: {error}"
        return kind(f"env {column} ({self.source.name}) failed {where}: {reason}")
