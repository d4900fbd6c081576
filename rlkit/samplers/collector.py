"""The one collection loop. Every sampler runs it, on all of a buffer's columns or on some."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gymnasium.vector import VectorEnv

from rlkit import seeding
from rlkit.adapters import EnvSource, EnvSpec
from rlkit.adapters.attributes import Assignment, Request
from rlkit.adapters.env_group import EnvGroup
from rlkit.adapters.game_env import GameEnv
from rlkit.adapters.game_group import GameGroup, NewOpponents
from rlkit.adapters.group import Group, naming_the_env
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.adapters.vector_group import VectorGroup
from rlkit.buffers import Array, Episode, Tree

# After a row that takes this long, `stop` is checked before each env instead of only before each row.
_SLOW_ROW_SECONDS = 0.05


class Actions(Protocol):
    """A collector's source of actions: an `Actor` in the same process, or a link to the action server."""

    seconds: float
    """The time that this process has spent on inference in this batch."""

    def observed(self) -> None:
        """Signal that the next group's observations are in the buffer."""

    def choose(self, index: int, row: int) -> bool:
        """Waits until this group's actions are in the buffer. Returns False if the batch ends here."""

    def first_states(self) -> dict[int, Array]:
        """See `Actor.first_states`."""


@dataclass
class Report:
    """What one process reports about its part of a batch."""

    episodes: list[Episode] = field(default_factory=list)
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    failures: list[str] = field(default_factory=list)
    states: dict[int, Array] = field(default_factory=dict)
    buffer: Tree | None = None
    """The worker's columns of the batch, if it does not share memory with the sampler."""


class Collector:
    """Steps groups of envs in turn. With two, one steps while the action server works on the other."""

    def __init__(self, source: EnvSource, groups: Sequence[range], seed: int, heartbeat: Heartbeat) -> None:
        self._source, self._columns, self._seed, self._heartbeat = source, groups, seed, heartbeat
        self._groups: list[Group] = []
        self._global_streams = seeding.GlobalStreams(seed, column=groups[0][0])

    def probe(self) -> EnvSpec:
        """Make only the first env, and return its spec."""
        with self._global_streams.active():
            return self._open(self._columns[0])

    def start(self, spec: EnvSpec) -> None:
        with self._global_streams.active():
            for columns in self._columns[1:]:
                self._open(columns)
            for group in self._groups:
                group.start(spec)

    def collect(self, buffer: Tree, actions: Actions, stop: Stop | None, restarts_left: int) -> Report:
        """Fill this collector's columns of `buffer`, continuing from where the last batch ended."""
        horizon, env_seconds, step_seconds = len(buffer.valid) - 1, 0.0, math.inf
        with self._global_streams.active():
            for group in self._groups:
                group.begin(buffer, restarts_left)
                actions.observed()
            # Visit one extra row, so that a recurrent state includes the last step.
            for row in range(horizon + 1):
                for index, group in enumerate(self._groups):
                    if continues := actions.choose(index, row):
                        started, env_stop = (
                            time.perf_counter(),
                            stop if step_seconds > _SLOW_ROW_SECONDS else None,
                        )
                        group.step(row, env_stop)
                        step_seconds = time.perf_counter() - started
                        env_seconds += step_seconds
                        if env_stop and group.was_held(row) and env_stop():
                            # Once a stop has paused an env, no env may step again in this batch.
                            step_seconds = math.inf
                        actions.observed()
                    else:
                        group.hold(slice(row, horizon))
                if not continues:
                    break
        episodes = [episode for group in self._groups for episode in group.finish()]
        failures = [failure for group in self._groups for failure in group.failures]
        return Report(episodes, env_seconds, actions.seconds, failures, actions.first_states())

    def access(self, request: Request | NewOpponents) -> dict[int, list[object]]:
        """Returns the results of each group's envs, keyed by the group's first column."""
        with self._global_streams.active():
            results = {group.columns[0]: group.access(request) for group in self._groups}
        if isinstance(request, Assignment):
            self._source.attributes.add(request)
        return results

    def env_states(self) -> dict[str, object]:
        return {key: state for group in self._groups for key, state in group.env_states().items()}

    def state_dict(self) -> dict[str, object]:
        envs = {key: state for group in self._groups for key, state in group.state_dict().items()}
        return envs | {f"globals {self._columns[0][0]}": self._global_streams.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], seed: int) -> list[int]:
        """Returns the columns whose envs could not be restored. Those envs restart from `seed`."""
        column = self._columns[0][0]
        self._source.attributes.add(*state["attributes"])
        self._global_streams = seeding.GlobalStreams(seed, column=column)
        with self._global_streams.active():
            restarted = [column for group in self._groups for column in group.load_state_dict(state, seed)]
        if saved := state.get(f"globals {column}"):
            self._global_streams.load_state_dict(saved)
        return restarted

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _open(self, columns: range) -> EnvSpec:
        with naming_the_env(self._source, self._heartbeat):
            self._heartbeat.enter(columns[0], Phase.CONSTRUCTOR)
            seed = seeding.env_seed(self._seed, columns[0])
            env = self._source.make(len(columns), seed)
            kind = (
                VectorGroup
                if isinstance(env, VectorEnv)
                else GameGroup
                if isinstance(env, GameEnv)
                else EnvGroup
            )
            self._groups.append(kind(self._source, columns, self._seed, self._heartbeat))
            return self._groups[-1].probe(env)
