"""An agent's copy in shared memory, for workers to act with."""

import copy
import itertools
from typing import Any

import cloudpickle
import numpy as np
import torch

from rlkit.agents import Agent
from rlkit.agents.structure import structure_of
from rlkit.buffers import Tree, allocate, leaves
from rlkit.samplers.pickling import pickled


def shared_copy(example: dict[str, Any]) -> Tree:
    tree: Tree = allocate(example, (), shared=True)
    tree[...] = example
    return tree


class SharedAgent:
    """The pickled agent, which workers read once for each structure, and its weights, used in place."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self._structure = agent, structure_of(agent)
        # Plain bytes, because numpy lacks some of torch's dtypes.
        weights = tuple(np.zeros(tensor.nbytes, np.uint8) for tensor in tensors_of(agent))
        self.tree = shared_copy({"pickle": pickled("The agent", on_cpu(agent)), "weights": weights})
        self._views = _views(self.tree, agent)

    def fits(self, agent: Agent) -> bool:
        return agent is self.agent and structure_of(agent) == self._structure

    def publish(self) -> None:
        for view, tensor in zip(self._views, tensors_of(self.agent), strict=True):
            view.copy_(tensor.detach())

    @staticmethod
    def load(tree: Tree, before: Agent | None = None) -> Agent:
        agent = unpickled_agent(tree.pickle.data, before)
        for tensor, view in zip(tensors_of(agent), _views(tree, agent), strict=True):
            tensor.data = view
        return agent


def unpickled_agent(content: Any, before: Agent | None) -> Agent:
    """It takes over the graphs of the copy before it, which follow any change by themselves."""
    agent: Agent = cloudpickle.loads(content)
    if before is not None:
        agent.acting = before.acting
    return agent


def on_cpu(agent: Agent) -> Agent:
    # A CUDA tensor in the pickle would give every worker a CUDA context.
    return agent if agent.device.type == "cpu" else copy.deepcopy(agent).cpu()


def tensors_of(agent: Agent) -> list[torch.Tensor]:
    return list(itertools.chain(agent.parameters(), agent.buffers()))


def _views(tree: Tree, agent: Agent) -> list[torch.Tensor]:
    return [
        torch.from_numpy(raw).view(like.dtype).view(like.shape)
        if raw.size
        else torch.empty_like(like, device="cpu")
        for raw, like in zip(leaves(tree.weights), tensors_of(agent), strict=True)
    ]
