"""Single envs, stepped one after another."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rlkit import seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.attributes import Assignment, Request
from rlkit.adapters.env_state import EnvState, prepared
from rlkit.adapters.episode_record import EpisodeRecord
from rlkit.adapters.group import Group
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.masks import KEY, METHOD, refuse_late_masks
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.spaces import Env, Info
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.wrappers import OwnRewards, step_for_scoring
from rlkit.buffers import Episode, leaves
from rlkit.errors import Terminated

_Seeded = tuple[EnvSpec, object, Info]
"""An env's spec, and its first observation and info."""


class _Slot:
    """One env and the state of its current episode."""

    def __init__(self, column: int, env: Env, state: EnvState, record: EpisodeRecord) -> None:
        self.column, self.env, self.state, self.record = column, env, state, record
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
        self._probed = self._open(0, first_env, self._seed)
        return self._probed[0]

    def _start(self) -> None:
        for i in range(len(self.columns)):
            self._begin_first_episode(0, i, self._make(i, self._seed) if i else self._probed)

    def _step(self, row: int, stop: Callable[[], object] | None) -> None:
        heartbeat, rewards, write = self._heartbeat.cells, self._reward[row], self._write
        actions = values.one_by_one(self._actions_for_env(self._action[row]), self.spec.action_space)
        duration_key, step_info = self.spec.duration_key, self._step_info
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
                if step_info:
                    for key, shape, kept in step_info:
                        kept[row, i] = values.read_step_info(info, key, shape)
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
            slot.record.add_actions(self._action[rows, i][self._valid[rows, i]])
            slot.first_row = 0
        return super().finish()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            f"env {slot.column}": {
                **slot.record.state_dict(),
                "earlier_steps": slot.earlier_steps,
                "digest": self._digest(i),
            }
            for i, slot in enumerate(self._slots)
        }

    def _access(self, request: Request) -> list[object]:
        results = []
        for i, slot in enumerate(self._slots):
            self._heartbeat.enter(slot.column, Phase.CALL)
            own = request.for_columns(range(slot.column, slot.column + 1))
            results += self._access_one(i, slot, own)
        return results

    def _access_one(self, i: int, slot: _Slot, request: Request) -> list[object]:
        results = request.on(slot.env, 1)
        if isinstance(request, Assignment):
            slot.record.add_change(slot.length, request)
        if self.spec.has_mask_method and request.may_change_the_env and not slot.needs_reset:
            self._mask[0, i] = self._read_mask(slot.get_mask(None, None))
        return results

    def _restore(self, state: Mapping[str, Any]) -> list[int]:
        restarted = []
        for i, slot in enumerate(self._slots):
            has_replayed = self._try_replay(
                i, partial(self._replay, i, slot), state.get(f"env {slot.column}")
            )
            if has_replayed:
                slot.state.load(state)  # which includes what `call` has changed, and no replay repeats
            else:
                restarted.append(slot.column)
                self._begin_first_episode(0, i, self._reseed(i, slot.env, self._seed, state))
        return restarted

    def _replay(self, i: int, slot: _Slot, saved: Mapping[str, Any]) -> bool:
        """Replays the saved episode, and returns whether the env has reached the saved state."""
        self._replay_reset(i, slot, saved)
        actions, changes = [], defaultdict(list)
        for steps, assignment in saved.get("changes", ()):
            changes[steps].append(Assignment(*assignment))
        if saved["actions"]:
            stored = spaces.tree(self.spec.action_space, saved["actions"])
            actions = values.one_by_one(self._actions_for_env(stored), self.spec.action_space)
            slot.record.add_actions(stored)
        step = step_for_scoring(slot.env)
        for assignment in changes[0]:
            self._access_one(i, slot, assignment)
        for action in actions:
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            observation, reward, terminated, truncated, info = values.read_step(step(action))
            slot.length += 1
            if terminated or (truncated and slot.length < len(actions)):
                return False
            slot.total_reward += reward
            slot.needs_reset = truncated
            self._write(0, i, slot, observation, info)
            for assignment in changes.get(slot.length, ()):
                self._access_one(i, slot, assignment)
        if "space_generators" in saved:
            slot.record.set_space_generators(saved["space_generators"])
        slot.earlier_steps, self._first[0, i] = saved["earlier_steps"], not slot.length
        return bool(self._digest(i) == saved["digest"])

    def _replay_reset(self, i: int, slot: _Slot, saved: Mapping[str, Any]) -> None:
        attributes = [Assignment(*each) for each in saved.get("attributes", ())]
        env_state, columns = saved.get("env_state", {}), range(slot.column, slot.column + 1)
        is_as_made = slot.record.seed == saved["seed"] and not (slot.length or slot.record.generators)
        if not is_as_made or attributes or env_state:
            prepared(slot.env, columns, attributes, env_state)
            self._write(0, i, slot, *reset_with_seed(slot.env, saved["seed"]))
            slot.record = EpisodeRecord(slot.env, saved["seed"], attributes, env_state)
            slot.length, slot.total_reward, slot.needs_reset = 0, 0.0, False
        if saved["generators"]:
            prepared(slot.env, columns, attributes, env_state)  # again, because a reset may change them
            slot.record.set_generators(saved["generators"])
            self._reset(0, i, slot)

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
        self._adopt(self.columns[i], env)
        return self._reseed(i, env, seed, {})

    def _reseed(self, i: int, env: Env, seed: int, saved: Mapping[str, object]) -> _Seeded:
        """Puts `env` in slot i, and resets it with a seed derived from the group's `seed` and its column."""
        column = self.columns[i]
        self._heartbeat.enter(column, Phase.RESET)
        env_seed = seeding.env_seed(seed, column)
        self._prepare(env, range(column, column + 1), saved)
        state, attributes = (
            self._states[column],
            self.source.attributes.for_columns(range(column, column + 1)),
        )
        state_before_reset = state.save()
        observation, info = reset_with_seed(env, env_seed)
        spec = self.source.spec_of(env, observation, info)
        slot = _Slot(column, env, state, EpisodeRecord(env, env_seed, attributes, state_before_reset))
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
        self._discard(old.column)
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
        slot.record.before_reset(slot.state.save())
        observation, info = values.read_reset(slot.env.reset())
        self._write(row, i, slot, observation, info)
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP

    def _write(self, row: int, i: int, slot: _Slot, observation: object, info: Info) -> None:
        self._observation[row, i] = self._read_observation(observation)
        if self._read_mask:
            # A replayed episode writes all its steps into row 0.
            stand_in = self._mask[max(row - 1, 0), i] if slot.needs_reset else None
            self._mask[row, i] = self._read_mask(slot.get_mask(observation, info), stand_in)
