"""A collector's interface to the envs of some buffer columns, which are single envs or one vector env."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from rlkit import seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.attributes import Request
from rlkit.adapters.env_state import EnvState, prepared
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.old_gym import innermost
from rlkit.adapters.source import EnvSource
from rlkit.adapters.spec import EnvSpec
from rlkit.buffers import Array, Episode, Field, Tree, allocate
from rlkit.errors import EnvError, OutOfRestarts, RlkitError, Terminated, UsageError, describe, warn


def step_example(spec: EnvSpec) -> dict[str, Any]:
    """Returns an example of the fields that a buffer stores for one env in one row."""
    action = values.stored_action(spec.action_space)
    return {**_state_example(spec), "action": action, **_outcome_example(spec), "valid": False}


def _state_example(spec: EnvSpec) -> dict[str, object]:
    """The fields that are known before a row's action. In a game these include the seat's last outcome."""
    mask = {"mask": np.zeros(spec.mask_size, bool)} if spec.mask_source else {}
    turn = {"seat": 0, **_outcome_example(spec)} if spec.game else {}
    return {"observation": spaces.example(spec.observation_space), **mask, "first": False, **turn}


def _outcome_example(spec: EnvSpec) -> dict[str, object]:
    info = {key: np.zeros(shape) for key, shape in spec.step_info.items()}
    return {
        "reward": np.float32(0),
        **({"duration": np.float32(0)} if spec.duration_key else {}),
        **({"info": info} if info else {}),
        "terminated": False,
        "truncated": False,
    }


def own_columns(buffer: Tree, columns: range) -> Tree:
    """Returns these columns of `buffer`, which holds either every group's columns or only these."""
    return buffer if buffer.valid.shape[1] == len(columns) else buffer[:, columns.start : columns.stop]


class Group(ABC):
    """Steps its envs together, and writes their columns of a buffer.

    It starts with one env, whose spec sizes the buffer, so that an oversized buffer is refused before the
    other envs are made. To collect a batch, call `begin`, then `step` or `hold` for each row, then `finish`.
    """

    def __init__(self, source: EnvSource, columns: range, seed: int, heartbeat: Heartbeat) -> None:
        self.source, self.columns, self._seed, self._heartbeat = source, columns, seed, heartbeat
        self._unclosed: dict[int, spaces.Env | spaces.VectorEnv] = {}
        self._states: dict[int, EnvState] = {}
        self._identities: set[int] = set()

    @abstractmethod
    def probe(self, first_env: Any) -> EnvSpec:
        """Takes ownership of the first env, resets it, and returns its spec."""

    def start(self, spec: EnvSpec) -> None:
        """Makes the remaining envs, which must all match `spec`."""
        self.spec = spec
        self._read_observation = values.observation_reader(spec.observation_space)
        self._read_mask: Any = (
            MaskReader(spec.action_space, spec.mask_source).read if spec.mask_source else None
        )
        self._actions_for_env = values.actions_for_env(spec.action_space)
        takes_masks = self.source.settings.masks and spaces.choices(spec.action_space) is not None
        self._watch_for_masks = takes_masks and not spec.mask_source
        # This state is stored outside the buffers, so that a user's changes to a batch cannot reach the next.
        self._carried: Tree = allocate(_state_example(spec), (1, len(self.columns)))
        self._point_at(self._carried)
        with naming_the_env(self.source, self._heartbeat):
            self._start()

    def begin(self, buffer: Tree, restarts_left: int) -> None:
        """Starts a batch in `buffer`, which has T + 1 rows."""
        self.restarts_left = restarts_left
        self.failures: list[str] = []
        """The errors that caused envs to be replaced in this batch."""
        self._rows = rows = own_columns(buffer, self.columns)
        self._point_at(rows)
        self._first[:] = False
        self._state[0] = self._carried[0]
        self._action, self._reward, self._valid = rows.action, rows.reward, rows.valid
        self._duration: Any = rows.duration if self.spec.duration_key else None
        self._step_info = [(key, shape, rows.info[key]) for key, shape in self.spec.step_info.items()]
        self._terminated, self._truncated = rows.terminated, rows.truncated
        self._reward[:], self._terminated[:], self._truncated[:], self._valid[:] = 0, False, False, True
        self._episodes: list[Episode] = []

    def step(self, row: int, stop: Callable[[], object] | None) -> None:
        """Applies the actions of `row`, and writes their results and the next row's observations."""
        heartbeat = self._heartbeat.cells
        heartbeat[Heartbeat.BEATS] += 1
        heartbeat[Heartbeat.PHASE] = Phase.STEP
        try:
            self._step(row, stop)
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            used_up = 0 < self.restarts_left == len(self.failures)
            raise _env_error(
                error, OutOfRestarts if used_up else EnvError, self.source, *self._place()
            ) from error
        heartbeat[Heartbeat.PHASE] = Phase.IDLE

    def hold(self, rows: slice, envs: slice = slice(None)) -> None:
        """Marks these rows invalid instead of stepping the envs, and copies their observations forward."""
        self._valid[rows, envs] = False
        self._state[rows.start + 1 : rows.stop + 1, envs] = self._state[rows.start, envs]

    def was_held(self, row: int) -> bool:
        return not self._valid[row, -1]

    def finish(self) -> list[Episode]:
        self._carried[0] = self._state[-1]
        return self._episodes

    def access(self, request: Any) -> list[object]:
        """Between batches: returns each env's result of a call, or sets an attribute in each env."""
        self._point_at(self._carried)
        with naming_the_env(self.source, self._heartbeat, request.name):
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            return self._access(request)

    def env_states(self) -> dict[str, object]:
        """Returns what the envs save by themselves."""
        states: dict[str, object] = {}
        with naming_the_env(self.source, self._heartbeat, "state_dict"):
            for column, state in self._states.items():
                self._heartbeat.enter(column, Phase.CALL)
                states |= state.save()
        return states

    def state_dict(self) -> dict[str, Any]:
        return self.env_states()

    def load_state_dict(self, state: Mapping[str, Any], seed: int) -> list[int]:
        """Restores the envs where possible. Restarts the others from `seed`, and returns their columns."""
        self._seed = seed
        self._point_at(self._carried)
        with naming_the_env(self.source, self._heartbeat):
            return self._restore(state)

    def close(self) -> None:
        for column in list(self._unclosed):
            self._close_one(column)

    @abstractmethod
    def _start(self) -> None:
        """Writes each env's first observation into row 0."""

    @abstractmethod
    def _step(self, row: int, stop: Callable[[], object] | None) -> None:
        """Steps the envs. Those that have not yet stepped when `stop()` becomes true may be held instead."""

    @abstractmethod
    def _access(self, request: Request) -> list[object]:
        """Also asks a mask method again, because the request may have changed which actions are legal."""

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> list[int]: ...

    @abstractmethod
    def _place(self) -> tuple[int | str, str]:
        """Returns the env in which a step failed, and a phrase that says when it failed."""

    def _adopt(self, column: int, env: spaces.Env) -> None:
        """Takes ownership of a single env."""
        if id(innermost(env)) in self._identities:
            raise UsageError("The factory returned the same env twice. It must make a new one at each call.")
        self._identities.add(id(innermost(env)))
        self._unclosed[column] = env

    def _discard(self, column: int) -> None:
        """Closes a failed single env, and moves to the seed for its replacement."""
        self._identities.discard(id(innermost(cast(spaces.Env, self._unclosed[column]))))
        self._close_one(column)
        self._seed = seeding.next_seed(self._seed)

    def _try_replay(self, i: int, replay: Callable[[Any], bool], saved: object) -> bool:
        """Returns whether `replay(saved)` has brought env i back to where it was."""
        self._heartbeat.enter(self.columns[i], Phase.RESET)
        # An env that is not deterministic may refuse one of the replayed actions.
        with suppress(Exception):
            return saved is not None and replay(saved)
        return False

    def _prepare(self, env: object, columns: range, saved: Mapping[str, object]) -> None:
        """Before an env's first reset: applies what `set_attr` has set, and then its own saved state."""
        self._states[columns[0]] = prepared(env, columns, self.source.attributes.for_columns(columns), saved)

    def _close_one(self, column: int) -> None:
        self._heartbeat.enter(column, Phase.CLOSE)
        try:
            self._unclosed.pop(column).close()
        except Exception as error:
            # Raising would hide the error that led here, and leave the other envs open.
            warn(str(_env_error(error, EnvError, self.source, column, "in close")))

    def _note_failure(self, error: BaseException) -> None:
        self.failures.append(str(_env_error(error, EnvError, self.source, *self._place())))

    def _point_at(self, rows: Tree) -> None:
        self._state = Tree({name: rows[name] for name in self._carried})
        self._observation: Field = rows.observation
        self._first: Array = rows.first
        self._mask: Any = rows.mask if self.spec.mask_source else None

    def _require_alike(self, env_spec: EnvSpec) -> None:
        difference = self.spec.difference(env_spec) or env_spec.difference(self.spec)
        if difference or env_spec.mask_source != self.spec.mask_source:
            raise UsageError(f"all envs must be alike, but here {difference or 'masks are elsewhere'}")


@contextmanager
def naming_the_env(source: EnvSource, heartbeat: Heartbeat, where: str | None = None) -> Iterator[None]:
    """Adds the env's index and name to errors outside a batch. A failed check remains a `UsageError`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        column, phase = heartbeat.env, heartbeat.phase
        if isinstance(error, UsageError) and phase is Phase.CONSTRUCTOR:
            raise
        kind = UsageError if isinstance(error, UsageError) else EnvError
        raise _env_error(error, kind, source, column, f"in {where or phase!s}") from error
    finally:
        heartbeat.cells[Heartbeat.PHASE] = Phase.IDLE


def _env_error(
    error: BaseException, kind: type[RlkitError], source: EnvSource, column: int | str, where: str
) -> RlkitError:
    return kind(f"env {column} ({source.name}) failed {where}: {describe(error)}")
