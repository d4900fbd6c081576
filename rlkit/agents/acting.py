"""Connects a sampler's numpy arrays to an agent's `act`, which takes tensors."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlkit import seeding
from rlkit.adapters import spaces
from rlkit.agents.base import ActFunction, ActionTensors
from rlkit.buffers import Array, Field, to_device
from rlkit.distributions import Distribution
from rlkit.errors import NonFiniteError

if TYPE_CHECKING:
    from rlkit.agents.network_agent import NetworkAgent


def actor_of(agent: "NetworkAgent", capture: bool, quiet: bool) -> ActFunction:
    device, space = agent.device, agent.spec.action_space
    has_critic_only = bool(getattr(agent.settings, "critic_only", ()))
    calls: dict[tuple[bool, ...], Callable[..., Any]] = {}

    def act(
        observation: Sequence[Array], mask: Array | None, noise: Array | None, state: Array | None = None
    ) -> tuple[Field, Array, Array | None]:
        if (present := (mask is not None, noise is not None, state is not None)) not in calls:
            calls[present] = agent.acting.prepare(
                _act_on, agent, present, device=device, enabled=capture, as_arrays=True, quiet=quiet
            )
        optional = [each for each in (mask, noise, state) if each is not None]
        if has_critic_only:  # critic-only leaves need not be copied to the device
            observation = [leaf for leaf in agent.for_policy(observation) if leaf is not None]
        action, outputs, hidden = calls[present](*observation, *optional)
        if not math.isfinite(np.vdot(outputs, outputs)):  # a cheap test before the exact one
            _check_finite(agent, action, outputs, mask)
        return spaces.tree(space, action) if type(action) is list else action, outputs, hidden

    return act


def _act_on(
    agent: "NetworkAgent", present: tuple[bool, ...], *tensors: Tensor
) -> tuple[ActionTensors, Tensor, Tensor | None]:
    n_leaves = len(tensors) - sum(present)
    observation, optional = agent.for_policy(tensors[:n_leaves]), list(tensors[n_leaves:])
    mask, noise, state = [optional.pop(0) if is_present else None for is_present in present]
    return agent.act(observation, mask, noise, agent.past_of(state))


def _check_finite(
    agent: "NetworkAgent", action: Array | list[Array], outputs: Array, mask: Array | None
) -> None:
    """Raises on NaN or +inf. A model may rule an action out with -inf, and masked outputs are ignored."""
    counted = outputs[mask.astype(bool)] if mask is not None and mask.shape == outputs.shape else outputs
    parts = action if type(action) is list else [action]
    if not (counted.max() < np.inf and all(np.isfinite(part).all() for part in parts)):
        kind = "action" if spaces.boxes(agent.spec.action_space) else "logit"
        raise NonFiniteError(f"The policy gave a NaN or infinite {kind}. Check the model's outputs.")


def batch_noise(agent: "NetworkAgent", generator: seeding.TensorGenerator, rows: int, n_envs: int) -> Tensor:
    """Returns [rows, n_envs, noise_size] on the generator's device. Custom noise is drawn on the host."""
    parts: list[NetworkAgent | Distribution] = [
        agent,
        *(each for each in agent.modules() if isinstance(each, Distribution)),
    ]
    if all(getattr(part.noise, "__module__", "").startswith("rlkit.") for part in parts):
        columns = torch.arange(n_envs, device=generator.device).repeat(rows)
        noise: Any = agent.noise(generator, rows * n_envs, columns)  # type: ignore[arg-type]
        return noise.reshape(rows, n_envs, agent.noise_size)  # type: ignore[no-any-return]
    per_env = [agent.noise(generator.on_host, rows, column) for column in range(n_envs)]
    return to_device(np.stack(per_env, 1), generator.device)
