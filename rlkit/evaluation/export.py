"""Exports a policy as one ONNX file, which maps raw observations and masks to actions and values."""

import copy
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.adapters.masks import mask_shapes
from rlkit.adapters.spec import OBSERVATION
from rlkit.agents import ActorCriticAgent, NetworkAgent
from rlkit.agents.network_agent import critic_keys, policy_spec
from rlkit.buffers import Array, Tree, allocate
from rlkit.buffers.tree import named_leaves
from rlkit.capture.onnx_runtime import PACKAGES, import_onnxruntime
from rlkit.errors import RlkitError, UsageError
from rlkit.evaluation.estimates import values_of, why_no_probabilities, why_no_values
from rlkit.evaluation.policy import Policy
from rlkit.models.features import side_by_side
from rlkit.system import files

_TRIALS = 64


class _Greedy(nn.Module):
    def __init__(self, agent: NetworkAgent, names: list[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.agent, self._names, self._outputs = agent, names, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        agent, inputs = self.agent, dict(zip(self._names, tensors, strict=True))
        mask, state, reward = (inputs.pop(name, None) for name in ("mask", "state", "reward"))
        if state is not None and reward is not None:
            state = torch.cat([state[:, :-1], reward[:, None]], 1)
        observation, past = list(inputs.values()), agent.past_of(state)
        action, logits, hidden = agent.act(agent.for_policy(observation), mask, None, past)
        parts, results = action if isinstance(action, list) else [action], list[Tensor]()
        if "action" in self._outputs:
            results += map(_for_env, parts, spaces.leaf_spaces(agent.spec.action_space))
        if "next_state" in self._outputs and hidden is not None:
            # The same layout as `PreviousStep.pack`, with 0 for the reward, which is not known yet.
            previous, one = agent.memory.previous, torch.ones_like(hidden[:, :1])
            step = [one, *(part.float() for part in parts)] if previous.takes_action else []
            step += [0 * one] if previous.takes_reward else []
            results.append(side_by_side([hidden, *step]))
        if "probabilities" in self._outputs and isinstance(agent, ActorCriticAgent):
            results.append(agent.distribution.probabilities(logits, mask))
        if "value" in self._outputs:
            results.append(values_of(agent, observation, mask, past))
        return tuple(results)


def _for_env(action: Tensor, space: spaces.Space) -> Tensor:
    if isinstance(space, Box):
        low, high = (torch.tensor(np.array(bound), dtype=torch.float32) for bound in (space.low, space.high))
        action = (action if np.dtype(space.dtype).kind == "f" else action.round()).clamp(low, high)
    return action.to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)


@checks.keywords
def export_onnx(
    policy: Policy, path: files.PathLike, *, outputs: Sequence[str] | None = None
) -> dict[str, str]:
    """Write the greedy policy with its normaliser, after checking onnxruntime's results on trial inputs.

    `outputs` picks from action, next_state, probabilities and value, which always come in that order. The
    default is all that the policy has, except a value that would need `critic_only` keys as inputs.

    Returns the dtype and shape of each input and then each output, by name. N stands for the batch
    size, n for any size of a set or list of candidates, and m for any number of edges.
    """
    runtime = import_onnxruntime()
    checks.extra("onnxscript", PACKAGES)
    if not isinstance(policy.agent, NetworkAgent):
        raise UsageError(f"Only rlkit's own agents can be exported, not {policy.agent!r}")
    agent = copy.deepcopy(policy.agent).cpu()
    agent.settings = replace(agent.settings, bfloat16=False)
    outputs = _chosen_outputs(agent, outputs)
    agent, larger = (agent.resized(_trial_sizes(agent, extra)) for extra in (0, 3))
    spaces_by_size = [
        (each.spec if "value" in outputs else policy_spec(each)).observation_space for each in (agent, larger)
    ]
    traced, inputs = map(_trial_inputs, (agent, larger), spaces_by_size)
    expected = _expected_outputs(Policy(larger), spaces_by_size[1], inputs, outputs)
    # The trace has a smaller batch and smaller sets than the check below, to catch baked-in sizes.
    example = tuple(torch.from_numpy(array[:5].copy()) for array in traced.values())
    free_axes = {name: range(1 + (inputs[name].shape != traced[name].shape)) for name in inputs}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _Greedy(agent, list(inputs), outputs).eval(),
                example,
                input_names=list(inputs),
                output_names=list(expected),
                dynamic_shapes=(
                    tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free_axes.values()),
                ),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    content = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    is_close = np.hstack(
        [
            # A value near 0 is rounded as coarsely as the largest.
            np.isclose(wanted, found, 1e-3, 1e-3 * (abs(wanted).max() if name == "value" else 1)).reshape(
                _TRIALS, -1
            )
            for (name, wanted), found in zip(expected.items(), session.run(None, inputs), strict=True)
        ]
    )
    n_agreed = is_close.all(1).sum()
    # Rounding may flip a near tie between two actions.
    if n_agreed < _TRIALS - 2:
        raise RlkitError(
            f"onnxruntime agreed with the policy on only {n_agreed} of {_TRIALS} inputs. Nothing was written."
        )
    files.replace_file(path, content)
    free_axes["probabilities"] = range(1 + (agent.spec.action_space != larger.spec.action_space))
    described = {}
    for name, array in (inputs | expected).items():
        free = ["N", "m" if name.endswith(".edges") else "n"][: len(free_axes.get(name, [0]))]
        described[name] = f"{array.dtype}[{', '.join(map(str, [*free, *array.shape[len(free) :]]))}]"
    return described


def _trial_sizes(agent: NetworkAgent, extra: int) -> tuple[int, ...]:
    """Adds `extra` to each size that the graph can leave open. torch would fix a size of 1.

    That excludes candidates whose action has other parts, because their places in the mask would move.
    """
    sizes = agent.sizes()
    fixed = sizes.pick.observation if sizes.pick and sizes.pick.action else None
    return tuple(
        size if path == fixed else max(2, size) + extra
        for path, size in zip(sizes.free, sizes.current, strict=True)
    )


def _chosen_outputs(agent: NetworkAgent, wanted: Sequence[str] | None) -> list[str]:
    obstacles = {
        "action": None,
        "next_state": None if agent.state_size else "This policy is not recurrent.",
        "probabilities": why_no_probabilities(agent),
        "value": why_no_values(agent),
    }
    if wanted is None:
        left_out = "value" if critic_keys(agent) else None
        return [name for name, obstacle in obstacles.items() if not obstacle and name != left_out]
    if not (names := checks.texts("outputs", wanted)):
        raise UsageError(f"outputs needs at least one of {', '.join(obstacles)}.")
    checks.known("output", names, obstacles)
    for name in names:
        if obstacles[name]:
            raise UsageError(f"Cannot export {name}. {obstacles[name]}")
    return list(names)


def _expected_outputs(
    policy: Policy, space: spaces.Space, inputs: dict[str, Array], outputs: Sequence[str]
) -> dict[str, Array]:
    observation = spaces.nest(
        space, (array for name, array in inputs.items() if name.startswith("observation"))
    )
    others: dict[str, Any] = {name: inputs.get(name) for name in ("mask", "state", "reward")}
    has_state = policy.agent.spec.has_state and "value" in outputs
    seen = observation[OBSERVATION] if has_state else observation
    acted = policy.act_batch(seen, **others)
    action, next_state = acted if policy.agent.state_size else (acted, None)
    expected: dict[str, Array] = {}
    if "action" in outputs:
        expected.update(named_leaves(action if isinstance(action, np.ndarray) else Tree(action), "action"))
    if "next_state" in outputs and next_state is not None:
        expected["next_state"] = next_state
    if "probabilities" in outputs:
        expected["probabilities"] = policy.probabilities(seen, **others)
    if "value" in outputs:
        expected["value"] = policy.values(observation, **others)
    return expected


def _trial_inputs(agent: NetworkAgent, space: spaces.Space) -> dict[str, Array]:
    space, generator = copy.deepcopy(space), np.random.default_rng(0)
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
