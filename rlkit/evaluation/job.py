"""A policy's episodes, side by side where that changes no result. In this process, or as a worker's role."""

import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlkit import seeding
from rlkit.adapters import EnvSource
from rlkit.adapters.heartbeat import Heartbeat
from rlkit.buffers import Tree
from rlkit.errors import RlkitError
from rlkit.evaluation.env_pool import EnvCache, EnvPool
from rlkit.evaluation.episodes import Case, EpisodeLoop, Hooks, Outcome, Played, Slot
from rlkit.evaluation.players import AnyPolicy, BatchPlayer, Player, SinglePlayer, cheap_batch_size
from rlkit.evaluation.policy import Policy
from rlkit.evaluation.step_limits import StepLimit
from rlkit.system.resources import Footprint
from rlkit.system.working_folder import WorkingFolder
from rlkit.workers.worker import Worker

# So much is played on the first env alone, and then again on two copies, before copies are trusted.
_TRIAL_EPISODES, _TRIAL_STEPS = 2, 200


@dataclass(frozen=True)
class EvaluationJob:
    """A policy, and the terms that it plays on."""

    policy: AnyPolicy
    cases: Sequence[Case]
    stochastic: bool
    step_limit: StepLimit
    n_envs: int | None

    def play(
        self,
        source: EnvSource,
        indices: range,
        heartbeat: Heartbeat,
        hooks: Hooks,
        kept: EnvCache | None = None,
    ) -> list[Outcome]:
        """The outcomes of these cases, or of the first few if `stop` ends it."""
        seed, folder = self.cases[indices[0]].seed, WorkingFolder()
        with folder.active(), closing(EnvPool(source, seed, heartbeat, kept)) as copies:
            limit, player = self.step_limit.for_env(copies.slots[0].env), self._player(folder)
            loop = EpisodeLoop(source, self.cases, player, limit, heartbeat, hooks, folder)
            may_widen = player.rows > 1 and not hooks.on_step
            played: dict[int, Played] = {}
            if may_widen and self.n_envs:
                for _ in range(1, min(player.rows, len(indices))):
                    copies.add()
                played, may_widen = _side_by_side(loop, indices, copies.slots), False
            outcomes: list[Outcome] = []
            for done, index in enumerate(indices, 1):
                # Whatever has not been played side by side, for whatever reason, is played alone.
                if index not in played and not loop.is_stopped:
                    with seeding.GlobalStreams(self.cases[index].seed).active():
                        has_drawn = _watch_global_generators() if may_widen else None
                        played |= loop.play([index], copies.slots[:1])
                        may_widen = has_drawn is not None and not has_drawn()
                if index not in played:
                    break
                outcomes.append(played[index].outcome)
                if outcomes[-1].is_cut and hooks.on_cut:
                    folder.outside(hooks.on_cut)(limit)
                if may_widen and done >= _TRIAL_EPISODES and loop.work.steps >= _TRIAL_STEPS:
                    may_widen = False
                    if not folder.has_moved():
                        played |= _widened(loop, copies, played, indices[done:], player.rows)
        return outcomes

    def _player(self, folder: WorkingFolder) -> Player:
        policy = self.policy
        if not (isinstance(policy, Policy) and policy.acts_as_its_agent):
            return SinglePlayer(policy, self.stochastic, folder)
        # Unless it is given, the number of envs follows the clock, which must not reach the results.
        rows = min(self.n_envs, len(self.cases)) if self.n_envs else cheap_batch_size(policy.agent)
        return BatchPlayer(policy.agent, rows, pads=not self.n_envs, stochastic=self.stochastic)


def _widened(
    loop: EpisodeLoop, copies: EnvPool, known: dict[int, Played], rest: range, most: int
) -> dict[int, Played]:
    """`rest`, on as many envs as pay. Nothing, unless two copies can repeat the `known` episodes.

    They cannot if the env ignores its seed, remembers earlier episodes or shares state with its copies.
    The first env takes no part in the trial, so that it can then go on as if there had been none.
    """
    work = replace(loop.work)
    is_worth_a_trial = len(rest) >= 2 * len(known) and copies.worth_having(work, len(rest)) >= 3
    if not (is_worth_a_trial and copies.are_self_contained()):
        return {}
    before = Footprint.now().memory
    if not (copies.try_to_add() and copies.try_to_add()):
        return {}
    try:
        if _side_by_side(loop, list(known), copies.slots[1:]) != known:
            return {}
    except RlkitError:
        return {}
    copies.grow(most, work, len(rest), bytes_each=(Footprint.now().memory - before) / 2)
    return _side_by_side(loop, rest, copies.slots)


def _side_by_side(loop: EpisodeLoop, indices: Sequence[int], slots: Sequence[Slot]) -> dict[int, Played]:
    """Until anything draws from a global generator. Each episode is owed a state of its own for those."""
    with seeding.GlobalStreams(0).active():
        return loop.play(indices, slots, is_spoilt=_watch_global_generators())


def _watch_global_generators() -> Callable[[], bool]:
    """A function that says whether anything has drawn from them, or seeded them, since this call."""

    def state() -> Any:
        _, key, *place = np.random.get_state()
        return random.getstate(), np.asarray(key).tobytes(), place, torch.get_rng_state().numpy().tobytes()

    before = state()
    return lambda: bool(state() != before)


class EvaluationWorker(Worker):
    """Plays the cases at `indices`. Its envs are closed as `play` ends."""

    def __init__(self, indices: range) -> None:
        self._indices = indices

    def __str__(self) -> str:
        return "an evaluation worker"

    def load_job(self, shared: Tree) -> None:
        self._job: EvaluationJob = pickle.loads(shared.pickle.data)

    def play(self) -> list[Outcome]:
        return self._job.play(self.source, self._indices, self.heartbeat, Hooks(self.stop))
