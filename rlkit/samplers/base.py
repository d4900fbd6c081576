"""What all samplers share: their settings, their buffer, and the batch that they deliver."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypedDict

import numpy as np

from rlkit import checks, seeding
from rlkit.adapters import EnvSource, EnvSpec
from rlkit.adapters.group import row_example
from rlkit.adapters.source import EnvLike
from rlkit.agents import Agent
from rlkit.buffers import Batch, Tree, allocate, pin
from rlkit.errors import UsageError
from rlkit.samplers.chooser import Stop
from rlkit.samplers.collector import Report

# What an algo works out for each row: values, advantages, targets, log-probabilities and indices.
_LEARNER_BYTES_A_ROW = 64


class SamplerOptions(TypedDict, total=False):
    """The keywords of `Sampler`, for subclasses that add some of their own."""

    seed: int | None
    env_args: Mapping[str, Any] | None
    masks: bool
    mask_key: str | None
    vectorized: bool
    timeout: float


class Sampler(ABC):
    """Steps `n_envs` envs for `horizon` rows a batch.

    Args:
        env: an id for `gymnasium.make`, or a function that makes a new env. One that makes
            a vector env takes the keyword `num_envs`.
        seed: of the envs and of the action noise. Drawn if left out, and kept as `self.seed`.
        env_args: keywords for making each env.
        masks: false ignores the env's action masks.
        mask_key: the key of the mask in the observation or info, if it is not "action_mask".
        vectorized: make an id's own vector env, where it has both kinds.
        timeout: the seconds that one call of an env may take before it counts as stuck.
    """

    mode: ClassVar[str]
    spec: EnvSpec
    workers: int | None = None
    inference: str | None = None
    _n_buffers = 1

    def __init__(
        self,
        env: EnvLike,
        n_envs: int = 8,
        horizon: int = 128,
        *,
        seed: int | None = None,
        env_args: Mapping[str, Any] | None = None,
        masks: bool = True,
        mask_key: str | None = None,
        vectorized: bool = False,
        timeout: float = 300.0,
    ) -> None:
        self.n_envs, self.horizon = checks.count("n_envs", n_envs), checks.count("horizon", horizon)
        self.seed = seeding.resolve_seed(seed)
        self.timeout = checks.limit("timeout", timeout)
        self.source = EnvSource(env, env_args, masks, mask_key, vectorized)
        self.steps = 0
        """The real env steps delivered so far."""
        self._closed = False
        self._checked_spec: EnvSpec | None = None
        with self._closing_on_error():
            self._start()

    def collect(self, agent: Agent, stop: Stop | None = None) -> Batch:
        """Publish `agent`'s weights, and give a batch that is yours until the next call.

        Once `stop()` is true the remaining rows are left invalid, and the next batch goes on from there.
        """
        if self._closed:
            raise UsageError("This sampler is closed, by close() or after an error. Make a new one.")
        self._check(agent)
        with self._closing_on_error():
            batch = self._collect(agent, stop)
        if agent.device.type == "cuda":
            pin(self._buffers[0])
        self.steps += batch.steps
        return batch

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
    def _start(self) -> None:
        """Find the spec, call `_allocate`, and make the envs."""

    @abstractmethod
    def _collect(self, agent: Agent, stop: Stop | None) -> Batch: ...

    @abstractmethod
    def _shut_down(self) -> None: ...

    def _allocate(self, spec: EnvSpec, shared: bool) -> None:
        self.spec = spec
        example = row_example(spec)
        if self._n_buffers > 1:
            # Batches will lag, and the algo will need to know how likely each action was.
            example = {
                f"buffer {i + 1}": example | {"log_prob": np.float32(0)} for i in range(self._n_buffers)
            }
        tree = allocate(
            example,
            (self.horizon + 1, self.n_envs),
            shared=shared,
            reserve={"(the algo's working arrays)": _LEARNER_BYTES_A_ROW * self.horizon * self.n_envs},
            describe=lambda shape: f"n_envs={shape[1]}, horizon={shape[0] - 1}",
        )
        self._buffers: list[Tree] = [tree[name] for name in tree] if self._n_buffers > 1 else [tree]

    def _batch(self, buffer_index: int, reports: list[Report], waiting: float) -> Batch:
        fields = dict(self._buffers[buffer_index].items())
        episodes = [episode for report in reports for episode in report.episodes]
        return Batch(
            observation=fields.pop("observation"),
            mask=fields.pop("mask", None),
            episodes=sorted(episodes, key=lambda episode: (episode.row, episode.env)),
            seconds={
                "env": max(report.env_seconds for report in reports),
                "inference": max(report.inference_seconds for report in reports),
                "waiting": waiting,
            },
            **{name: field[:-1] for name, field in fields.items()},
        )

    def _check(self, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"collect takes an agent, not {agent!r}")
        if agent.spec is not self._checked_spec:
            if difference := agent.spec.difference(self.spec):
                raise UsageError(f"The agent was built for another env: in {self.source.name}, {difference}.")
            self._checked_spec = agent.spec

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        # Envs that were interrupted halfway through a row no longer match the buffer.
        try:
            yield
        except BaseException:
            self.close()
            raise
