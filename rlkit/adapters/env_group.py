"""Single envs, stepped one after another."""

from typing import Any

from rlkit import seeding
from rlkit.adapters import values
from rlkit.adapters.group import LATE_MASK, Group
from rlkit.adapters.masks import DEFAULT_KEY
from rlkit.adapters.old_gym import innermost
from rlkit.adapters.pulse import Phase, Pulse
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.spec import EnvSpec
from rlkit.buffers import Episode
from rlkit.errors import UsageError


class _Slot:
    """One env, and where it stands."""

    __slots__ = ("column", "earlier_steps", "env", "get_mask", "length", "needs_reset", "total_reward")

    def __init__(self, column: int, env: Any) -> None:
        self.column, self.env = column, env
        self.get_mask: Any = None
        self.earlier_steps = self.length = 0
        self.total_reward = 0.0
        self.needs_reset = False


class EnvGroup(Group):
    def probe(self, first_env: Any) -> EnvSpec:
        self._slots: list[_Slot] = []
        self._identities: set[int] = set()
        self._first = self._open(self.columns[0], first_env)
        return self._first[0]

    def _start(self) -> None:
        for i, column in enumerate(self.columns):
            self._pulse.enter(column, Phase.CONSTRUCTOR)
            own_spec, (observation, info) = self._open(column, self.source.make()) if i else self._first
            self._pulse.enter(column, Phase.RESET)
            self._require_alike(own_spec)
            self._write(0, i, self._slots[i], observation, info)

    def _step(self, row: int) -> None:
        pulse, rewards, write = self._pulse.cells, self._reward[row], self._write
        actions = self._actions_for_env(self._action[row])
        for i, (slot, action) in enumerate(
            zip(self._slots, values.one_by_one(actions, self.spec.action_space), strict=True)
        ):
            pulse[Pulse.ENV] = slot.column
            if slot.needs_reset:
                self._valid[row, i] = False
                self._reset(row + 1, i, slot)
                continue
            slot.length += 1
            result = slot.env.step(action)
            if len(result) != 5:
                raise UsageError("step must return observation, reward, terminated, truncated and info")
            observation, reward, terminated, truncated, info = result
            rewards[i] = reward = values.read_reward(reward)
            slot.total_reward += reward
            if self._watch_for_masks and DEFAULT_KEY in info:
                raise UsageError(LATE_MASK)
            if not (terminated or truncated):
                write(row + 1, i, slot, observation, info)
                continue
            self._episodes.append(
                Episode(slot.total_reward, slot.length, values.copy_info(info), slot.column, row)
            )
            if terminated:
                self._terminated[row, i] = True
                self._reset(row + 1, i, slot)
            else:
                self._truncated[row, i] = slot.needs_reset = True
                write(row + 1, i, slot, observation, info)

    def _place(self) -> tuple[int, str]:
        column, phase = self._pulse.place
        slot = self._slots[column - self.columns.start]
        steps = slot.earlier_steps + slot.length
        if phase is Phase.RESET:
            return column, f"in reset after step {steps}"
        return column, f"in step {steps} (step {slot.length} of its episode)"

    def _open(self, column: int, env: Any) -> tuple[EnvSpec, tuple[Any, Any]]:
        if id(innermost(env)) in self._identities:
            raise UsageError("The factory returned the same env twice. It must make a new one at each call.")
        self._identities.add(id(innermost(env)))
        slot = _Slot(column, env)
        self._slots.append(slot)
        self._unclosed.append((column, env))
        self._pulse.enter(column, Phase.RESET)
        (seed,) = seeding.derive_seeds(self._seed, seeding.Stream.ENV, column)
        observation, info = reset_with_seed(env, seed)
        spec = self.source.spec_of(env, info)
        if spec.mask_source:
            slot.get_mask = spec.mask_source.getter(env)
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
        if self._read_mask:
            self._mask[row, i] = self._read_mask(slot.get_mask(observation, info), slot.needs_reset)
