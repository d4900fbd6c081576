"""Single envs, stepped one after another."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rlkit import seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.group import Group
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.masks import KEY, METHOD, refuse_late_masks
from rlkit.adapters.old_gym import innermost
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.spaces import Env, Info
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.wrappers import OwnRewards, step_for_scoring
from rlkit.buffers import Array, Episode, Field, leaves
from rlkit.errors import Terminated, UsageError

# An episode longer than this is not recorded, which bounds the memory and the time to resume.
MAX_STEPS = 100_000
_Seeded = tuple[EnvSpec, object, Info]
"""An env's spec, and its first observation and info."""


class EpisodeRecord:
    """Enough to replay an episode: the env's seed, its RNG states before its reset, and the actions since."""

    __slots__ = ("_chunks", "_owners", "_steps", "generators", "seed")

    def __init__(self, env: Env, seed: int) -> None:
        self.seed = seed
        self._owners: list[Env | spaces.Space] = [
            env.unwrapped,
            *spaces.leaf_spaces(env.action_space),
            *spaces.leaf_spaces(env.observation_space),
        ]
        self.generators: list[object] | None = None
        """None in the first episode, which the seed alone determines."""
        self._chunks: list[list[Array]] = []
        self._steps = 0

    def before_reset(self) -> None:
        self.generators, self._chunks, self._steps = self.generator_states(), [], 0

    def add(self, actions: Field) -> None:
        self._steps += len(leaves(actions)[0])
        if self._steps <= MAX_STEPS:
            self._chunks.append(leaves(actions))
        else:
            self._chunks = []

    def actions(self) -> list[Array]:
        """Returns the leaves of the recorded actions, or an empty list if there is no complete record."""
        return [np.concatenate(chunks) for chunks in zip(*self._chunks, strict=True)]

    def generator_states(self) -> list[object]:
        return [
            getattr(getattr(owner.np_random, "bit_generator", None), "state", None) for owner in self._owners
        ]

    def set_generators(self, states: list[Any]) -> None:
        for owner, state in zip(self._owners, states, strict=True):
            if state is not None:
                owner.np_random.bit_generator.state = state


class _Slot:
    """One env and the state of its current episode."""

    def __init__(self, column: int, env: Env, seed: int) -> None:
        self.column, self.env = column, env
        self.record = EpisodeRecord(env, seed)
        self.get_mask: Any = None
        self.own_rewards = OwnRewards.of(env)
        self.earlier_steps = self.length = 0
        self.total_reward = 0.0
        self.needs_reset = False
        self.first_row = 0
        """The row at which the current episode starts, in the batch that is being filled."""


class EnvGroup(Group):
    def probe(self, first_env: Env) -> EnvSpec:
        self._slots: list[_Slot] = []
        self._identities: set[int] = set()
        self._probed = self._open(0, first_env, self._seed)
        return self._probed[0]

    def _start(self) -> None:
        for i in range(len(self.columns)):
            self._begin_first_episode(0, i, self._make(i, self._seed) if i else self._probed)

    def _step(self, row: int, stop: Callable[[], object] | None) -> None:
        heartbeat, rewards, write = self._heartbeat.cells, self._reward[row], self._write
        actions = values.one_by_one(self._actions_for_env(self._action[row]), self.spec.action_space)
        duration_key = self.spec.duration_key
        for i, slot in enumerate(self._slots):
            heartbeat[Heartbeat.ENV] = slot.column
            if stop and stop():
                self.hold(slice(row, row + 1), slice(i, None))
                return
            try:
                if slot.needs_reset:
                    self._valid[row, i] = False
                    self._reset(row + 1, i, slot)
                    continue
                slot.length += 1
                own_rewards = slot.own_rewards
                result = slot.env.step(actions[i]) if own_rewards is None else own_rewards.step(actions[i])
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    values.five_values(result)  # raises a clearer error
                    raise
                if terminated is not False:
                    terminated = values.read_flag(terminated, "terminated")
                if truncated is not False:
                    truncated = values.read_flag(truncated, "truncated")
                if type(info) is not dict:
                    info = values.read_info(info)
                rewards[i] = reward = values.read_reward(reward)
                slot.total_reward += reward if own_rewards is None else own_rewards.latest.item()
                if duration_key:
                    self._duration[row, i] = values.read_duration(info, duration_key)
                if self._watch_for_masks and info and (KEY in info or METHOD in info):
                    refuse_late_masks(info)
                if terminated:
                    self._terminated[row, i] = True
                    self._end_episode(row, slot, info)
                    self._reset(row + 1, i, slot)
                elif truncated:
                    slot.needs_reset = True
                    write(row + 1, i, slot, observation, info)
                    self._truncated[row, i] = True
                    self._end_episode(row, slot, info)
                else:
                    write(row + 1, i, slot, observation, info)
            except (Exception, SystemExit) as error:
                if isinstance(error, Terminated) or len(self.failures) >= self.restarts_left:
                    raise
                self._replace(row, i, error)

    def finish(self) -> list[Episode]:
        for i, slot in enumerate(self._slots):
            rows = slice(slot.first_row, -1)
            slot.record.add(self._action[rows, i][self._valid[rows, i]])
            slot.first_row = 0
        return super().finish()

    def state_dict(self) -> dict[str, Any]:
        return {
            f"env {slot.column}": {
                "seed": slot.record.seed,
                "generators": slot.record.generators,
                "actions": slot.record.actions(),
                "earlier_steps": slot.earlier_steps,
                "digest": self._digest(i),
            }
            for i, slot in enumerate(self._slots)
        }

    def _restore(self, state: Mapping[str, Any]) -> list[int]:
        restarted = []
        for i, slot in enumerate(self._slots):
            self._heartbeat.enter(slot.column, Phase.RESET)
            # An env that is not deterministic may refuse one of the replayed actions.
            with suppress(Exception):
                if (saved := state.get(f"env {slot.column}")) and self._replay(i, slot, saved):
                    continue
            restarted.append(slot.column)
            self._begin_first_episode(0, i, self._reseed(i, slot.env, self._seed))
        return restarted

    def _replay(self, i: int, slot: _Slot, saved: Mapping[str, Any]) -> bool:
        """Replays the saved episode, and returns whether the env has reached the saved state."""
        record = slot.record
        if record.seed != saved["seed"] or slot.length or record.generators:
            self._write(0, i, slot, *reset_with_seed(slot.env, saved["seed"]))
            slot.record = record = EpisodeRecord(slot.env, saved["seed"])
            slot.length, slot.total_reward, slot.needs_reset = 0, 0.0, False
        if saved["generators"]:
            record.set_generators(saved["generators"])
            self._reset(0, i, slot)
        if saved["actions"]:
            actions, length = spaces.tree(self.spec.action_space, saved["actions"]), len(saved["actions"][0])
            step = step_for_scoring(slot.env)
            for action in values.one_by_one(self._actions_for_env(actions), self.spec.action_space):
                self._heartbeat.cells[Heartbeat.BEATS] += 1
                observation, reward, terminated, truncated, info = values.read_step(step(action))
                slot.length += 1
                if terminated or (truncated and slot.length < length):
                    return False
                slot.total_reward += reward
                slot.needs_reset = truncated
                self._write(0, i, slot, observation, info)
            record.add(actions)
        slot.earlier_steps, self._first[0, i] = saved["earlier_steps"], not slot.length
        return bool(self._digest(i) == saved["digest"])

    def _digest(self, i: int) -> str:
        """Returns a hash of everything that can be observed about env i between batches."""
        slot = self._slots[i]
        state = (slot.length, slot.total_reward, slot.needs_reset, slot.record.generator_states())
        digest = hashlib.sha256(repr(state).encode())
        for leaf in leaves(self._carried):
            digest.update(leaf[0, i].tobytes())
        return digest.hexdigest()[:16]

    def _place(self) -> tuple[int, str]:
        column, phase = self._heartbeat.env, self._heartbeat.phase
        slot = self._slots[column - self.columns.start]
        steps = slot.earlier_steps + slot.length
        if phase is not Phase.STEP:
            return column, f"in {phase!s} after step {steps}"
        return column, f"in step {steps} (step {slot.length} of its episode)"

    def _make(self, i: int, seed: int) -> _Seeded:
        self._heartbeat.enter(self.columns[i], Phase.CONSTRUCTOR)
        return self._open(i, self.source.make(), seed)

    def _open(self, i: int, env: Env, seed: int) -> _Seeded:
        if id(innermost(env)) in self._identities:
            raise UsageError("The factory returned the same env twice. It must make a new one at each call.")
        self._identities.add(id(innermost(env)))
        self._unclosed[self.columns[i]] = env
        return self._reseed(i, env, seed)

    def _reseed(self, i: int, env: Env, seed: int) -> _Seeded:
        """Puts `env` in slot i, and resets it with a seed derived from the group's `seed` and its column."""
        column = self.columns[i]
        self._heartbeat.enter(column, Phase.RESET)
        (env_seed,) = seeding.derive_seeds(seed, seeding.Stream.ENV, column)
        observation, info = reset_with_seed(env, env_seed)
        spec, slot = self.source.spec_of(env, observation, info), _Slot(column, env, env_seed)
        if spec.mask_source:
            slot.get_mask = spec.mask_source.getter(env)
        self._slots[i : i + 1] = [slot]
        return spec, observation, info

    def _begin_first_episode(self, row: int, i: int, seeded: _Seeded) -> None:
        spec, observation, info = seeded
        self._heartbeat.enter(self.columns[i], Phase.RESET)
        self._require_alike(spec)
        self._slots[i].first_row, self._first[row, i] = row, True
        self._write(row, i, self._slots[i], observation, info)

    def _replace(self, row: int, i: int, error: BaseException) -> None:
        """Replaces a failed env. If it failed in a step, this batch's rows of that episode become invalid."""
        old = self._slots[i]
        self._note_failure(error)
        if self._heartbeat.phase is Phase.STEP:
            self._valid[old.first_row : row + 1, i] = False
            self._reward[old.first_row : row + 1, i] = 0
        self._identities.discard(id(innermost(old.env)))
        self._close_one(old.column)
        self._seed = seeding.next_seed(self._seed)
        self._begin_first_episode(row + 1, i, self._make(i, self._seed))
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP

    def _end_episode(self, row: int, slot: _Slot, info: Info) -> None:
        self._episodes.append(
            Episode(slot.total_reward, slot.length, values.copy_info(info), slot.column, row)
        )

    def _reset(self, row: int, i: int, slot: _Slot) -> None:
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.RESET
        slot.earlier_steps += slot.length
        slot.length, slot.total_reward, slot.needs_reset, slot.first_row = 0, 0.0, False, row
        self._first[row, i] = True
        slot.record.before_reset()
        observation, info = values.read_reset(slot.env.reset())
        self._write(row, i, slot, observation, info)
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP

    def _write(self, row: int, i: int, slot: _Slot, observation: object, info: Info) -> None:
        self._observation[row, i] = self._read_observation(observation)
        if self._read_mask:
            # A replayed episode writes all its steps into row 0.
            stand_in = self._mask[max(row - 1, 0), i] if slot.needs_reset else None
            self._mask[row, i] = self._read_mask(slot.get_mask(observation, info), stand_in)
