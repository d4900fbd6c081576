"""Sampling from a torch vector env, with all data staying on the device."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from rlkit import seeding
from rlkit.adapters.attributes import Request
from rlkit.adapters.game_group import NewOpponents
from rlkit.adapters.group import naming_the_env
from rlkit.adapters.heartbeat import Phase, Stop, WatchedHeartbeat, close_seconds
from rlkit.adapters.source import EnvLike
from rlkit.adapters.tensor_group import TensorGroup
from rlkit.agents import Agent, NetworkAgent
from rlkit.buffers import Batch
from rlkit.errors import UsageError, describe, warn
from rlkit.samplers.base import Sampler
from rlkit.samplers.device_collector import DeviceCollector
from rlkit.samplers.settings import SamplerSettings
from rlkit.system.devices import auto_device, resolve_device
from rlkit.system.working_folder import WorkingFolder

# The horizon for evaluation is short, because an evaluation can end only between batches.
_LENT_HORIZON = 16


class DeviceSampler(Sampler):
    """Steps one vector env whose values are tensors. The fields of its batches are tensors too.

    Args:
        env: an id, or a function `make_env(num_envs, device)` that makes such a vector env.
        device: where the env and the batches are. The agent must be there too. "auto" picks any GPU.
        settings: see `Sampler`. In this mode, `overlap` needs a pure env on the CPU.
    """

    mode = "device"

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = SamplerSettings.n_envs,
        horizon: int = SamplerSettings.horizon,
        *,
        device: str | torch.device = "cpu",
        **settings: object,
    ) -> None:
        wanted = auto_device(worth_a_gpu=True)[0] if device == "auto" else resolve_device(device)
        self.device = torch.empty(0, device=wanted).device  # adds the index, to match `Tensor.device`
        super().__init__(env, n_envs, horizon, **settings)

    @contextmanager
    def lent(self, seed: int, greedy: bool = True) -> Iterator[DeviceCollector]:
        """Lend the env for evaluation, because a simulator may not allow a second instance.

        Yields a collector that starts new episodes. Afterwards a pure env continues where training left
        off, and any other env starts new episodes again.
        """
        self._require_open()
        with self._closing_on_error():
            self._reset(seed)
            # The collector is cached, so that its captured graph is reused.
            if greedy not in self._lent:
                self._lent[greedy] = self._new_collector(seed, min(self.horizon, _LENT_HORIZON), greedy)
            self._lent[greedy].restart(seed)
            yield self._lent[greedy]
            if not self._collector.group.is_pure:
                self._start_episodes(self._next_seed(0))

    def _start(self, seed: int) -> None:
        self._heartbeat, self._folder, self._env = WatchedHeartbeat(), WorkingFolder(), None
        self._executor = ThreadPoolExecutor(1, "rlkit sampler") if self.settings.overlap else None
        self._lent: dict[bool, DeviceCollector] = {}
        self._global_streams = seeding.GlobalStreams(seed, device=self.device)
        with self._calling_envs(), naming_the_env(self._making, self._heartbeat):
            self._heartbeat.enter(0, Phase.CONSTRUCTOR)
            env_seed = seeding.env_seed(seed)
            self._env = self._making.make(self.n_envs, env_seed, self.device)
            self._heartbeat.enter(0, Phase.RESET)
            self._group = TensorGroup(self._making, self._env, self.n_envs, self.device, seed)
        self.spec, self.may_probe = self._group.spec, self._group.is_pure
        if self.settings.overlap and not (self._group.is_pure and self.device.type == "cpu"):
            raise UsageError(
                "In device mode, overlap is for an env with a pure step on the CPU. Leave it out."
            )
        if self.spec.game and (self.spec.duration_key or self.spec.step_info):
            raise UsageError("In device mode, a game keeps no durations or step_info_keys. Leave them out.")
        self._collector = self._new_collector(seed, self.n_rows, executor=self._executor)

    def _new_collector(
        self, seed: int, horizon: int, greedy: bool = False, executor: Executor | None = None
    ) -> DeviceCollector:
        # A pure step needs no guards: it uses no global random generator, opens no files and cannot hang.
        context = nullcontext if self._group.is_pure else self._calling_envs
        return DeviceCollector(self._group, horizon, seed, self._heartbeat, context, greedy, executor)

    def _reset(self, seed: int) -> None:
        with self._calling_envs(), naming_the_env(self._making, self._heartbeat):
            self._heartbeat.enter(0, Phase.RESET)
            self._group.reset(seed)

    def _start_episodes(self, seed: int) -> None:
        self._reset(seed)
        self._collector.restart(seed)

    def _check(self, agent: Agent) -> None:
        super()._check(agent)
        if not isinstance(agent, NetworkAgent):
            raise UsageError(
                f"Device mode needs one of rlkit's agents or a subclass, not {type(agent).__name__}."
            )
        if agent.state_size and self.spec.game:
            raise UsageError("In device mode, a game needs an agent without a memory. Choose another mode.")
        if agent.device != self.device:
            raise UsageError(
                f"The agent is on {agent.device}, and the sampler on {self.device}. Give both the same "
                "device, as in ActorCriticAgent(sampler.spec, device=sampler.device)."
            )

    def _collect(self, agent: Any, stop: Stop | None) -> Batch:
        # Only an env that is not pure is stepped in its own working folder.
        return self._collector.collect(
            agent, self._folder.outside(stop) if stop and not self._group.is_pure else stop
        )

    def _call_components(self, method: str, *args: Any) -> list[object]:
        if method == "load_state_dict":
            return [self._load(*args)]
        return [{"device": self._collector.state_dict(), **self._env_states()}]

    def _turns_of(self, batch: Batch) -> tuple[Batch, Any, Any]:
        assert self._collector.turns
        return *self._collector.turns.arrivals(batch), batch.valid

    def _access(self, request: Request | NewOpponents) -> dict[int, list[object]]:
        if isinstance(request, NewOpponents):
            if request.opponents.players:
                raise UsageError(
                    "In device mode the policy plays every seat. For opponents, choose another mode."
                )
            return {}
        with self._between_batches(request.name):
            results = request.on(self._env, self.n_envs)
            if request.may_change_the_env:
                self._collector.take_changes()
        return {0: results}

    def _env_states(self) -> dict[str, object]:
        with self._between_batches("state_dict"):
            return self._group.env_state.save()

    @contextmanager
    def _between_batches(self, name: str) -> Iterator[None]:
        self._collector.wait()
        with self._calling_envs(), naming_the_env(self._making, self._heartbeat, name):
            self._heartbeat.enter(0, Phase.CALL)
            yield

    def _load(self, state: Mapping[str, Any], seed: int) -> list[int]:
        with self._between_batches("load_state_dict"):
            self._group.prepare(state)
        if self._collector.load_state_dict(state.get("device", {})):
            return []
        self._global_streams = seeding.GlobalStreams(seed, device=self.device)
        self._start_episodes(seed)
        return list(range(self.n_envs))

    def _shut_down(self) -> None:
        env, self._env = self._env, None
        if self._executor:
            self._executor.shutdown()
        vars(self).pop("_collector", None)  # free its buffers before the memory check of a restart
        self._lent = {}
        if env is not None:
            with self._calling_envs(close_seconds(self.settings.timeout)):
                self._heartbeat.enter(0, Phase.CLOSE)
                try:
                    env.close()
                except Exception as error:  # raising would hide the error that caused the shutdown
                    warn(f"{self.source.name} failed in close: {describe(error)}")

    @contextmanager
    def _calling_envs(self, timeout: float | None = None) -> Iterator[None]:
        with (
            self._folder.active(),
            self._global_streams.active(),
            self._heartbeat.timed(timeout or self.settings.timeout),
        ):
            yield
