"""Behaviour cloning: fits an agent to demonstrations in minibatches, as a start for PPO or A2C."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import seeding
from rlkit.agents import ActorCriticAgent
from rlkit.agents.history import past_along
from rlkit.algos import memory, normalization
from rlkit.algos.action_range import ActionRange
from rlkit.algos.base import checked_stats
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.returns import gae
from rlkit.algos.reward_statistics import RewardScale
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device
from rlkit.errors import UsageError
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.saving import description, file_format
from rlkit.settings import Count, Fraction, NonNegative, Settings
from rlkit.system.files import PathLike
from rlkit.system.resources import float32_by_default, torch_threads

# An action with a log-probability below this was masked out.
_ILLEGAL_LOG_PROB = -1e8
# Memory per step for its return, episode index and shuffled position, and their intermediate arrays.
_BYTES_PER_STEP = 80


@dataclass(frozen=True)
class CloneSettings(Settings):
    epochs: Count = 20
    """Passes over the demonstrations."""
    lr: NonNegative = 2e-3
    """Adam's first learning rate. It falls to 0."""
    minibatch_size: Count = 256
    """The most steps in one gradient step."""
    entropy_coef: NonNegative = 0.05
    """Weight of an entropy bonus, which leaves PPO something to explore with."""
    gamma: Fraction = 0.99
    """The discount of the returns that the value is fitted to. Use that of the run to come."""
    scale_actions: bool = True
    """Narrow a new agent's Box actions to the demonstrated ones, if their bounds are far wider."""


def clone(
    agent: ActorCriticAgent, demonstrations: Demonstrations, out: PathLike | None = None, **settings: object
) -> dict[str, float]:
    """Fit the policy to the demonstrated actions, and the value to the returns as PPO scales them.

    `out` is a new folder for the weights, which `--init` and `load_policy` accept. `settings` are the fields
    of `CloneSettings`. Returns the last epoch's mean log-probability, entropy and squared value error.
    """
    clone_settings, path = CloneSettings.from_keywords(settings), file_format.new_path(out) if out else None
    if not isinstance(agent, ActorCriticAgent):
        raise UsageError(f"Cloning fits an ActorCriticAgent, not {type(agent).__name__}.")
    if difference := agent.misfit(demonstrations.spec):
        raise UsageError(f"The agent was built for another env: in the demonstrations, {difference}.")
    agent.resize(agent.sizes().of_spec(demonstrations.spec))
    with float32_by_default():
        means = _fit(agent, demonstrations.steps, clone_settings)
    stats = checked_stats(means, 0)
    if path:
        config = {"algorithm": "cloning", **demonstrations.config}
        meta = {"steps": 0, "score": None, "tags": {}, "config": config}
        meta |= description.describe_agent(agent)
        description.note_as_own(meta)
        file_format.write(path, meta, {"agent": agent.state_dict()})
    return stats


def _fit(agent: ActorCriticAgent, steps: Tree, settings: CloneSettings) -> dict[str, float]:
    needs = {"returns and indices": len(steps.valid) * _BYTES_PER_STEP}
    require_memory("cloning", needs, "Record fewer episodes: {:.0%} of these would fit.".format)
    agent.settle()
    normalization.prepare(agent, normalization.normalizes_by_default(agent))
    scales_actions = settings.scale_actions and agent.is_untrained and agent.own_module != "model"
    if scales_actions and (action_range := ActionRange.of(agent)):
        action_range.fit_to(steps.action, steps.valid)
    agent.is_untrained = False
    memory.require_room_to_learn(agent, has_target=False)
    dataset = DemonstrationDataset(steps, agent)
    optimizer, generator = (
        Optimizer(agent.named_parameters, 1.0),
        seeding.generator(agent.seed, seeding.Stream.MINIBATCHES),
    )
    optimizer.prepare()
    microbatch_size = memory.microbatch_size(
        agent, min(settings.minibatch_size, len(dataset.valid)), dataset.min_microbatch_size
    )
    if not agent.own_module:
        for microbatch in dataset.split(dataset.valid, microbatch_size):
            normalization.observe_inputs(agent, dataset.observation, microbatch, dataset.mask)
        normalization.observe_previous(agent, leaves(steps.action), steps.reward, dataset.valid)
    reward_scale = RewardScale(settings.gamma)
    rewards_to_go, final_discount = _returns(steps, reward_scale)
    agent.set_value_units(reward_scale.scale)
    final_indices = np.flatnonzero(~steps.valid)

    @torch.no_grad()
    def evaluate(indices: Array, output: int) -> Array:
        """One of the outputs of `dataset.score` at `indices`."""
        scores = np.zeros(len(steps.valid), np.float32)
        for microbatch in dataset.split(dataset.with_history(indices), microbatch_size):
            scores[microbatch] = dataset.score(microbatch)[output].numpy(force=True)
        return scores[indices]

    def backward(minibatch: Array, returns: Array) -> torch.Tensor:
        """Computes the gradient. Returns the summed log-probability, entropy and squared value error."""
        optimizer.flat_grad.zero_()
        sums = torch.zeros(3, device=agent.device)
        for microbatch in dataset.split(minibatch, microbatch_size):
            log_prob, entropy, value = dataset.score(microbatch)
            error = (value - to_device(returns[microbatch], agent.device)).square()
            ((0.5 * error - log_prob - settings.entropy_coef * entropy).sum() / len(minibatch)).backward()
            sums += torch.stack([log_prob, entropy, error]).detach().sum(1)
        return sums

    with torch_threads(agent.useful_threads):
        if n_illegal := np.count_nonzero(evaluate(dataset.valid, 0) < _ILLEGAL_LOG_PROB):
            raise UsageError(
                f"{n_illegal} of the demonstrated actions are illegal. Let the policy heed its mask."
            )
        final_values = np.zeros(dataset.episode[-1] + 1, np.float32)
        for epoch in range(settings.epochs):
            if len(final_indices):  # bootstrap truncated episodes from their final observation's value
                final_values[dataset.episode[final_indices]] = evaluate(final_indices, 2)
            returns = rewards_to_go + final_discount * final_values[dataset.episode]
            sums = torch.zeros(3, device=agent.device)
            with agent.training_layers(int(generator.integers(2**63))):
                for minibatch in dataset.split(dataset.shuffled(generator), settings.minibatch_size):
                    sums += backward(minibatch, returns)
                    optimizer.step(settings.lr * (1 - epoch / settings.epochs))
    return dict(zip(("log_prob", "entropy", "value_loss"), (sums / len(dataset.valid)).tolist(), strict=True))


def _returns(steps: Tree, reward_scale: RewardScale) -> tuple[Array, Array]:
    """Returns the two terms [N] from which each step's return is computed.

    The first is the discounted sum of the scaled rewards until the episode ends. The second is the discount
    on the final observation's value, which is 0 unless the episode was truncated.
    """
    names = {"first", "reward", "terminated", "truncated", "valid", "duration"} & steps.keys()
    batch = Batch(observation=None, mask=None, action=None, **{name: steps[name][:, None] for name in names})
    is_final = np.vstack([~batch.valid, [False]]).astype(np.float32)
    gae_args = batch.terminated, batch.truncated, batch.valid, batch.discount(reward_scale.gamma), 1.0
    rewards_to_go = gae(reward_scale(batch), np.zeros_like(is_final), *gae_args)
    return rewards_to_go.ravel(), gae(np.zeros_like(batch.reward), is_final, *gae_args).ravel()


class DemonstrationDataset:
    """Shuffles, splits and scores demonstrated steps. Nothing is padded, so batch norm sees only real steps.

    A recurrent agent gets whole episodes concatenated, and its memory runs them in parallel.
    """

    def __init__(self, steps: Tree, agent: ActorCriticAgent) -> None:
        self._steps, self._agent = steps, agent
        self.observation, self.mask = leaves(steps.observation), steps.mask if "mask" in steps else None
        self.valid = np.flatnonzero(steps.valid)
        self.episode = np.cumsum(steps.first) - 1
        """The episode index of each step."""
        self.min_microbatch_size = int(np.bincount(self.episode).max()) if agent.state_size else 1

    def shuffled(self, generator: np.random.Generator) -> Array:
        """The indices of the valid steps in random order. A recurrent agent's episodes stay intact."""
        if not self._agent.state_size:
            return generator.permutation(self.valid)
        positions = generator.permutation(self.episode[-1] + 1)
        return self.valid[np.argsort(positions[self.episode[self.valid]], kind="stable")]

    def with_history(self, indices: Array) -> Array:
        """Returns sorted `indices`, extended to whole episodes for a recurrent agent."""
        if not self._agent.state_size:
            return indices
        return np.flatnonzero(np.isin(self.episode, self.episode[indices]))

    def split(self, indices: Array, max_size: int) -> Iterator[Array]:
        """Splits `indices` into batches of up to `max_size`, or more to keep a recurrent episode whole."""
        if not self._agent.state_size:
            # Use near-equal sizes, so that no gradient step is based on a few leftover samples.
            yield from np.array_split(indices, math.ceil(len(indices) / max_size))
            return
        cuts, start = np.flatnonzero(self._steps.first[indices]), 0
        cuts = np.append(cuts[cuts < len(indices) - 1], len(indices))  # batch norm needs at least two samples
        while start < len(indices):
            first_cut = np.searchsorted(cuts, min(start + 2, len(indices)))
            stop = cuts[max(first_cut, np.searchsorted(cuts, start + max_size, "right") - 1)]
            yield indices[start:stop]
            start = stop

    def score(self, indices: Array) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the action's log-probability, the entropy and the value for one batch from `split`."""
        agent, steps, past = self._agent, self._steps, None
        if agent.state_size:
            state, column = np.zeros((1, agent.state_size), np.float32), indices[:, None]
            before = column[:-1]
            past = past_along(agent, state, steps.first[column], steps.action[before], steps.reward[before])

        def take(field: Array) -> Tensor:
            return to_device(field[indices], agent.device)

        action: Any = [*map(take, leaves(steps.action))]
        action = action if isinstance(steps.action, Tree) else action[0]
        mask = None if self.mask is None else take(self.mask)
        return agent.score([*map(take, self.observation)], mask, action, past)
