"""The seam between the runner and the number of processes that learn.

The runner and its parts drive a `Learner`. Under torchrun that is a `DistributedLearner`: the first rank
runs the runner's code, and each call that it makes on the learner runs on every rank.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from torch import Tensor

from rlkit import distributed
from rlkit.adapters.heartbeat import Stop
from rlkit.algos import Algo
from rlkit.buffers import Batch
from rlkit.buffers.arrays import placed_like, to_host
from rlkit.buffers.episodes import side_by_side
from rlkit.errors import WorkerError, describe
from rlkit.runners.callbacks import Callbacks
from rlkit.runners.stopping import Stopper
from rlkit.samplers import Sampler

P = ParamSpec("P")
T = TypeVar("T")


class Learner:
    """A sampler, and the algo that learns from its batches."""

    n_ranks = 1
    stop_reason: str | None = None
    """Set if the run must end for a reason that the `Stopper` cannot see."""

    def __init__(self, sampler: Sampler, algo: Algo) -> None:
        self.sampler, self.algo, self.callbacks = sampler, algo, Callbacks()

    @property
    def steps(self) -> int:
        """The env steps of the whole run."""
        return self.sampler.steps

    def drive(self, work: Callable[[], T], stopper: Stopper | None = None) -> T:
        """Returns `work()`, which may call the methods below."""
        self.stop_reason = None
        return work()

    def collect(self, stop: Stop | None) -> Batch:
        return self.sampler.collect(self.algo.agent, stop=stop)

    def update(self, batch: Batch) -> dict[str, float]:
        return self.algo.update(batch)

    def run_callbacks(self, batch: Batch, row: Mapping[str, float]) -> dict[str, float]:
        """Returns the columns that they add."""
        return self.callbacks.columns(batch, row)

    def load_callbacks(self, state: Mapping[str, object]) -> None:
        self.callbacks.load_state_dict(state)

    def override_env_args(self, env_args: Mapping[str, object]) -> None:
        self.sampler.override_env_args(env_args)

    def set_opponents(self, players: Mapping[str, object], odds: Mapping[str, float] | None) -> None:
        self.sampler.set_opponents(players, odds)

    def sampler_state(self) -> dict[str, Any]:
        return self.sampler.state_dict()

    def load_sampler(self, state: Mapping[str, Any]) -> int:
        """Returns the number of envs that could not be replayed."""
        return len(self.sampler.load_state_dict(state))

    def load_algo(self, state: dict[str, Any]) -> None:
        self.algo.load_state_dict(state)


def _on_every_rank(
    method: Callable[Concatenate["DistributedLearner", P], T],
) -> Callable[Concatenate["DistributedLearner", P], T]:
    """Called on the first rank, it has the others call the same method with the same arguments."""

    @functools.wraps(method)
    def call(learner: "DistributedLearner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        learner.is_in_step = False
        if distributed.rank() == 0:
            distributed.broadcast((method.__name__, args))
        result = method(learner, *args, **kwargs)
        learner.is_in_step = True
        return result

    return call


class DistributedLearner(Learner):
    """The algos keep their weights equal by themselves, so this only carries calls and counts."""

    def __init__(self, sampler: Sampler, algo: Algo) -> None:
        super().__init__(sampler, algo)
        self.n_ranks, self._steps = distributed.world_size(), sampler.steps
        self.is_in_step = True
        """False after a call has failed. The other ranks may then be anywhere, so asking could hang."""

    @property
    def steps(self) -> int:
        return self._steps

    def drive(self, work: Callable[[], T], stopper: Stopper | None = None) -> T:
        """Only the first rank runs `work`. The others serve its calls, and then get its result."""
        self._stopper, self.stop_reason = stopper, None
        if distributed.rank() > 0:
            return self._follow()  # type: ignore[no-any-return]
        try:
            result = work()
        except BaseException as error:
            theirs = WorkerError(f"The first rank failed: {describe(error)}")
            self._release(theirs if isinstance(error, Exception) else error)
            raise
        self._release(result)
        return result

    def collect(self, stop: Stop | None) -> Batch:
        """A batch with the valid steps and the episodes of all ranks, for statistics only."""
        return self._collect()

    def update(self, batch: Batch) -> dict[str, float]:
        return self._update()

    def run_callbacks(self, batch: Batch, row: Mapping[str, float]) -> dict[str, float]:
        return self._run_callbacks(row) if self.callbacks else {}

    def sampler_state(self) -> dict[str, Any]:
        first, *others = self._sampler_states() if self.is_in_step else [self.sampler.state_dict()]
        return {**first, "steps": self._steps, "own_steps": first["steps"], "other_ranks": others}

    @_on_every_rank
    def override_env_args(self, env_args: Mapping[str, object]) -> None:
        super().override_env_args(env_args)

    @_on_every_rank
    def set_opponents(self, players: Mapping[str, object], odds: Mapping[str, float] | None) -> None:
        super().set_opponents(players, odds)

    @_on_every_rank
    def load_sampler(self, state: Mapping[str, Any]) -> int:
        self._steps, rank = state["steps"], distributed.rank()
        saved = [{**state, "steps": state.get("own_steps", state["steps"])}, *state.get("other_ranks", ())]
        for_a_new_rank = {
            key: state[key] for key in ("steps", "seed", "overrides", "attributes") if key in state
        }
        n_restarted = super().load_sampler(saved[rank] if rank < len(saved) else for_a_new_rank)
        return sum(distributed.all_gather(n_restarted))

    @_on_every_rank
    def load_callbacks(self, state: Mapping[str, object]) -> None:
        super().load_callbacks(state)

    @_on_every_rank
    def load_algo(self, state: dict[str, Any]) -> None:
        distributed.broadcast_module(self.algo.agent)
        super().load_algo(state)

    @_on_every_rank
    def _collect(self) -> Batch:
        """Each rank stops by its own `Stopper`, and a signal to any of them ends the run."""
        assert self._stopper
        self._own_batch = batch = super().collect(self._stopper.at_once)
        own = *to_host([batch.valid]), batch.episodes, batch.failures, self._stopper.signal_name
        valid, episodes, failures, signals = zip(*distributed.all_gather(own), strict=True)
        pooled = replace(
            batch,
            valid=placed_like(np.hstack(valid), batch.valid),
            episodes=side_by_side(episodes, self.sampler.n_envs),
            failures=[failure for each in failures for failure in each],
        )
        pooled.note_boundaries(batch.boundaries)
        if isinstance(pooled.valid, Tensor):
            pooled.note_steps(sum(int(np.count_nonzero(each)) for each in valid))
        self._steps += pooled.steps
        self.stop_reason = "signal to another rank" if any(signals) else None
        return pooled

    @_on_every_rank
    def _update(self) -> dict[str, float]:
        return super().update(self._own_batch)

    @_on_every_rank
    def _run_callbacks(self, row: Mapping[str, float]) -> dict[str, float]:
        """Each rank's callbacks see its own batch and sampler. A column is the mean over the ranks."""
        own = super().run_callbacks(self._own_batch, row)
        columns, reasons = zip(*distributed.all_gather((own, self.stop_reason)), strict=True)
        self.stop_reason = next(filter(None, reasons), None)
        keys = dict.fromkeys(key for each in columns for key in each)
        return {key: float(np.mean([each[key] for each in columns if key in each])) for key in keys}

    @_on_every_rank
    def _sampler_states(self) -> list[dict[str, Any]]:
        return distributed.all_gather(self.sampler.state_dict())

    def _release(self, outcome: object) -> None:
        if self.is_in_step:
            distributed.broadcast((None, outcome))

    def _follow(self) -> Any:
        while True:
            method, payload = distributed.broadcast(None)
            if method is None:
                break
            getattr(self, method)(*payload)
        if isinstance(payload, BaseException):
            raise payload
        return payload


class CallbackStates:
    """The callbacks as a part of a checkpoint. The first rank's states are saved, and all ranks load them."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def state_dict(self) -> dict[str, object]:
        return self._learner.callbacks.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._learner.load_callbacks(state)


def learner_for(sampler: Sampler, algo: Algo) -> Learner:
    return (DistributedLearner if distributed.world_size() > 1 else Learner)(sampler, algo)
