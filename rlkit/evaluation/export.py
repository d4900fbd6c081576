"""Exports a policy as one ONNX file, which maps raw observations and masks to actions for the env."""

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
from rlkit.adapters.masks import mask_shapes
from rlkit.agents import NetworkAgent
from rlkit.buffers import Array, Tree, allocate
from rlkit.buffers.tree import named_leaves
from rlkit.capture.onnx_runtime import PACKAGES, import_onnxruntime
from rlkit.errors import RlkitError, UsageError
from rlkit.evaluation.policy import Policy, policy_spec
from rlkit.models.features import side_by_side
from rlkit.system import files

_TRIALS = 64


class _Greedy(nn.Module):
    def __init__(self, agent: NetworkAgent, names: list[str]) -> None:
        super().__init__()
        self.agent, self._names = agent, names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        mask, state, reward = (inputs.pop(name, None) for name in ("mask", "state", "reward"))
        if state is not None and reward is not None:
            state = torch.cat([state[:, :-1], reward[:, None]], 1)
        observation = self.agent.for_policy(list(inputs.values()))
        action, _, hidden = self.agent.act(observation, mask, None, self.agent.past_of(state))
        parts = action if isinstance(action, list) else [action]
        for_env = map(_for_env, parts, spaces.leaf_spaces(self.agent.spec.action_space))
        if hidden is None:
            return tuple(for_env)
        # The same layout as `PreviousStep.pack`, with 0 for the reward, which is not known yet.
        previous, one = self.agent.memory.previous, torch.ones_like(hidden[:, :1])
        step = [one, *(part.float() for part in parts)] if previous.takes_action else []
        step += [0 * one] if previous.takes_reward else []
        return (*for_env, side_by_side([hidden, *step]))


def _for_env(action: Tensor, space: spaces.Space) -> Tensor:
    if isinstance(space, Box):
        low, high = (torch.tensor(np.array(bound), dtype=torch.float32) for bound in (space.low, space.high))
        action = (action if np.dtype(space.dtype).kind == "f" else action.round()).clamp(low, high)
    return action.to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)


def export_onnx(policy: Policy, path: files.PathLike) -> dict[str, str]:
    """Write the greedy policy with its normaliser, after checking onnxruntime's actions on trial inputs.

    Returns the dtype and shape of each input and then each output, by name.
    """
    runtime = import_onnxruntime()
    checks.extra("onnxscript", PACKAGES)
    if not isinstance(policy.agent, NetworkAgent):
        raise UsageError(f"Only rlkit's own agents can be exported, not {policy.agent!r}")
    agent = copy.deepcopy(policy.agent).cpu()
    agent.settings = replace(agent.settings, bfloat16=False)
    inputs = _trial_inputs(agent)
    expected = _expected_outputs(agent, inputs)
    # Trace with a smaller batch than the check below uses, to catch a batch size baked into the graph.
    example = tuple(torch.from_numpy(array[:5].copy()) for array in inputs.values())
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Greedy(agent, list(inputs)).eval(),
                example,
                input_names=list(inputs),
                output_names=list(expected),
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    content = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    pairs = zip(expected.values(), session.run(None, inputs), strict=True)
    is_close = np.hstack([np.isclose(*pair, rtol=1e-3, atol=1e-3).reshape(_TRIALS, -1) for pair in pairs])
    n_agreed = is_close.all(1).sum()
    # Rounding may flip a near tie between two actions.
    if n_agreed < _TRIALS - 2:
        raise RlkitError(
            f"onnxruntime agreed with the policy on only {n_agreed} of {_TRIALS} inputs. Nothing was written."
        )
    files.replace_file(path, content)
    return {
        name: f"{array.dtype}{['N', *array.shape[1:]]}".replace("'", "")
        for name, array in (inputs | expected).items()
    }


def _expected_outputs(agent: NetworkAgent, inputs: dict[str, Array]) -> dict[str, Array]:
    observation = [array for name, array in inputs.items() if name.startswith("observation")]
    state = inputs.get("state")
    if state is not None and "reward" in inputs:
        state = np.column_stack([state[:, :-1], inputs["reward"]])
    action, _, hidden = agent.actor()(observation, inputs.get("mask"), None, state)
    for_env = values.actions_for_env(agent.spec.action_space)(action)
    outputs = dict(named_leaves(for_env if isinstance(for_env, np.ndarray) else Tree(for_env), "action"))
    if hidden is not None:
        outputs["next_state"] = agent.next_state(hidden, action, np.zeros(_TRIALS, np.float32))
    return outputs


def _trial_inputs(agent: NetworkAgent) -> dict[str, Array]:
    space, generator = copy.deepcopy(policy_spec(agent).observation_space), np.random.default_rng(0)
    space.seed(0)
    observations = allocate(spaces.example(space), (_TRIALS,))
    for i in range(_TRIALS):
        observations[i] = space.sample()
    inputs = dict(named_leaves(observations, "observation"))
    if agent.spec.mask_source:
        shapes = mask_shapes(agent.spec.action_space, agent.spec.mask_source)
        parts = [generator.random((_TRIALS, *shape)) for shape in shapes]
        inputs["mask"] = np.hstack([(p >= p.max(-1, keepdims=True) / 2).reshape(_TRIALS, -1) for p in parts])
    if agent.state_size:
        inputs["state"] = generator.integers(-2, 3, (_TRIALS, agent.state_size)).astype(np.float32) / 2
        if agent.memory.previous.takes_reward:
            inputs["reward"] = generator.standard_normal(_TRIALS, np.float32)
    return inputs
