"""Between a sampler's arrays and an agent's `act`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlkit import seeding
from rlkit.adapters import spaces
from rlkit.agents.base import ActFunction
from rlkit.buffers import Array, to_device
from rlkit.distributions import Distribution
from rlkit.errors import NonFiniteError

if TYPE_CHECKING:
    from rlkit.agents.network_agent import NetworkAgent


def actor_of(agent: "NetworkAgent", capture: bool, quiet: bool) -> ActFunction:
    device, space = agent.device, agent.spec.action_space
    hides_leaves = bool(getattr(agent.settings, "critic_only", ()))
    calls: dict[tuple[bool, ...], Callable[..., Any]] = {}

    def act(
        observation: Sequence[Array], mask: Array | None, noise: Array | None, state: Array | None = None
    ) -> tuple[Any, Array, Array | None]:
        if (given := (mask is not None, noise is not None, state is not None)) not in calls:
            calls[given] = agent.acting.prepare(
                _act_on, agent, given, device=device, enabled=capture, as_arrays=True, quiet=quiet
            )
        further = [each for each in (mask, noise, state) if each is not None]
        if hides_leaves:  # which need not travel to the device
            observation = [leaf for leaf in agent.for_policy(observation) if leaf is not None]
        action, outputs, hidden = calls[given](*observation, *further)
        if not math.isfinite(np.vdot(outputs, outputs)):  # one quick call, for the rare case below
            _refuse_unless_finite(agent, action, outputs, mask)
        return spaces.tree(space, action) if type(action) is list else action, outputs, hidden

    return act


def _act_on(agent: "NetworkAgent", given: tuple[bool, ...], *tensors: Tensor) -> Any:
    n_leaves = len(tensors) - sum(given)
    observation, further = agent.for_policy(tensors[:n_leaves]), list(tensors[n_leaves:])
    mask, noise, state = [further.pop(0) if is_given else None for is_given in given]
    return agent.act(observation, mask, noise, agent.past_of(state))


def _refuse_unless_finite(agent: "NetworkAgent", action: Any, outputs: Array, mask: Array | None) -> None:
    """A model may rule an action out with -inf, and what it gives for an illegal one does not matter."""
    counted = outputs[mask.astype(bool)] if mask is not None and mask.shape == outputs.shape else outputs
    parts = action if type(action) is list else [action]
    if not (counted.max() < np.inf and all(np.isfinite(part).all() for part in parts)):
        kind = "action" if spaces.boxes(agent.spec.action_space) else "logit"
        raise NonFiniteError(f"The policy gave a NaN or infinite {kind}. Check the model's outputs.")


def batch_noise(agent: "NetworkAgent", generator: seeding.TensorGenerator, rows: int, n_envs: int) -> Tensor:
    """[rows, n_envs, noise_size] on the generator's device. A user's own noise is drawn on the host."""
    parts: list[Any] = [agent, *(each for each in agent.modules() if isinstance(each, Distribution))]
    if all(getattr(part.noise, "__module__", "").startswith("rlkit.") for part in parts):
        columns = torch.arange(n_envs, device=generator.device).repeat(rows)
        noise: Any = agent.noise(generator, rows * n_envs, columns)  # type: ignore[arg-type]
        return noise.reshape(rows, n_envs, agent.noise_size)  # type: ignore[no-any-return]
    each_envs = [agent.noise(generator.on_host, rows, column) for column in range(n_envs)]
    return to_device(np.stack(each_envs, 1), generator.device)
