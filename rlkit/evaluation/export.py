"""A policy as one ONNX file: raw observations and masks in, actions for the env out."""

import copy
import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlkit import checks
from rlkit.adapters import spaces, values
from rlkit.agents import ActorCriticAgent
from rlkit.buffers import Array, allocate
from rlkit.buffers.tree import named_leaves
from rlkit.errors import RlkitError, UsageError
from rlkit.evaluation.policy import Policy
from rlkit.system import files

_PACKAGES = "onnx onnxscript onnxruntime"
_TRIALS = 64


class _Greedy(nn.Module):
    def __init__(self, agent: ActorCriticAgent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, *inputs: Tensor) -> Tensor:
        spec = self.agent.spec
        observation, mask = (inputs[:-1], inputs[-1]) if spec.mask_source else (inputs, None)
        action = self.agent.distribution.likeliest(self.agent(observation)[0], mask)
        if not isinstance(space := spec.action_space, Box):
            return action
        low, high = (torch.tensor(np.array(bound), dtype=torch.float32) for bound in (space.low, space.high))
        return (action if np.dtype(space.dtype).kind == "f" else action.round()).clamp(low, high)


def export_onnx(policy: Policy, path: files.PathLike) -> dict[str, str]:
    """Write the greedy policy, normaliser included, once onnxruntime has given its actions on trial inputs.

    Gives the inputs' names, each with its type and shape.
    """
    runtime = checks.extra("onnxruntime", _PACKAGES)
    checks.extra("onnxscript", _PACKAGES)
    if not isinstance(policy.agent, ActorCriticAgent):
        raise UsageError(f"Only an ActorCriticAgent can be exported, not {policy.agent!r}")
    agent = copy.deepcopy(policy.agent).cpu()
    agent.settings = replace(agent.settings, bfloat16=False)
    inputs = _trial_inputs(agent)
    # Fewer rows than are tried below, so that a batch size that got fixed is found out.
    example = tuple(torch.from_numpy(array[:5].copy()) for array in inputs.values())
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Greedy(agent).eval(),
                example,
                input_names=list(inputs),
                output_names=["action"],
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    content = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(None, inputs)
    observation = [array for name, array in inputs.items() if name != "mask"]
    ours = values.actions_for_env(agent.spec.action_space)(
        agent.actor()(observation, inputs.get("mask"), None)[0]
    )
    agreed = np.isclose(ours, theirs, rtol=1e-3, atol=1e-3).reshape(_TRIALS, -1).all(1).sum()
    # Rounding may settle a near tie between two actions the other way.
    if agreed < _TRIALS - 2:
        raise RlkitError(
            f"onnxruntime agreed with the policy on only {agreed} of {_TRIALS} inputs. Nothing was written."
        )
    files.replace_file(path, content)
    return {
        name: f"{array.dtype}{['N', *array.shape[1:]]}".replace("'", "") for name, array in inputs.items()
    }


def _trial_inputs(agent: ActorCriticAgent) -> dict[str, Array]:
    space, generator = copy.deepcopy(agent.spec.observation_space), np.random.default_rng(0)
    space.seed(0)
    observations = allocate(spaces.example(space), (_TRIALS,))
    for row in range(_TRIALS):
        observations[row] = space.sample()
    inputs = dict(named_leaves(observations, "observation"))
    if agent.spec.mask_source:
        choices = spaces.choices(agent.spec.action_space)
        assert choices
        parts = [generator.random((_TRIALS, size)) for size in choices[0].flat]
        inputs["mask"] = np.concatenate([part >= part.max(1, keepdims=True) / 2 for part in parts], 1)
    return inputs
