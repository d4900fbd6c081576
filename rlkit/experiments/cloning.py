"""Behaviour cloning: fitting an agent to demonstrations, as a start for PPO or A2C."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import seeding
from rlkit.agents import ActorCriticAgent
from rlkit.algos import memory, normalization
from rlkit.algos.base import checked_stats
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.returns import gae
from rlkit.algos.reward_statistics import RewardScale
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device
from rlkit.checkpoints import contents, file_format
from rlkit.errors import UsageError
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.settings import (
    Count,
    Fraction,
    NonNegative,
    Settings,
)
from rlkit.system.files import PathLike
from rlkit.system.resources import float32_by_default, torch_threads

# An action this unlikely has been masked out.
_ILLEGAL_LOG_PROB = -1e19
# For its return, its episode and its place in an epoch, and the sums that those come from.
_BYTES_PER_ROW = 80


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


def clone(
    agent: ActorCriticAgent, demonstrations: Demonstrations, out: PathLike | None = None, **settings: Any
) -> dict[str, float]:
    """Fit the policy to the actions, and the value to the returns in the scale that PPO gives them.

    `out` is a new folder for the weights, which `--init` and `load_policy` take. `settings` are the fields
    of `CloneSettings`. Gives the last epoch's mean log-probability, entropy and squared value error.
    """
    given, path = CloneSettings.from_keywords(settings), file_format.new_path(out) if out else None
    if not isinstance(agent, ActorCriticAgent):
        raise UsageError(f"Cloning fits an ActorCriticAgent, not {type(agent).__name__}.")
    if difference := agent.spec.difference(demonstrations.spec):
        raise UsageError(f"The agent was built for another env: in the demonstrations, {difference}.")
    with float32_by_default():
        means = _fit(agent, demonstrations.steps, given)
    stats = checked_stats(means, 0)
    if path:
        config = {"algorithm": "cloning", **demonstrations.config}
        meta = {"steps": 0, "score": None, "tags": {}, "config": config}
        meta |= contents.describe_agent(agent)
        contents.note_as_own(meta)
        file_format.write(path, meta, {"agent": agent.state_dict()})
    return stats


def _fit(agent: ActorCriticAgent, steps: Tree, given: CloneSettings) -> dict[str, float]:
    needs = {"returns and indices": len(steps.valid) * _BYTES_PER_ROW}
    require_memory("cloning", needs, "Record fewer episodes: {:.0%} of these would fit.".format)
    agent.settle()
    normalization.prepare(agent, agent.normalizes_by_default)
    agent.is_untrained = False
    memory.require_room_to_learn(agent, has_target=False)
    rows = DemonstrationDataset(steps, agent)
    optimizer, generator = (
        Optimizer(agent.named_parameters, 1.0),
        seeding.generator(agent.seed, seeding.Stream.MINIBATCHES),
    )
    optimizer.prepare()
    at_once = memory.microbatch_size(agent, min(given.minibatch_size, len(rows.valid)), rows.least_at_once)
    if not agent.own_module:
        for part in rows.parts(rows.valid, at_once):
            normalization.observe_inputs(agent, rows.observation, part, rows.mask)
        normalization.observe_previous(agent, leaves(steps.action), steps.reward, rows.valid)
    rewards_to_come, final_discount = _returns(steps, given.gamma)
    finals = np.flatnonzero(~steps.valid)

    @torch.no_grad()
    def scored(picked: Array, figure: int) -> Array:
        found = np.zeros(len(steps.valid), np.float32)
        for part in rows.parts(rows.with_their_past(picked), at_once):
            found[part] = rows.score(part)[figure].numpy(force=True)
        return found[picked]

    def gradient(minibatch: Array, returns: Array) -> torch.Tensor:
        """Gives the sums of the three figures."""
        optimizer.flat_grad.zero_()
        sums = torch.zeros(3, device=agent.device)
        for part in rows.parts(minibatch, at_once):
            log_prob, entropy, value = rows.score(part)
            error = (value - to_device(returns[part], agent.device)).square()
            ((0.5 * error - log_prob - given.entropy_coef * entropy).sum() / len(minibatch)).backward()
            sums += torch.stack([log_prob, entropy, error]).detach().sum(1)
        return sums

    with torch_threads(agent.useful_threads):
        if n_illegal := np.count_nonzero(scored(rows.valid, 0) < _ILLEGAL_LOG_PROB):
            raise UsageError(
                f"{n_illegal} of the demonstrated actions are illegal. Let the policy heed its mask."
            )
        final_values = np.zeros(rows.episode[-1] + 1, np.float32)
        for epoch in range(given.epochs):
            if len(finals):  # a truncated episode is worth what the value says so far of where it was cut
                final_values[rows.episode[finals]] = scored(finals, 2)
            returns = rewards_to_come + final_discount * final_values[rows.episode]
            sums = torch.zeros(3, device=agent.device)
            with agent.training_layers(int(generator.integers(2**63))):
                for minibatch in rows.parts(rows.shuffled(generator), given.minibatch_size):
                    sums += gradient(minibatch, returns)
                    optimizer.step(given.lr * (1 - epoch / given.epochs))
    return dict(zip(("log_prob", "entropy", "value_loss"), (sums / len(rows.valid)).tolist(), strict=True))


def _returns(steps: Tree, gamma: float) -> tuple[Array, Array]:
    """Each row's return [N] in two terms: its episode's scaled rewards from there on, and the discount of
    the final observation's value, which is 0 unless the episode was truncated."""
    names = {"first", "reward", "terminated", "truncated", "valid", "duration"} & steps.keys()
    batch = Batch(observation=None, mask=None, action=None, **{name: steps[name][:, None] for name in names})
    is_final = np.vstack([~batch.valid, [False]]).astype(np.float32)
    rest = batch.terminated, batch.truncated, batch.valid, batch.discount(gamma), 1.0
    rewards_to_come = gae(RewardScale(gamma)(batch), np.zeros_like(is_final), *rest)
    return rewards_to_come.ravel(), gae(np.zeros_like(batch.reward), is_final, *rest).ravel()


class DemonstrationDataset:
    """Nothing is padded, so batch norm sees only real steps.

    A recurrent agent gets whole episodes end to end, and its memory runs them side by side.
    """

    def __init__(self, steps: Tree, agent: ActorCriticAgent) -> None:
        self._steps, self._agent = steps, agent
        self.observation, self.mask = leaves(steps.observation), steps.mask if "mask" in steps else None
        self.valid = np.flatnonzero(steps.valid)
        self.episode = np.cumsum(steps.first) - 1
        """Each row's episode."""
        self.least_at_once = int(np.bincount(self.episode).max()) if agent.state_size else 1

    def shuffled(self, generator: np.random.Generator) -> Array:
        """Each valid row once."""
        if not self._agent.state_size:
            return generator.permutation(self.valid)
        places = generator.permutation(self.episode[-1] + 1)
        return self.valid[np.argsort(places[self.episode[self.valid]], kind="stable")]

    def with_their_past(self, rows: Array) -> Array:
        """These rows in order, and all others that the agent needs to score them."""
        if not self._agent.state_size:
            return rows
        return np.flatnonzero(np.isin(self.episode, self.episode[rows]))

    def parts(self, rows: Array, most: int) -> Iterator[Array]:
        """Of at most `most` rows each, as far as that splits no episode of a recurrent agent."""
        if not self._agent.state_size:
            # Near-equal, so that no gradient step rests on a few leftovers.
            yield from np.array_split(rows, math.ceil(len(rows) / most))
            return
        cuts, start = np.flatnonzero(self._steps.first[rows]), 0
        cuts = np.append(cuts[cuts < len(rows) - 1], len(rows))  # since batch norm cannot take a lone row
        while start < len(rows):
            soonest = np.searchsorted(cuts, min(start + 2, len(rows)))
            stop = cuts[max(soonest, np.searchsorted(cuts, start + most, "right") - 1)]
            yield rows[start:stop]
            start = stop

    def score(self, rows: Array) -> tuple[Tensor, Tensor, Tensor]:
        """The demonstrated action's log-probability, the entropy and the value of one of the `parts`."""
        agent, steps, past = self._agent, self._steps, None
        if agent.state_size:
            state, column = np.zeros((1, agent.state_size), np.float32), rows[:, None]
            before = column[:-1]
            past = agent.past_along(state, steps.first[column], steps.action[before], steps.reward[before])

        def take(field: Array) -> Tensor:
            return to_device(field[rows], agent.device)

        action: Any = [*map(take, leaves(steps.action))]
        action = action if isinstance(steps.action, Tree) else action[0]
        mask = None if self.mask is None else take(self.mask)
        return agent.score([*map(take, self.observation)], mask, action, past)
