"""What a sampler runs in its workers, and the copy of the agent that they act with."""

import copy
import itertools
import pickle
import socket
from collections.abc import Mapping, Sequence
from typing import Self

import cloudpickle
import numpy as np
import torch

from rlkit import seeding
from rlkit.adapters import EnvSpec
from rlkit.agents import Agent
from rlkit.agents.base import structure_of
from rlkit.buffers import Array, Tree, allocate, leaves
from rlkit.samplers.action_server import ActionServer, Links, ServerLink
from rlkit.samplers.actor import Actor
from rlkit.samplers.collector import Collector, Report
from rlkit.workers.pickling import pickled
from rlkit.workers.worker import Failure, Worker


class AgentCopy:
    """A tree with the pickled agent and its weights. It serves until the agent's structure changes."""

    def __init__(self, agent: Agent, shared: bool) -> None:
        self._agent, self._structure = agent, structure_of(agent)
        # A CUDA tensor in the pickle would give every worker a CUDA context.
        on_cpu = agent if agent.device.type == "cpu" else copy.deepcopy(agent).cpu()
        # Plain bytes, because numpy lacks some of torch's dtypes.
        weights = tuple(np.zeros(tensor.nbytes, np.uint8) for tensor in _tensors_of(agent))
        example = {"pickle": pickled("The agent", on_cpu), "weights": weights}
        self.tree: Tree = allocate(example, (), shared=shared)
        self.tree[...] = example
        self._views = _weight_views(self.tree, agent)

    def fits(self, agent: Agent) -> bool:
        return agent is self._agent and structure_of(agent) == self._structure

    def update_weights(self) -> None:
        for view, tensor in zip(self._views, _tensors_of(self._agent), strict=True):
            view.copy_(tensor.detach())


class SamplingWorker(Worker):
    """The base of `EnvWorker` and `ServerWorker`."""

    _agent: Agent | None = None
    _components: Sequence[Collector | Actor]

    def use_buffers(self, *buffers: Tree) -> None:
        self._buffers = buffers

    def load_agent(self, tree: Tree, device: torch.device) -> None:
        """From the tree of an `AgentCopy`, whose weights it then uses in place."""
        self._tree = tree if tree.pickle.flags.writeable else copy.deepcopy(tree)  # Ray's store is read-only
        agent: Agent = pickle.loads(tree.pickle.data)
        for tensor, view in zip(_tensors_of(agent), _weight_views(self._tree, agent), strict=True):
            tensor.data = view
        if self._agent is not None:
            agent.acting = self._agent.acting  # its graphs follow any change by themselves
        self._agent = agent

    def call_components(self, request: Array) -> list[object]:
        method, args = pickle.loads(request.data)
        return [getattr(component, method)(*args) for component in self._components]


class EnvWorker(SamplingWorker):
    """Steps the envs of `groups`. It acts for them too, unless it has a `link` to the action server."""

    def __init__(self, groups: Sequence[range], seed: int, link: socket.socket | None = None) -> None:
        self._groups, self._seed, self._link = groups, seed, link
        self._collector: Collector | None = None

    def __str__(self) -> str:
        spans = (f"{group[0]} to {group[-1]}" if len(group) > 1 else str(group[0]) for group in self._groups)
        return f"the worker of env{'s' if sum(map(len, self._groups)) > 1 else ''} {' and '.join(spans)}"

    def replacement(self, salt: int) -> Self:
        """With a new seed, so that it does not repeat the episodes so far."""
        return type(self)(self._groups, seeding.next_seed(self._seed, salt))

    def probe(self) -> EnvSpec:
        self._collector = Collector(self.source, self._groups, self._seed, self.heartbeat)
        return self._collector.probe()

    def allocate_buffer(self, example: Mapping[str, object], horizon: int) -> None:
        """In place of `use_buffers`, where no memory is shared. It has only this worker's columns."""
        self._buffers = (allocate(example, (horizon + 1, sum(map(len, self._groups)))),)

    def start(self, spec: EnvSpec) -> None:
        assert self._collector
        self._actions: ServerLink | Actor
        if self._link:
            self._actions, self._components = ServerLink(self._link, self.heartbeat), [self._collector]
        else:
            self._actions = Actor(self._groups, self._seed, self.heartbeat)
            self._components = [self._collector, self._actions]
        self._collector.start(spec)

    def collect(self, buffer_index: int, restarts_left: int, weights: Tree | None) -> Report:
        """Where no memory is shared, `weights` come with the request and the buffer goes with the report."""
        assert self._collector
        buffer = self._buffers[buffer_index]
        if weights is not None:
            self._tree.weights[...] = weights
        if isinstance(self._actions, Actor):
            assert self._agent is not None
            self._actions.begin(buffer, self._agent, self.stop)
        report = self._collector.collect(buffer, self._actions, self.stop, restarts_left)
        report.buffer = None if weights is None else buffer
        return report

    def access(self, request: Array) -> tuple[bytes | Failure]:
        """An error is wrapped as an ordinary answer, so that a mistyped name does not end the workers."""
        assert self._collector
        try:
            return (cloudpickle.dumps(self._collector.access(pickle.loads(request.data))),)
        except Exception as error:
            return (Failure.of(error),)

    def env_states(self) -> dict[str, object]:
        assert self._collector
        return self._collector.env_states()

    def close(self) -> None:
        if self._link:
            self._link.close()  # first, so that the server stops waiting for it
        if self._collector:
            self._collector.close()


class ServerWorker(SamplingWorker):
    """The action server in a process of its own, where the learner does not hold it up."""

    def __init__(self, groups: Sequence[range], links: Links, seed: int, threads: int) -> None:
        self._groups, self._links, self._seed, self._threads = groups, links, seed, threads

    def __str__(self) -> str:
        return "the action server"

    def start(self, spec: EnvSpec) -> None:
        torch.set_num_threads(self._threads)
        self._server = ActionServer(self._groups, self._links, self._seed, self._threads, self.heartbeat)
        self._components = [self._server.actor]

    def load_agent(self, tree: Tree, device: torch.device) -> None:
        super().load_agent(tree, device)
        assert self._agent is not None
        self._on_device = self._agent if device.type == "cpu" else copy.deepcopy(self._agent).to(device)
        self._on_device.acting = self._agent.acting

    def collect(self, buffer_index: int, restarts_left: int, weights: None) -> Report:
        if self._agent is not None and self._on_device is not self._agent:
            for on_device, shared in zip(_tensors_of(self._on_device), _tensors_of(self._agent), strict=True):
                on_device.data.copy_(shared)
        return self._server.serve(self._buffers[buffer_index], self._on_device, self.stop)

    def close(self) -> None:
        for link in {link for group in self._links for link in group}:
            link.close()


def _tensors_of(agent: Agent) -> list[torch.Tensor]:
    return list(itertools.chain(agent.parameters(), agent.buffers()))


def _weight_views(tree: Tree, agent: Agent) -> list[torch.Tensor]:
    return [
        torch.from_numpy(raw).view(like.dtype).view(like.shape)
        if raw.size
        else torch.empty_like(like, device="cpu")
        for raw, like in zip(leaves(tree.weights), _tensors_of(agent), strict=True)
    ]
