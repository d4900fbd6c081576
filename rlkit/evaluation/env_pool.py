"""The envs of one evaluation, and the choice of how many to create."""

import math
import time
from contextlib import closing

import gymnasium

from rlkit import seeding
from rlkit.adapters import EnvSource, EnvSpec
from rlkit.adapters.group import naming_the_env
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.old_gym import innermost
from rlkit.adapters.source import EnvLike, reset_with_seed
from rlkit.adapters.spaces import Env, VectorEnv
from rlkit.adapters.vector import FirstOfVector, tensor_env_in
from rlkit.errors import Terminated, UsageError, describe, warn
from rlkit.evaluation.episodes import Slot, Work
from rlkit.system.resources import Footprint, free_memory
from rlkit.system.working_folder import WorkingFolder

_MAX_BYTES = 256 * 2**20
_SHARE_OF_FREE_MEMORY = 0.1
# More envs gain nothing once inference takes less than this fraction of the envs' time.
_NEGLIGIBLE_FRACTION = 0.02


class EnvCache:
    """Keeps a tensor env open between evaluations, because some simulators can start only once."""

    def __init__(self) -> None:
        self._env: Env | None = None
        self._preprocess: EnvLike | None = None

    def take(self, source: EnvSource) -> Env | None:
        """Removes and returns the cached env. Returns None if there is none with `source`'s preprocessing."""
        if source.settings.preprocess != self._preprocess:
            self.close()
        env, self._env = self._env, None
        return env

    def keep(self, env: Env, source: EnvSource) -> None:
        self._env, self._preprocess = env, source.settings.preprocess

    def probe(self, source: EnvSource, seed: int) -> EnvSpec:
        """Like `source.probe()`, but keeps a tensor env open for the evaluation that follows."""
        with WorkingFolder().active(), closing(EnvPool(source, seed, Heartbeat(), self)) as pool:
            env = pool.slots[0].env
            with seeding.GlobalStreams(0).active():
                return source.spec_of(env, *reset_with_seed(env, 0))

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()


class EnvPool:
    """Starts with one env and adds copies on demand. All are created with the same seeds."""

    def __init__(
        self, source: EnvSource, seed: int, heartbeat: Heartbeat, cache: EnvCache | None = None
    ) -> None:
        self._source, self._seed, self._heartbeat, self._cache = source, seed, heartbeat, cache
        self.slots: list[Slot] = []
        self._creation_seconds: list[float] = []
        self._initial_footprint = Footprint.now()
        self.add()

    def add(self) -> None:
        started = time.perf_counter()
        with seeding.GlobalStreams(0).active(), naming_the_env(self._source, self._heartbeat):
            self._heartbeat.enter(len(self.slots), Phase.CONSTRUCTOR)
            if not self._cache or (env := self._cache.take(self._source)) is None:
                env = self._source.make(1, self._seed)
            if isinstance(env, gymnasium.vector.VectorEnv):
                env = _as_single(env)
        if any(innermost(env) is innermost(slot.env) for slot in self.slots):
            raise UsageError("The factory returned the same env twice. Make a new one, or set n_envs=1.")
        self.slots.append(Slot(len(self.slots), env))
        self._creation_seconds.append(time.perf_counter() - started)

    def try_to_add(self) -> bool:
        """Returns whether an env was added. A simulator may limit its number of instances."""
        try:
            self.add()
        except Exception as error:
            if isinstance(error.__cause__, Terminated):
                raise error.__cause__ from None
            return False
        return True

    def are_self_contained(self) -> bool:
        """False if the first env is large, renders, or holds a file, port or process that a copy may need.

        A tensor env qualifies only if it is pure (it has `transition`), because a second instance of a
        simulator may crash the process.
        """
        if (tensor_env := tensor_env_in(self.slots[0].env)) and not hasattr(
            tensor_env.unwrapped, "transition"
        ):
            return False
        now = Footprint.now()
        is_small = 2 * (now.memory - self._initial_footprint.memory) < _memory_budget()
        has_opened_nothing = now.open_files <= self._initial_footprint.open_files
        return is_small and has_opened_nothing and not getattr(self.slots[0].env, "render_mode", None)

    def best_size(self, work: Work, episodes_left: int) -> int:
        """The number of envs that would finish the remaining episodes soonest, estimated from `work`.

        With n envs, the time is n * creation time + remaining inference time / n. Its minimum is at the
        square root below.
        """
        # Leave out the first env if possible, because its time may include importing its module.
        creation_seconds = self._creation_seconds[1:] or self._creation_seconds
        acting_left = work.acting_seconds / work.episodes * episodes_left
        limit_by_creation = math.sqrt(acting_left * len(creation_seconds) / sum(creation_seconds))
        limit_by_stepping = work.acting_seconds / (_NEGLIGIBLE_FRACTION * work.env_seconds)
        return int(min(limit_by_creation, limit_by_stepping, episodes_left))

    def grow(self, max_envs: int, work: Work, episodes_left: int, bytes_per_env: float) -> None:
        """Add envs while that saves time, memory allows and creation succeeds.

        `bytes_per_env` is the memory that an env takes once it has been stepped.
        """
        budget, before = _memory_budget(), Footprint.now().memory
        while len(self.slots) < min(max_envs, self.best_size(work, episodes_left)):
            needed = bytes_per_env + max(len(self.slots) * bytes_per_env, Footprint.now().memory - before)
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
                    # A copy may share a connection that the first env has already closed.
                    warn(f"A copy of {self._source.name} failed in close: {describe(error)}")
            self._heartbeat.enter(0, Phase.IDLE)

    def _close(self, slot: Slot) -> None:
        self._heartbeat.enter(slot.number, Phase.CLOSE)
        if self._cache and slot.number == 0 and tensor_env_in(slot.env):
            self._cache.keep(slot.env, self._source)
        else:
            slot.env.close()


def _as_single(env: VectorEnv) -> FirstOfVector:
    """Wraps a vector env as a single env. Only a tensor env may have more than one sub-env."""
    single = FirstOfVector(env)
    if env.num_envs != 1:
        single.reset()
        if not single.tensor_device:
            env.close()
            raise UsageError("To evaluate on a vector env, let its factory take the keyword num_envs.")
    return single


def _memory_budget() -> float:
    """The bytes that all envs except the first may use together."""
    return min(_MAX_BYTES, _SHARE_OF_FREE_MEMORY * min(free_memory().values()))
