"""Checks of a tensor env's outputs. They run on the env's device, once per batch."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from torch import Tensor

from rlkit.adapters.tensor_group import TensorGroup
from rlkit.buffers import ArrayOrTensor, Batch, leaves
from rlkit.buffers.arrays import Values, quickest, to_host
from rlkit.buffers.tree import named_leaves
from rlkit.errors import EnvError, NonFiniteError
from rlkit.samplers import device_layout
from rlkit.samplers.device_stepper import DeviceStepper

Check = tuple[str, ArrayOrTensor]
"""An error message, and flags [T or T + 1, B, ...] that are true where the check passes."""
_BAD_ACTION = "The policy gave a NaN or infinite action. Check the model's outputs."


def checks_of(
    batch: Batch, stepper: DeviceStepper, group: TensorGroup, spans: Sequence[tuple[int, int]]
) -> list[Check]:
    checks: list[Check] = []
    for i, (name, leaf) in enumerate(named_leaves(batch.observation, "observation")):
        if i in stepper.index_bounds:
            checks.append(
                (f"{name} is outside its space", leaf.clip(*map(quickest, stepper.index_bounds[i])) == leaf)
            )
        elif _are_floats(leaf):
            checks.append((f"{name} is NaN or infinite", _is_finite(leaf)))
    checks += [(_BAD_ACTION, _is_finite(leaf)) for leaf in leaves(batch.action) if _are_floats(leaf)]
    checks.append(("the reward is NaN or infinite", _is_finite(batch.reward)))
    for passes in device_layout.has_legal(batch.mask, spans):
        checks.append(("the mask is missing, or has no legal action. Allow one, or end the episode", passes))
    if (duration := batch.duration) is not None:
        fault = f"info[{group.spec.duration_key!r}] is missing, or is no duration of 0 or more"
        checks.append((fault, _is_finite(duration) & (duration >= 0)))
    if not group.resets_in_same_step:
        fault = (
            "an episode ended in the step that was to reset it. If the env resets in the same step, say so "
            'in metadata["autoreset_mode"]'
        )
        ended = quickest(stepper.results["terminated",]) | quickest(stepper.results["truncated",])
        checks.append((fault, ~(ended[:-1] & ended[1:] & batch.valid[:-1] & batch.first[2:])))
    if group.is_pure:
        fault = "the step after an episode's end must only start the next one, and pay 0"
        resets = ~batch.valid & batch.first[1:] & ~batch.first[:-1]
        checks.append((fault, ~resets | (quickest(stepper.results["reward",]) == 0)))
    return checks


def raise_first_fault(
    checks: Sequence[Check], group: TensorGroup, horizon: int, steps_before: int
) -> NoReturn:
    """Raise an error for the earliest failed check, because that fault probably caused the others."""
    faults = []
    for number, (fault, passes) in enumerate(checks):
        if len(indices := np.argwhere(~to_host([passes])[0])):
            row, env = indices[0, :2].tolist()
            # The policy's inputs in row t come from the step in row t - 1.
            is_input = len(passes) > horizon
            faults.append((row + (not is_input), fault != _BAD_ACTION, number, env))
    step, _, number, env = min(faults)
    if (fault := checks[number][0]) == _BAD_ACTION:
        raise NonFiniteError(fault)
    raise EnvError(
        f"env {env} ({group.source.name}) failed in step {steps_before + step} of a vector env: {fault}"
    )


def _are_floats(values: ArrayOrTensor) -> bool:
    return bool(values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind == "f")


def _is_finite(values: Values) -> Values:
    return abs(values) < np.inf  # half as many operations as torch.isfinite
