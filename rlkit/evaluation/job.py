"""Plays a policy's episodes in this process or a worker, batched where that changes no result."""

import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch

from rlkit import seeding
from rlkit.adapters import EnvSource
from rlkit.adapters.heartbeat import Heartbeat
from rlkit.buffers import Tree
from rlkit.errors import RlkitError
from rlkit.evaluation.env_pool import EnvCache, EnvPool
from rlkit.evaluation.episodes import Case, EpisodeLoop, Hooks, Outcome, Played, Slot
from rlkit.evaluation.games import opponents_for
from rlkit.evaluation.players import AnyPolicy, BatchPlayer, Player, SinglePlayer, cheap_batch_size
from rlkit.evaluation.policy import Policy
from rlkit.evaluation.step_limits import StepLimit
from rlkit.system.resources import Footprint
from rlkit.system.working_folder import WorkingFolder
from rlkit.workers.worker import Worker

# Copies of an env are trusted only after two of them reproduce at least this much play on the first env.
_TRIAL_EPISODES, _TRIAL_STEPS = 2, 200


@dataclass(frozen=True)
class EvaluationJob:
    """A policy, and the cases and settings to evaluate it with."""

    policy: AnyPolicy
    cases: Sequence[Case]
    stochastic: bool
    step_limit: StepLimit
    n_envs: int | None
    opponent: object = None

    def play(
        self,
        source: EnvSource,
        indices: range,
        heartbeat: Heartbeat,
        hooks: Hooks,
        cache: EnvCache | None = None,
    ) -> list[Outcome]:
        """Returns the outcomes of the cases at `indices`, or of only the first few if `stop` interrupts."""
        seed, folder = self.cases[indices[0]].seed, WorkingFolder()
        with folder.active(), closing(EnvPool(source, seed, heartbeat, cache)) as pool:
            if opponents := opponents_for(pool.slots[0].env, self.policy, self.opponent, self.stochastic):
                source.opponents = opponents
            limit, player = self.step_limit.for_env(pool.slots[0].env), self._make_player(folder)
            loop = EpisodeLoop(source, self.cases, player, limit, heartbeat, hooks, folder)
            may_batch = player.batch_size > 1 and not hooks.on_step
            played: dict[int, Played] = {}
            if may_batch and self.n_envs:
                for _ in range(1, min(player.batch_size, len(indices))):
                    pool.add()
                played, may_batch = _play_batched(loop, indices, pool.slots), False
            outcomes: list[Outcome] = []
            for n_done, index in enumerate(indices, 1):
                # A case that was not played in a batch is played alone on the first env.
                if index not in played and not loop.is_stopped:
                    with seeding.GlobalStreams(self.cases[index].seed).active():
                        used_global_rng = _watch_global_generators() if may_batch else None
                        played |= loop.play([index], pool.slots[:1])
                        may_batch = used_global_rng is not None and not used_global_rng()
                if index not in played:
                    break
                outcomes.append(played[index].outcome)
                if outcomes[-1].is_cut and hooks.on_cut:
                    folder.outside(hooks.on_cut)(limit)
                if may_batch and n_done >= _TRIAL_EPISODES and loop.work.steps >= _TRIAL_STEPS:
                    may_batch = False
                    if not folder.has_moved():
                        played |= _try_batched(loop, pool, played, indices[n_done:], player.batch_size)
        return outcomes

    def _make_player(self, folder: WorkingFolder) -> Player:
        policy = self.policy
        if not (isinstance(policy, Policy) and policy.acts_as_its_agent):
            return SinglePlayer(policy, self.stochastic, folder)
        # The default number of envs depends on timing. A fixed, padded batch keeps that out of the results.
        batch_size = min(self.n_envs, len(self.cases)) if self.n_envs else cheap_batch_size(policy.agent)
        if getattr(policy.agent, "pick", None) and any(case.options for case in self.cases):
            batch_size = 1  # options may give each episode its own number of candidates
        return BatchPlayer(policy.agent, batch_size, pads=not self.n_envs, stochastic=self.stochastic)


def _try_batched(
    loop: EpisodeLoop, pool: EnvPool, reference: dict[int, Played], remaining: range, max_envs: int
) -> dict[int, Played]:
    """Plays `remaining` on as many envs as save time, if two copies reproduce the `reference` episodes.

    Otherwise it returns no results, as when the env ignores its seed, remembers earlier episodes or shares
    state with its copies. The first env is left out of the trial, so that the trial cannot affect it.
    """
    work = replace(loop.work)
    is_worth_a_trial = len(remaining) >= 2 * len(reference) and pool.best_size(work, len(remaining)) >= 3
    if not (is_worth_a_trial and pool.are_self_contained()):
        return {}
    before = Footprint.now().memory
    if not (pool.try_to_add() and pool.try_to_add()):
        return {}
    try:
        if _play_batched(loop, list(reference), pool.slots[1:]) != reference:
            return {}
    except RlkitError:
        return {}
    pool.grow(max_envs, work, len(remaining), bytes_per_env=(Footprint.now().memory - before) / 2)
    return _play_batched(loop, remaining, pool.slots)


def _play_batched(loop: EpisodeLoop, indices: Sequence[int], slots: Sequence[Slot]) -> dict[int, Played]:
    """Stops once anything uses a global random generator, because each episode needs its own seeded state."""
    with seeding.GlobalStreams(0).active():
        return loop.play(indices, slots, should_abort=_watch_global_generators())


def _watch_global_generators() -> Callable[[], bool]:
    """Returns a function that tells whether a global random generator has changed since this call."""

    def state() -> object:
        _, key, *position = np.random.get_state()
        return random.getstate(), np.asarray(key).tobytes(), position, torch.get_rng_state().numpy().tobytes()

    before = state()
    return lambda: state() != before


class EvaluationWorker(Worker):
    """Plays the cases at `indices`. Its envs are closed when `play` returns."""

    def __init__(self, indices: range) -> None:
        self._indices = indices

    def __str__(self) -> str:
        return "an evaluation worker"

    def load_job(self, shared: Tree) -> None:
        self._job: EvaluationJob = pickle.loads(shared.pickle.data)

    def play(self) -> list[Outcome]:
        return self._job.play(self.source, self._indices, self.heartbeat, Hooks(self.stop))
