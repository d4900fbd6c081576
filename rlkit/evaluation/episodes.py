"""The loop that plays whole episodes on one or more envs."""

import heapq
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from rlkit.adapters import EnvSource, EnvSpec, values
from rlkit.adapters.game_env import GameEnv, UnplayedGame
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.spaces import Env, Info
from rlkit.adapters.wrappers import step_for_scoring
from rlkit.errors import EnvError, PolicyError, UsageError, describe
from rlkit.evaluation import metrics
from rlkit.evaluation.players import Player
from rlkit.evaluation.step_limits import OnCut
from rlkit.system.working_folder import WorkingFolder

OnStep = Callable[[Env, dict[str, Any]], object]
"""Called after each step with the env and a dict of `seed`, `step`, the `observation` and `mask` that were
acted on, `action`, `reward`, `terminated`, `truncated`, `info`, `next_observation` and `next_mask`.

Observations and masks are raw. `next_mask` is None after a termination, and may be empty after a truncation.
"""


class Case(NamedTuple):
    """One episode: the seed and options of its reset."""

    seed: int
    options: Mapping[str, object] | None = None


class Outcome(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]
    is_cut: bool
    is_stalled: bool


class Hooks(NamedTuple):
    """The callbacks passed to `evaluate`."""

    stop: Stop | None = None
    on_step: OnStep | None = None
    on_cut: OnCut | None = None


class Played(NamedTuple):
    outcome: Outcome
    checksum: int
    """A CRC of the policy's first and last inputs, to tell apart episodes with the same outcome."""


@dataclass
class Work:
    """The episodes and steps played so far, and the time that they took."""

    episodes: int = 0
    steps: int = 0
    acting_seconds: float = 0.0
    env_seconds: float = 0.0


@dataclass(slots=True)
class Slot:
    """An env of the pool, with the spec that was read after its last reset with `options`."""

    number: int
    env: Env
    spec: EnvSpec | None = None
    options: Mapping[str, object] | None = None


@dataclass(slots=True)
class _Episode:
    index: int
    row: int
    slot: Slot
    step_env: Callable[[object], object]
    get_mask: Callable[[object, Info], object] | None
    observation: object
    info: Info
    mask: object = None
    reward: float = 0.0
    total: float = 0.0
    total_at_half: float = 0.0
    steps: int = 0
    first_input: bytes = b""


class _Queue:
    """Cases waiting to be played. Each has a fixed row in the batch, because rounding can differ by row."""

    def __init__(self, indices: Iterable[int], batch_size: int) -> None:
        self._batch_size = batch_size
        self._by_row: dict[int, deque[int]] = defaultdict(deque)
        for index in indices:
            self._by_row[self.row_of(index)].append(index)
        self.ready = sorted(waiting.popleft() for waiting in self._by_row.values())
        """A heap of the cases whose rows are free."""

    def row_of(self, index: int) -> int:
        # Shift by one on each wrap-around, so that a worker that gets every n-th case still uses all rows.
        return (index + index // self._batch_size) % self._batch_size

    def release(self, row: int) -> None:
        if waiting := self._by_row[row]:
            heapq.heappush(self.ready, waiting.popleft())


class EpisodeLoop:
    def __init__(
        self,
        source: EnvSource,
        cases: Sequence[Case],
        player: Player,
        limit: int,
        heartbeat: Heartbeat,
        hooks: Hooks,
        folder: WorkingFolder,
    ) -> None:
        self._source, self._cases, self._player, self._limit = source, cases, player, limit
        self._heartbeat, self._hooks, self._folder, self._stop = heartbeat, hooks, folder, hooks.stop
        self._on_step = hooks.on_step and folder.outside(hooks.on_step)
        self.work, self.is_stopped = Work(), False

    def play(
        self, indices: Sequence[int], slots: Sequence[Slot], should_abort: Callable[[], bool] | None = None
    ) -> dict[int, Played]:
        """Play the cases at `indices` on the envs in `slots`, and return the results by index.

        Unfinished cases are left out once `stop` or `should_abort` returns true. With `should_abort`, an
        error while acting also ends the loop, so that the caller can play the cases singly to find the one
        that fails.
        """
        player, work = self._player, self.work
        queue, free = _Queue(indices, player.batch_size), list(reversed(slots))
        active: list[_Episode] = []
        played: dict[int, Played] = {}
        player.clear()
        while active or queue.ready:
            started = perf_counter()
            while free and queue.ready:
                index = heapq.heappop(queue.ready)
                try:
                    active.append(self._begin(index, queue.row_of(index), free[-1]))
                    free.pop()
                except UnplayedGame as game:
                    outcome = Outcome(game.total_reward, 0, metrics.numbers_in(game.info), False, False)
                    played[index], work.episodes = Played(outcome, 0), work.episodes + 1
                    queue.release(queue.row_of(index))
            if not active:
                break
            if self._stop and self._stop():
                self.is_stopped = True
                break
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP
            self._observe(active)
            observed = perf_counter()
            try:
                actions = player.act([episode.row for episode in active])
            except PolicyError:
                raise
            except Exception as error:
                if should_abort:
                    break
                raise self._env_error(active[0].index, active[0].steps + 1, error) from error
            acted = perf_counter()
            ended = self._step(active, actions)
            work.acting_seconds += acted - observed if work.steps else 0.0  # the first call warms up
            work.env_seconds += observed - started + perf_counter() - acted
            work.steps += len(active)
            if ended:
                if should_abort and should_abort():
                    break
                for episode, is_cut in ended:
                    played[episode.index] = self._result(episode, is_cut)
                    queue.release(episode.row)
                    free.append(episode.slot)
                work.episodes += len(ended)
                active = [episode for episode in active if episode.index not in played]
        return played

    def _begin(self, index: int, row: int, slot: Slot) -> _Episode:
        case, env = self._cases[index], slot.env
        self._heartbeat.enter(slot.number, Phase.RESET)
        if isinstance(env, GameEnv):
            env.skips_unplayed_games, env.step_limit = False, self._limit
        try:
            observation, info = reset_with_seed(env, *case)
        except UnplayedGame:
            raise
        except Exception as error:
            raise self._env_error(index, 0, error) from error
        # Reset options may change an env's spaces. A trained policy has fixed spaces and checks each value.
        if slot.spec is None or slot.options is not case.options or not self._player.has_fixed_spaces:
            slot.spec, slot.options = self._source.spec_of(env, observation, info), case.options
            if difference := self._player.misfit(slot.spec):
                raise UsageError(f"The policy was trained on another kind of env: here, {difference}.")
        self._player.begin(row, env, slot.spec, case.seed)
        if self._hooks.stop and self._folder.has_moved():
            self._stop = self._folder.outside(self._hooks.stop)
        step_env = step_for_scoring(env) if slot.spec.normalizes_rewards else env.step
        get_mask = slot.spec.mask_source.getter(env) if slot.spec.mask_source else None
        return _Episode(index, row, slot, step_env, get_mask, observation, info)

    def _observe(self, active: list[_Episode]) -> None:
        """Pass each episode's current observation to the player."""
        observe = self._player.observe
        for episode in active:
            try:
                if episode.get_mask and episode.mask is None:
                    self._heartbeat.cells[Heartbeat.ENV] = episode.slot.number
                    episode.mask = episode.get_mask(episode.observation, episode.info)
                observe(episode.row, episode.observation, episode.mask, episode.info, episode.reward)
            except Exception as error:
                raise self._env_error(episode.index, episode.steps + 1, error) from error
            if not episode.steps:
                episode.first_input = self._player.input_of(episode.row)

    def _step(self, active: list[_Episode], actions: Sequence[object]) -> list[tuple[_Episode, bool]]:
        """Step each env. Returns (episode, is_cut) for each episode that has ended."""
        heartbeat, on_step, limit, half = self._heartbeat.cells, self._on_step, self._limit, self._limit // 2
        ended = []
        for episode, action in zip(active, actions, strict=True):
            slot, get_mask = episode.slot, episode.get_mask
            heartbeat[Heartbeat.ENV] = slot.number
            episode.steps = step = episode.steps + 1
            try:
                if on_step:  # copy first, because the env may overwrite this observation with the next
                    before = {"observation": episode.observation, "mask": episode.mask, "action": action}
                    before = values.copy_info(before)
                observation, reward, terminated, truncated, info = values.five_values(
                    episode.step_env(action)
                )
                if terminated is not False or truncated is not False or type(info) is not dict:
                    result = observation, reward, terminated, truncated, info
                    _, _, terminated, truncated, info = values.read_step(result)
                reward = values.read_reward(reward)
                # As in training, an env that has terminated is not asked for a mask.
                mask = get_mask(observation, info) if on_step and get_mask and not terminated else None
            except Exception as error:
                raise self._env_error(episode.index, step, error) from error
            episode.observation, episode.mask, episode.info, episode.reward = observation, mask, info, reward
            episode.total += reward
            if on_step:
                flags = {
                    "terminated": terminated,
                    "truncated": truncated or (step == limit and not terminated),
                }
                after = values.copy_info({"next_observation": observation, "next_mask": mask})
                transition = {
                    "seed": self._cases[episode.index].seed,
                    "step": step,
                    **before,
                    "reward": reward,
                }
                on_step(self._folder.lend(slot.env), {**transition, **flags, "info": info, **after})
            if terminated or truncated or step == limit:
                ended.append((episode, not (terminated or truncated)))
            elif step == half:
                episode.total_at_half = episode.total
        return ended

    def _result(self, episode: _Episode, is_cut: bool) -> Played:
        info, total = metrics.numbers_in(episode.info), episode.total
        if isinstance(env := episode.slot.env, GameEnv) and (is_cut := env.is_cut):
            info, total = info | env.match.result(is_cut=True), env.match.side_return
        is_stalled = is_cut and episode.total <= episode.total_at_half
        outcome = Outcome(total, episode.steps, info, is_cut, is_stalled)
        return Played(outcome, zlib.crc32(episode.first_input + self._player.input_of(episode.row)))

    def _env_error(self, index: int, step: int, error: Exception) -> EnvError:
        where, seed = f"step {step}" if step else "the reset", self._cases[index].seed
        return EnvError(
            f"{self._source.name} failed in {where} of the episode with seed {seed}: {describe(error)}"
        )
