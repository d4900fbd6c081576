"""SAC's gradients in numpy, for plain perceptrons. Autograd's, in `sac.py`, are what they must equal."""

import math
from typing import Any

import numpy as np

from rlkit.agents import ActorQAgent
from rlkit.agents.actor_q import LOG_STD_RANGE
from rlkit.buffers import Array
from rlkit.distributions.gaussian import HALF_LOG_2PI
from rlkit.models.numpy_mlp import NumpyFeatures, NumpyMlp
from rlkit.replay import Sample


class SACByHand:
    """It sees changes that are made to the weights in place. After any other, make a new one."""

    def __init__(self, agent: ActorQAgent, target: ActorQAgent) -> None:
        self._features, self._policy = NumpyFeatures(agent.inputs, agent.features), NumpyMlp(agent.policy)
        self._critics, self._targets = ([*map(NumpyMlp, each.critics)] for each in (agent, target))  # type: ignore[arg-type]
        self._bounds = agent.bounds

    def critics(self, sample: Sample, noise: Array, temperature: float) -> tuple[Array, dict[str, float]]:
        """Fills the critics' zeroed gradients. Gives the errors [2, N], and figures for the log."""
        successor = self._features(sample.successor.observation)
        action, log_prob = _squashed(self._policy.forward(*successor), noise)
        ahead = _q_values(self._targets, successor, action).min(0) - temperature * log_prob
        taken = self._bounds.scaled_in_numpy(sample.action.astype(np.float32))
        values = _q_values(self._critics, self._features(sample.seen.observation), taken)
        errors = values - (sample.returns + sample.discount * ahead)
        weighted = errors * sample.weight / errors.size
        for critic, own in zip(self._critics, weighted, strict=True):
            critic.backward(2 * own[:, None])
        return errors, {"critic_loss": float((weighted * errors).sum()), "q_mean": float(values.mean())}

    def policy(self, sample: Sample, noise: Array, temperature: float) -> dict[str, float]:
        """Fills the policy's zeroed gradients, and gives figures for the log."""
        seen = self._features(sample.seen.observation)
        outputs, size = self._policy.forward(*seen), noise.shape[1]
        action, log_prob = _squashed(outputs, noise)
        values, slope = _q_values(self._critics, seen, action), np.empty_like(action)
        # Only the lower critic counts, so each goes backwards over its own rows alone.
        for number, critic in enumerate(self._critics):
            rows = np.flatnonzero(values.argmin(0) == number)
            slope[rows] = critic.slope_at_inputs(rows)[:, -size:]
        at_mean = 2 * temperature * action - slope * (1 - action * action)
        log_std = outputs[:, size:].clip(*LOG_STD_RANGE)
        at_log_std = (at_mean * np.exp(log_std) * noise - temperature) * (log_std == outputs[:, size:])
        self._policy.backward(np.concatenate([at_mean, at_log_std], 1) / len(action))
        loss = (temperature * log_prob - values.min(0)).mean()
        return {"policy_loss": float(loss), "entropy": -float(log_prob.mean())}


def _squashed(outputs: Array, noise: Array) -> tuple[Array, Array]:
    """A scaled action and its log-probability."""
    size = noise.shape[1]
    log_std = outputs[:, size:].clip(*LOG_STD_RANGE)
    drawn = outputs[:, :size] + np.exp(log_std) * noise
    log_tanh_slope = 2 * (math.log(2) - np.logaddexp(drawn, -drawn))
    return np.tanh(drawn), -(noise * noise / 2 + HALF_LOG_2PI + log_std + log_tanh_slope).sum(1)


def _q_values(critics: list[NumpyMlp], features: tuple[Any, Any], action: Array) -> Array:
    dense, indices = features
    dense = action if dense is None else np.concatenate([dense, action], 1)
    return np.stack([critic.forward(dense, indices)[:, 0] for critic in critics])
