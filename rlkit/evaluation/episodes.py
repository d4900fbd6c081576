"""The loop that plays whole episodes, one on each env that it is given."""

import heapq
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from rlkit.adapters import EnvSource, EnvSpec, values
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.wrappers import step_for_scoring
from rlkit.errors import EnvError, PolicyError, UsageError, describe
from rlkit.evaluation import metrics
from rlkit.evaluation.players import Player
from rlkit.evaluation.step_limits import OnCut
from rlkit.system.working_folder import WorkingFolder

OnStep = Callable[[Any, dict[str, Any]], object]
"""Gets the env after each step, and a dict: `seed`, `step`, the `observation` and `mask` that were acted on,
`action`, `reward`, `terminated`, `truncated`, `info`, `next_observation` and `next_mask`.

Observations and masks are raw. `next_mask` is None after a termination, and may be empty after a truncation.
"""


class Case(NamedTuple):
    """One episode: the seed and options of its reset."""

    seed: int
    options: Mapping[str, Any] | None = None


class Outcome(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]
    is_cut: bool
    is_stalled: bool


class Hooks(NamedTuple):
    """The caller's functions, as `evaluate` takes them."""

    stop: Stop | None = None
    on_step: OnStep | None = None
    on_cut: OnCut | None = None


class Played(NamedTuple):
    outcome: Outcome
    checksum: int
    """Of the policy's first and last inputs, to tell apart episodes with the same outcome."""


@dataclass
class Work:
    """What has been played, and where the time went."""

    episodes: int = 0
    steps: int = 0
    acting_seconds: float = 0.0
    env_seconds: float = 0.0


@dataclass(slots=True)
class Slot:
    """An env, and what was read from it after a reset with `options`."""

    number: int
    env: Any
    spec: EnvSpec | None = None
    options: Mapping[str, Any] | None = None


@dataclass(slots=True)
class _Episode:
    index: int
    row: int
    slot: Slot
    step_env: Callable[[Any], Any]
    get_mask: Callable[[Any, Any], Any] | None
    observation: Any
    info: Any
    mask: Any = None
    reward: float = 0.0
    total: float = 0.0
    total_at_half: float = 0.0
    steps: int = 0
    first_input: bytes = b""


class _Queue:
    """Cases that wait. Each has a fixed row of the player's, as a network may round each row its own way."""

    def __init__(self, indices: Iterable[int], rows: int) -> None:
        self._rows = rows
        self._by_row: dict[int, deque[int]] = defaultdict(deque)
        for index in indices:
            self._by_row[self.row_of(index)].append(index)
        self.ready = sorted(waiting.popleft() for waiting in self._by_row.values())
        """A heap of those whose rows are free."""

    def row_of(self, index: int) -> int:
        # Shifted by one each time round, so that a worker with every n-th case still uses all rows.
        return (index + index // self._rows) % self._rows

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
        self, indices: Sequence[int], slots: Sequence[Slot], is_spoilt: Callable[[], bool] | None = None
    ) -> dict[int, Played]:
        """These cases, by their indices. Those that have not ended are left out once `stop` is true.

        With `is_spoilt`, the same goes once that is true, and if the policy fails: only by playing them
        alone can the caller find the episode that it fails in.
        """
        player, work = self._player, self.work
        queue, free = _Queue(indices, player.rows), list(reversed(slots))
        playing: list[_Episode] = []
        played: dict[int, Played] = {}
        player.clear()
        while playing or queue.ready:
            started = perf_counter()
            while free and queue.ready:
                index = heapq.heappop(queue.ready)
                playing.append(self._begin(index, queue.row_of(index), free.pop()))
            if self._stop and self._stop():
                self.is_stopped = True
                break
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP
            self._show(playing)
            shown = perf_counter()
            try:
                actions = player.act([episode.row for episode in playing])
            except PolicyError:
                raise
            except Exception as error:
                if is_spoilt:
                    break
                raise self._failed(playing[0].index, playing[0].steps + 1, error) from error
            acted = perf_counter()
            ended = self._step(playing, actions)
            work.acting_seconds += acted - shown if work.steps else 0.0  # the first call warms up
            work.env_seconds += shown - started + perf_counter() - acted
            work.steps += len(playing)
            if ended:
                if is_spoilt and is_spoilt():
                    break
                for episode, is_cut in ended:
                    played[episode.index] = self._result(episode, is_cut)
                    queue.release(episode.row)
                    free.append(episode.slot)
                work.episodes += len(ended)
                playing = [episode for episode in playing if episode.index not in played]
        return played

    def _begin(self, index: int, row: int, slot: Slot) -> _Episode:
        case, env = self._cases[index], slot.env
        self._heartbeat.enter(slot.number, Phase.RESET)
        try:
            observation, info = reset_with_seed(env, *case)
        except Exception as error:
            raise self._failed(index, 0, error) from error
        # Options may change an env's spaces. A trained policy takes only one kind, and checks each value.
        if slot.spec is None or slot.options is not case.options or not self._player.has_fixed_spaces:
            slot.spec, slot.options = self._source.spec_of(env, observation, info), case.options
            if (trained_on := self._player.spec) and (difference := trained_on.difference(slot.spec)):
                raise UsageError(f"The policy was trained on another kind of env: here, {difference}.")
        self._player.begin(row, env, slot.spec, case.seed)
        if self._hooks.stop and self._folder.has_moved():
            self._stop = self._folder.outside(self._hooks.stop)
        step_env = step_for_scoring(env) if slot.spec.normalizes_rewards else env.step
        get_mask = slot.spec.mask_source.getter(env) if slot.spec.mask_source else None
        return _Episode(index, row, slot, step_env, get_mask, observation, info)

    def _show(self, playing: list[_Episode]) -> None:
        """Give the player each episode's observation."""
        see = self._player.see
        for episode in playing:
            try:
                if episode.get_mask and episode.mask is None:
                    self._heartbeat.cells[Heartbeat.ENV] = episode.slot.number
                    episode.mask = episode.get_mask(episode.observation, episode.info)
                see(episode.row, episode.observation, episode.mask, episode.info, episode.reward)
            except Exception as error:
                raise self._failed(episode.index, episode.steps + 1, error) from error
            if not episode.steps:
                episode.first_input = self._player.input_of(episode.row)

    def _step(self, playing: list[_Episode], actions: list[Any]) -> list[tuple[_Episode, bool]]:
        """Gives the episodes that end here, each with whether it is cut."""
        heartbeat, on_step, limit, half = self._heartbeat.cells, self._on_step, self._limit, self._limit // 2
        ended = []
        for episode, action in zip(playing, actions, strict=True):
            slot, get_mask = episode.slot, episode.get_mask
            heartbeat[Heartbeat.ENV] = slot.number
            episode.steps = step = episode.steps + 1
            try:
                if on_step:  # a copy, because the env may write the next observation over this one
                    seen = {"observation": episode.observation, "mask": episode.mask, "action": action}
                    seen = values.copy_info(seen)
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
                raise self._failed(episode.index, step, error) from error
            episode.observation, episode.mask, episode.info, episode.reward = observation, mask, info, reward
            episode.total += reward
            if on_step:
                flags = {
                    "terminated": terminated,
                    "truncated": truncated or (step == limit and not terminated),
                }
                after = values.copy_info({"next_observation": observation, "next_mask": mask})
                taken = {"seed": self._cases[episode.index].seed, "step": step, **seen, "reward": reward}
                on_step(self._folder.lend(slot.env), {**taken, **flags, "info": info, **after})
            if terminated or truncated or step == limit:
                ended.append((episode, not (terminated or truncated)))
            elif step == half:
                episode.total_at_half = episode.total
        return ended

    def _result(self, episode: _Episode, is_cut: bool) -> Played:
        is_stalled = is_cut and episode.total <= episode.total_at_half
        outcome = Outcome(episode.total, episode.steps, metrics.numbers_in(episode.info), is_cut, is_stalled)
        return Played(outcome, zlib.crc32(episode.first_input + self._player.input_of(episode.row)))

    def _failed(self, index: int, step: int, error: Exception) -> EnvError:
        where, seed = f"step {step}" if step else "the reset", self._cases[index].seed
        return EnvError(
            f"{self._source.name} failed in {where} of the episode with seed {seed}: {describe(error)}"
        )
