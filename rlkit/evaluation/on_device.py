"""Evaluation on a device sampler's vector env, with one episode per sub-env in parallel."""

import copy
import inspect
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlkit import seeding
from rlkit.adapters import EnvSource, EnvSpec
from rlkit.adapters.conversion import device_of
from rlkit.adapters.group import naming_the_env
from rlkit.adapters.heartbeat import Phase, WatchedHeartbeat
from rlkit.adapters.registry import env_maker
from rlkit.agents import Agent, NetworkAgent
from rlkit.agents.network_agent import policy_spec
from rlkit.buffers import Array, Batch
from rlkit.buffers.arrays import to_host
from rlkit.buffers.episodes import column
from rlkit.errors import UsageError
from rlkit.evaluation import metrics
from rlkit.evaluation.episodes import Hooks, Outcome
from rlkit.evaluation.step_limits import StepLimit
from rlkit.samplers import DeviceSampler
from rlkit.samplers.device_collector import DeviceCollector


def sampler_for(source: EnvSource, n_envs: int, seed: int, timeout: float) -> DeviceSampler | None:
    """Returns a sampler for a new instance of the env, on that env's device, or None for a non-torch env."""
    make = (
        env_maker(source.env, source.settings.env_args, source.settings.vectorized)
        if isinstance(source.env, str)
        else source.env
    )
    if not {"num_envs", "device"} <= inspect.signature(make).parameters.keys():
        return None
    heartbeat = WatchedHeartbeat()
    with seeding.GlobalStreams(0).active(), heartbeat.timed(timeout), naming_the_env(source, heartbeat):
        heartbeat.enter(0, Phase.CONSTRUCTOR)
        env = source.make(n_envs, seed)
        with ExitStack() as stack:
            stack.callback(env.close)
            heartbeat.enter(0, Phase.RESET)
            if not (isinstance(env, VectorEnv) and (device := device_of(env.reset()[0]))):
                return None
            stack.pop_all()

    def made(num_envs: int) -> Any:
        return env

    made.__name__ = source.name
    options: dict[str, Any] = {
        "masks": source.settings.masks,
        "mask_key": source.settings.mask_key if source.settings.masks else None,
    }
    return DeviceSampler(made, env.num_envs, 16, device=device, seed=seed, timeout=timeout, **options)


def play_on_device(
    agent: Agent,
    sampler: DeviceSampler,
    episodes: int,
    seed: int,
    stochastic: bool,
    step_limit: StepLimit,
    hooks: Hooks,
) -> list[Outcome]:
    """Play `episodes` in rounds. Each round resets the vector env and keeps each sub-env's first episode.

    Short episodes finish first and would bias the mean, so a round waits for all of its episodes.
    """
    if not isinstance(agent, NetworkAgent):
        raise UsageError(
            f"Only rlkit's own agents play a tensor env side by side, not {type(agent).__name__}."
        )
    if agent.pick and (sizes := agent.sizes().of_spec(sampler.spec)) != agent.sizes().current:
        agent = agent.resized(sizes)
    # The env may have all of the critic-only observation keys, or none of them.
    if (difference := agent.spec.difference(sampler.spec)) and not _fits_policy(agent, sampler.spec):
        raise UsageError(f"The policy was trained on another kind of env: here, {difference}.")
    if agent.device != sampler.device:
        agent = copy.deepcopy(agent).to(sampler.device)
    outcomes: list[Outcome] = []
    for number in range(math.ceil(episodes / sampler.n_envs)):
        (round_seed,) = seeding.derive_seeds(seed, seeding.Stream.EVALUATION, number)
        with sampler.lent(round_seed, greedy=not stochastic) as collector:
            limit = step_limit.for_env(collector.group.env)
            first = _FirstEpisodes(collector, min(sampler.n_envs, episodes - len(outcomes)), limit)
            while first.is_playing.any() and not (hooks.stop and hooks.stop()):
                first.add(collector.collect(agent, hooks.stop))
        if first.is_playing.any():
            break
        outcomes += [first.outcomes[env] for env in range(len(first.is_playing))]
    for outcome in outcomes:
        if outcome.is_cut and hooks.on_cut:
            hooks.on_cut(outcome.length)
    return outcomes


def _fits_policy(agent: Agent, spec: EnvSpec) -> bool:
    return not replace(policy_spec(agent), ignored_keys=()).difference(spec)


class _FirstEpisodes:
    """Tracks the first episode in each of the first `count` envs of a collector that has just been reset."""

    def __init__(self, collector: DeviceCollector, count: int, limit: int) -> None:
        self._count, self._limit = count, limit
        # An episode cut at the step limit needs what a batch omits: each step's info and unscaled reward.
        self._results, self._info_dtypes = collector.results, collector.group.reader.info_dtypes
        self.outcomes: dict[int, Outcome] = {}
        self.is_playing = np.ones(count, bool)
        self._steps = np.zeros(count, np.int64)
        self._total, self._total_at_half = np.zeros((2, count))

    def add(self, batch: Batch) -> None:
        self._record_ended(batch)
        fields = batch.valid, self._results.get(("own reward",), batch.reward)
        valid, reward = to_host([field[:, : self._count] for field in fields])
        steps = self._steps + valid.cumsum(0)
        self._total += reward.sum(0, np.float64, where=valid & (steps <= self._limit))
        self._total_at_half += reward.sum(0, np.float64, where=valid & (steps <= self._limit // 2))
        self._steps = steps[-1]
        if len(envs := np.flatnonzero(self.is_playing & (self._steps >= self._limit))):
            self._cut(envs, (steps[:, envs] >= self._limit).argmax(0))

    def _record_ended(self, batch: Batch) -> None:
        envs, indices = np.unique(column(batch.episodes, "env"), return_index=True)
        indices = indices[np.isin(envs, np.flatnonzero(self.is_playing))]
        for episode in (batch.episodes[index] for index in indices.tolist()):
            if episode.length <= self._limit:
                info = metrics.numbers_in(episode.info)
                self._end(episode.env, Outcome(episode.total_reward, episode.length, info, False, False))

    def _cut(self, envs: Array, rows: Array) -> None:
        keys = [key[1] for key in self._results if key[0] == "info"]
        columns = to_host([self._results["info", key][rows, envs] for key in keys])
        dtypes = [self._info_dtypes[key] for key in keys]
        kinds = [bool if each == torch.bool else float if each.is_floating_point else int for each in dtypes]
        for i, env in enumerate(envs.tolist()):
            entries = zip(keys, kinds, columns, strict=True)
            info = {key: kind(values[i]) for key, kind, values in entries if math.isfinite(values[i])}
            total = float(self._total[env])
            self._end(env, Outcome(total, self._limit, info, True, bool(total <= self._total_at_half[env])))

    def _end(self, env: int, outcome: Outcome) -> None:
        self.outcomes[env], self.is_playing[env] = outcome, False
