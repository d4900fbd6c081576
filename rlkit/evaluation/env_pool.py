"""The envs of one evaluation, and how many of them are worth making."""

import math
import time
from contextlib import closing
from typing import Any

from gymnasium.vector import VectorEnv

from rlkit import seeding
from rlkit.adapters import EnvSource, EnvSpec
from rlkit.adapters.group import naming_the_env
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.old_gym import innermost
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.vector import FirstOfVector, tensor_env_in
from rlkit.errors import Terminated, UsageError, describe, warn
from rlkit.evaluation.episodes import Slot, Work
from rlkit.system.resources import Footprint, free_memory
from rlkit.system.working_folder import WorkingFolder

_MAX_BYTES = 256 * 2**20
_SHARE_OF_FREE_MEMORY = 0.1
# Once the policy takes less than this share of the envs' time, more envs gain nothing.
_NEGLIGIBLE = 0.02


class EnvCache:
    """Keeps a tensor env open from one evaluation to the next, as a simulator may start only once."""

    def __init__(self) -> None:
        self._env: Any = None
        self._preprocess: Any = None

    def take(self, source: EnvSource) -> Any:
        """None, unless it holds one that is wrapped as `source` says."""
        if source.settings.preprocess != self._preprocess:
            self.close()
        env, self._env = self._env, None
        return env

    def keep(self, env: Any, source: EnvSource) -> None:
        self._env, self._preprocess = env, source.settings.preprocess

    def probe(self, source: EnvSource, seed: int) -> EnvSpec:
        """As `source.probe()`."""
        with WorkingFolder().active(), closing(EnvPool(source, seed, Heartbeat(), self)) as copies:
            env = copies.slots[0].env
            with seeding.GlobalStreams(0).active():
                return source.spec_of(env, *reset_with_seed(env, 0))

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()


class EnvPool:
    """The first env, and any further ones. All are made alike, from the same seeds."""

    def __init__(
        self, source: EnvSource, seed: int, heartbeat: Heartbeat, kept: EnvCache | None = None
    ) -> None:
        self._source, self._seed, self._heartbeat, self._kept = source, seed, heartbeat, kept
        self.slots: list[Slot] = []
        self._seconds: list[float] = []
        self._at_start = Footprint.now()
        self.add()

    def add(self) -> None:
        started = time.perf_counter()
        with seeding.GlobalStreams(0).active(), naming_the_env(self._source, self._heartbeat):
            self._heartbeat.enter(len(self.slots), Phase.CONSTRUCTOR)
            if not self._kept or (env := self._kept.take(self._source)) is None:
                env = self._source.make(1, self._seed)
            if isinstance(env, VectorEnv):
                env = _as_single(env)
        if any(innermost(env) is innermost(slot.env) for slot in self.slots):
            raise UsageError("The factory returned the same env twice. Make a new one, or set n_envs=1.")
        self.slots.append(Slot(len(self.slots), env))
        self._seconds.append(time.perf_counter() - started)

    def try_to_add(self) -> bool:
        """A simulator may allow only so many instances."""
        try:
            self.add()
        except Exception as error:
            if isinstance(error.__cause__, Terminated):
                raise error.__cause__ from None
            return False
        return True

    def are_self_contained(self) -> bool:
        """False if the first env is large, renders, or holds a file, port or process that a copy may want.

        Of tensor envs only the pure ones are, since a second instance of a simulator may crash the process.
        """
        if (tensor_env := tensor_env_in(self.slots[0].env)) and not hasattr(
            tensor_env.unwrapped, "transition"
        ):
            return False
        now = Footprint.now()
        is_small = 2 * (now.memory - self._at_start.memory) < _memory_budget()
        has_opened_nothing = now.open_files <= self._at_start.open_files
        return is_small and has_opened_nothing and not getattr(self.slots[0].env, "render_mode", None)

    def worth_having(self, work: Work, episodes_left: int) -> int:
        """The number of envs that ends these episodes soonest, going by the `work` so far.

        n envs take n * making + steps * acting / n seconds, which is least at the root below.
        """
        # The first one may have had to import its module.
        making = self._seconds[1:] or self._seconds
        acting_left = work.acting_seconds / work.episodes * episodes_left
        by_making = math.sqrt(acting_left * len(making) / sum(making))
        by_stepping = work.acting_seconds / (_NEGLIGIBLE * work.env_seconds)
        return int(min(by_making, by_stepping, episodes_left))

    def grow(self, most: int, work: Work, episodes_left: int, bytes_each: float) -> None:
        """While it pays, the memory lasts and the factory obliges. A used env takes `bytes_each`."""
        budget, before = _memory_budget(), Footprint.now().memory
        while len(self.slots) < min(most, self.worth_having(work, episodes_left)):
            needed = bytes_each + max(len(self.slots) * bytes_each, Footprint.now().memory - before)
            if needed > budget or not self.try_to_add():
                return

    def close(self) -> None:
        try:
            self._close(self.slots[0])
        finally:
            for slot in self.slots[1:]:
                try:
                    self._close(slot)
                except Exception as error:
                    # It may share a connection that the first has closed.
                    warn(f"A copy of {self._source.name} failed in close: {describe(error)}")
            self._heartbeat.enter(0, Phase.IDLE)

    def _close(self, slot: Slot) -> None:
        self._heartbeat.enter(slot.number, Phase.CLOSE)
        if self._kept and slot.number == 0 and tensor_env_in(slot.env):
            self._kept.keep(slot.env, self._source)
        else:
            slot.env.close()


def _as_single(env: Any) -> FirstOfVector:
    """A simulator in torch may have as many envs as its own settings say."""
    single = FirstOfVector(env)
    if env.num_envs != 1:
        single.reset()
        if not single.tensor_device:
            env.close()
            raise UsageError("To evaluate on a vector env, let its factory take the keyword num_envs.")
    return single


def _memory_budget() -> float:
    """For all envs but the first."""
    return min(_MAX_BYTES, _SHARE_OF_FREE_MEMORY * min(free_memory().values()))
