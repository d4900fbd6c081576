"""The base class of all samplers: settings, buffers, restarts and state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch

from rlkit import checks, distributed, seeding
from rlkit.adapters import EnvSettings, EnvSource, EnvSpec
from rlkit.adapters.attributes import Assignment, Call, Request, copy_if_data
from rlkit.adapters.game_group import NewOpponents
from rlkit.adapters.group import step_example
from rlkit.adapters.heartbeat import Stop
from rlkit.adapters.matches import Opponents
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent, NetworkAgent
from rlkit.agents.opponents import RANDOM, as_opponent, checked_opponents, checksum
from rlkit.buffers import Batch, Tree, pin
from rlkit.errors import EnvError, OutOfRestarts, UsageError, WorkerError, warn
from rlkit.samplers.episode_lengths import EpisodeLengths
from rlkit.samplers.host_buffers import allocate_buffers
from rlkit.samplers.overrides import Overrides
from rlkit.samplers.seats import SeatSorter
from rlkit.samplers.settings import Mode, SamplerSettings
from rlkit.system.resources import torch_threads

T = TypeVar("T")


class Sampler(ABC):
    """Steps `n_envs` envs, and delivers them `horizon` time steps at a time.

    Args:
        env: an id for `gymnasium.make`, or a function that makes a new env. A function that makes
            a vector env takes the keyword `num_envs`.
        settings: any field of `SamplerSettings`, such as `seed`, `env_args` or `workers`.
    """

    mode: ClassVar[Mode]
    spec: EnvSpec
    """The env's spaces and masks, from which an agent is built."""
    may_probe = True
    """Whether an extra env may be made beside the sampler's. Many simulators allow only one instance."""
    _n_buffers = 1

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = SamplerSettings.n_envs,
        horizon: int = SamplerSettings.horizon,
        **settings: object,
    ) -> None:
        requested = SamplerSettings.from_keywords(
            {"mode": self.mode, **settings, "n_envs": n_envs, "horizon": horizon}
        )
        if requested.mode != self.mode:
            raise UsageError(
                f"In Python the class decides the mode. Use {requested.mode.capitalize()}Sampler."
            )
        requested.refuse_unused()
        self.settings = replace(requested, seed=seeding.resolve_seed(requested.seed))
        """The settings, with machine-dependent defaults such as `workers` filled in."""
        self.n_envs, self.horizon, self._restarts_left = (
            requested.n_envs,
            requested.horizon,
            requested.restarts,
        )
        self.source = EnvSource(env, EnvSettings(**requested.as_dict(only=EnvSettings)))
        self._overrides = Overrides()
        self._buffers: list[Tree] = []
        """The buffers in host memory."""
        self._remade_from: int | None = None
        """The seed that the current envs were remade with, or None if they are the original envs."""
        self._making = self.source
        """The source of the current envs: `source` with any overrides applied."""
        self.steps = 0
        """The number of valid env steps delivered so far."""
        self._closed = self._cut_short = False
        self._checked_spec: EnvSpec | None = None
        self._failures: list[str] = []
        """The errors behind restarts that no batch has reported yet."""
        self._unseen_info = list(requested.step_info_keys)
        if requested.seats:  # the other seats need someone from the start
            self.source.opponents = Opponents({RANDOM: as_opponent(RANDOM)}, {RANDOM: 1.0})
        with self._closing_on_error():
            self._start(self._rank_seed)
        self._sorter = SeatSorter(len(self.spec.game.seats)) if self.spec.game else None
        self._lengths = EpisodeLengths(self.n_envs)  # allocated only after the memory check has passed

    def collect(self, agent: Agent, stop: Stop | None = None) -> Batch:
        """Collects a batch with `agent`'s current weights. The batch is valid until the next call.

        Once `stop()` is true, the remaining rows are left invalid, and the next batch continues from there.
        """
        self._require_open()
        self._check(agent)
        uploads = agent.device.type == "cuda" and bool(self._buffers)
        if uploads:
            torch.cuda.synchronize(agent.device)  # copies from the last batch may still be under way
        stop = stop and _latched(stop)
        with self._closing_on_error():
            batch = self._collect_with_restarts(agent, stop)
        if uploads:
            pin(self._buffers[0], agent.device)
        self._cut_short = bool(stop and stop() and not batch.valid[-1].all())
        if self._sorter:
            with torch_threads(1):  # these operations are too small to share
                batch = self._sorter(*self._turns_of(batch))
        self.steps += batch.steps
        self._lengths.add(batch)
        if self._unseen_info:
            self._warn_of_unseen_info(batch)
        return batch

    @property
    def n_rows(self) -> int:
        """The steps of each env in a batch. In a game, that is `horizon` for each of the policy's seats."""
        return self.horizon * self.spec.n_own_seats

    @property
    def seed(self) -> int:
        """The seed that was given, or drawn. Each env's own seed follows from it."""
        assert self.settings.seed is not None
        return self.settings.seed

    @property
    def workers(self) -> int | None:
        return self.settings.workers

    @property
    def longest_episode(self) -> int | None:
        """The length of the longest episode so far. An unfinished one counts as at most 1,000 steps."""
        return self._lengths.longest or None

    @property
    def has_ended_an_episode(self) -> bool:
        return self._lengths.has_any_ended

    def override_env_args(self, env_args: Mapping[str, object]) -> None:
        """Remake all envs with these keywords overriding `env_args`, unless the overrides are unchanged.

        Unfinished episodes are dropped. The overrides are part of the sampler's state, so they survive a
        resume.
        """
        if self._set_overrides(Overrides(env_args)):
            self.source.attributes.discard(env_args)  # an older `set_attr` must not undo the new value
            with self._closing_on_error():
                self._remake_envs(self._next_seed(0))

    def call(self, name: str, /, *args: object, **keywords: object) -> tuple[Any, ...]:
        """Calls a method of each env, or of its wrappers, and returns the results in the order of the envs.

        Episodes continue. A sampler that runs ahead first finishes the batch that is under way, so a change
        takes effect in the batch after that one. An error in the method leaves the sampler open.
        """
        if name in ("reset", "step", "close"):
            raise UsageError(f"The sampler calls {name} itself, and another call would break its episodes.")
        return self._results_of(Call(name, args, keywords))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns each env's value of an attribute. As in gymnasium's vector envs, a method is called."""
        return self._results_of(Call(name, (), {}, may_change_the_env=False))

    def set_attr(self, name: str, values: object) -> None:
        """Sets an attribute that each env already has. A list or tuple holds one value for each env.

        The values last: envs that are made later get them, after a restart or a resume too.
        """
        per_env = isinstance(values, list | tuple)
        if isinstance(values, list | tuple) and len(values) != self.n_envs:
            raise UsageError(
                f"set_attr takes a list as one value for each of the {self.n_envs} envs, but got "
                f"{len(values)}. To give them all the same list, pass [value] * sampler.n_envs."
            )
        assignment = Assignment(name, copy_if_data(values), per_env)
        self._results_of(assignment)
        self.source.attributes.add(assignment)

    def set_opponents(self, players: Mapping[str, object], odds: Mapping[str, float] | None = None) -> None:
        """In a game, chooses who plays the seats that the policy does not.

        Args:
            players: by name, each a policy or agent (which is copied), a function, or "random".
            odds: by name, the odds of being drawn for a game. Under "self", those of a game in which the
                policy plays every seat. Default: even among `players`. Games against others are dropped.
        """
        self._require_open()
        opponents = checked_opponents(self.spec, players, odds)
        self._access(NewOpponents(opponents))
        self.source.opponents = self._making.opponents = opponents

    def state_dict(self) -> dict[str, Any]:
        """Returns the step count, the random streams, and the data to replay each env's current episode."""
        with self._closing_on_error():
            if self._closed:
                parts = []
            elif self._runs_ahead:  # its episodes are a batch ahead of the weights, so they are not replayed
                parts = [self._env_states()] if self.spec.saves_state else []
            else:
                parts = self._call_components("state_dict")
        return {
            "steps": self.steps,
            "seed": self.seed,
            "cut_short": self._cut_short,
            "overrides": self._overrides.state_dict(),
            "remade_from": self._remade_from,
            "attributes": self.source.attributes.state_dict(),
            **self._lengths.state_dict(),
            **(
                {"latest_turns": self._sorter.state_dict(), "opponents": checksum(self.source.opponents)}
                if self._sorter
                else {}
            ),
            **{key: state for part in parts for key, state in part.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        """Restores `state`. Returns the indices of envs that failed to replay, which start new episodes."""
        self.steps, self.settings = state["steps"], replace(self.settings, seed=state["seed"])
        self._lengths.load_state_dict(state)
        if self._sorter:
            self._sorter.load_state_dict(state.get("latest_turns", []))
            if state.get("opponents") not in (None, checksum(self.source.opponents)):
                warn("The opponent's weights are not those that this run has played against so far.")
        args_changed = self._set_overrides(self._overrides.resumed(state.get("overrides")))
        # An env's constructor may use random numbers, so the envs must be made with the same seed as before.
        seed = state.get("remade_from")
        with self._closing_on_error():
            if args_changed or seed not in (None, self._remade_from):
                self._remake_envs(self._rank_seed if seed is None else seed)
            self.source.attributes.load_state_dict(state.get("attributes", {}), self.n_envs)
            state = {**state, "attributes": self.source.attributes.all()}
            parts = self._call_components(
                "load_state_dict", state, seeding.next_seed(self._rank_seed, self.steps)
            )
        return sorted(column for part in parts for column in part)

    def close(self) -> None:
        """Close the envs and end any workers, within seconds. The last batch stays readable."""
        if not self._closed:
            self._closed = True
            self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _start(self, seed: int) -> None:
        """Find the spec, call `_allocate`, and make the envs."""

    @abstractmethod
    def _collect(self, agent: Agent, stop: Stop | None) -> Batch: ...

    @abstractmethod
    def _call_components(self, method: str, *args: object) -> list[Any]:
        """Call a method of every collector and actor, wherever they are."""

    @abstractmethod
    def _access(self, request: Request | NewOpponents) -> Mapping[int, list[object]]:
        """Returns what `Collector.access` does, for all collectors."""

    def _turns_of(self, batch: Batch) -> tuple[Batch, Any, Any]:
        """Returns the arguments of `SeatSorter` for a game's batch."""
        return batch, ~batch.first[:-1], ~(batch.terminated | batch.truncated)

    def _env_states(self) -> dict[str, object]:
        """For a sampler that runs ahead: returns what the envs save by themselves."""
        raise NotImplementedError

    @abstractmethod
    def _shut_down(self) -> None: ...

    @property
    def _runs_ahead(self) -> bool:
        return self._n_buffers > 1 or self.settings.overlap

    @property
    def _rank_seed(self) -> int:
        return seeding.for_rank(self.seed, distributed.rank())

    def _results_of(self, request: Request) -> tuple[Any, ...]:
        self._require_open()
        checks.text("An attribute's name", request.name)
        return tuple(each for _, results in sorted(self._access(request).items()) for each in results)

    def _warn_of_unseen_info(self, batch: Batch) -> None:
        """Warns once, when the first episodes have ended, because a mistyped key would stay NaN for ever."""
        info, valid = batch.info, batch.valid
        self._unseen_info = [key for key in self._unseen_info if not (info[key] == info[key])[valid].any()]
        if self._unseen_info and batch.episodes:
            warn(f"No step's info has had the step_info_keys {self._unseen_info} yet, so they are all NaN.")
            self._unseen_info = []

    def _set_overrides(self, overrides: Overrides) -> bool:
        """Sets the overrides, and returns whether they changed, in which case the envs must be remade."""
        if changed := overrides.differ_from(self._overrides):
            self._making = self.source.with_args(overrides.env_args)
        self._overrides = overrides
        return changed

    def _next_seed(self, salt: int) -> int:
        return seeding.next_seed(seeding.next_seed(self._rank_seed, self.steps), salt)

    def _remake_envs(self, seed: int) -> None:
        self._shut_down()
        self._buffers = []  # free them first, so that the memory check does not count them twice
        self._remade_from, self._checked_spec = seed, None
        game = self.spec.game
        self._start(seed)
        if self.spec.game != game:
            raise UsageError(
                "A game's agents cannot change during a run. Start a new run from it, with --init."
            )

    def _with_restarts(self, work: Callable[[], T]) -> T:
        """Returns `work()`. After a failure it remakes all envs and workers, and tries again."""
        has_failed = False
        while True:
            try:
                if has_failed:
                    self._remake_envs(self._next_seed(1 + self._restarts_left))
                return work()
            except (EnvError, WorkerError) as error:
                if not self._restarts_left or isinstance(error, OutOfRestarts):
                    if self.settings.restarts:
                        error.args = (f"{error} (after {self.settings.restarts} restarts, the most allowed)",)
                    raise
                self._restarts_left, has_failed = self._restarts_left - 1, True
                self._failures.append(str(error))

    def _collect_with_restarts(self, agent: Agent, stop: Stop | None) -> Batch:
        """A group restarts a single failed env by itself. That only counts against the restarts here."""
        batch = self._with_restarts(lambda: self._collect(agent, stop))
        self._restarts_left -= len(batch.failures)
        if self._restarts_left < 0:
            raise EnvError(
                f"{batch.failures[-1]} (after {self.settings.restarts} restarts, the most allowed)"
            )
        batch.failures[:0], self._failures = self._failures, []
        return batch

    def _allocate(self, spec: EnvSpec, shared: bool) -> None:
        self.spec, self._step_example = spec, step_example(spec)
        if self._runs_ahead:
            # Batches will lag behind the weights, so the algo needs the behaviour log-probabilities.
            self._step_example["log_prob"] = np.float32(0)
        self._buffers = allocate_buffers(
            spec, self._step_example, self.horizon, self.n_envs, self._n_buffers, shared
        )

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("This sampler is closed, by close() or after an error. Make a new one.")

    def _check(self, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"collect takes an agent, not {agent!r}")
        if agent.spec is not self._checked_spec:
            if isinstance(agent, NetworkAgent) and agent.pick and not agent.misfit(self.spec):
                agent.resize(agent.sizes().of_spec(self.spec))  # as at a curriculum's next stage
            if difference := agent.spec.difference(self.spec):
                raise UsageError(f"The agent was built for another env: in {self.source.name}, {difference}.")
            if agent.state_size and self.spec.game and self.spec.game != agent.spec.game:
                raise UsageError("A recurrent agent must be built from the spec of the game that it plays.")
            self._checked_spec = agent.spec

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        # Envs that were interrupted halfway through a row no longer match the buffer.
        try:
            yield
        except BaseException:
            self.close()
            raise


def _latched(stop: Stop) -> Stop:
    """Wraps `stop` so that it stays true once it is true. Then paused rows occur only at a batch's end."""
    stopped = False

    def latched() -> bool:
        nonlocal stopped
        return (stopped := stopped or bool(stop()))

    return latched
