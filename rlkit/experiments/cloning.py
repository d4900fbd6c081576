"""Behaviour cloning: fitting an agent to demonstrations, as a start for PPO or A2C."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlkit import checks, seeding
from rlkit.agents import ActorCriticAgent
from rlkit.algos.adam import ClippedAdam
from rlkit.algos.base import checked_stats
from rlkit.algos.returns import gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.algos.rows import Rows, Sequences
from rlkit.errors import UsageError
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.runners import checkpoint_format, checkpoints
from rlkit.system.files import PathLike
from rlkit.system.resources import torch_threads

# An action this unlikely has been masked out.
_ILLEGAL_LOG_PROB = -1e19


@dataclass(frozen=True)
class CloneSettings:
    epochs: int = 20
    """Passes over the demonstrations."""
    lr: float = 2e-3
    """Adam's first learning rate. It falls to 0."""
    minibatch_size: int = 256
    """The most steps in one gradient step."""
    entropy_coef: float = 0.05
    """Weight of an entropy bonus, which leaves PPO something to explore with."""
    gamma: float = 0.99
    """The discount of the returns that the value is fitted to. Use that of the run to come."""

    def __post_init__(self) -> None:
        checks.fields(self, checks.count, "epochs", "minibatch_size")
        checks.fields(self, checks.number, "lr", "entropy_coef")
        checks.fields(self, checks.fraction, "gamma")


def clone(
    agent: ActorCriticAgent, demonstrations: Demonstrations, out: PathLike | None = None, **settings: Any
) -> dict[str, float]:
    """Fit the policy to the actions, and the value to the returns in the scale that PPO gives them.

    `out` is a new folder for the weights, which `--init` and `load_policy` take. `settings` are the fields
    of `CloneSettings`. Gives the last epoch's mean log-probability, entropy and squared value error.
    """
    checks.known("setting", settings, checks.field_names(CloneSettings))
    given, path = CloneSettings(**settings), checkpoint_format.new_path(out) if out else None
    if not isinstance(agent, ActorCriticAgent):
        raise UsageError(f"Cloning fits an ActorCriticAgent, not {type(agent).__name__}.")
    if difference := agent.spec.difference(demonstrations.spec):
        raise UsageError(f"The agent was built for another env: in the demonstrations, {difference}.")
    batch, size = demonstrations.as_batch(), given.minibatch_size
    if agent.state_size:
        batch = replace(batch, state=np.zeros((batch.valid.shape[1], agent.state_size), np.float32))
    rows = Sequences(batch, agent, size) if agent.state_size else Rows(batch, agent.device, size)
    if not agent.own_module:
        agent.observe(rows.raw_observation, rows.valid, rows.raw_mask)
    reward, flags = RewardScale(given.gamma)(batch), (batch.terminated, batch.truncated, batch.valid)
    no_values = np.zeros(batch.first.shape, np.float32)
    returns = rows.place(gae(reward, no_values, *flags, batch.discount(given.gamma), 1.0).ravel())
    optimizer, generator = ClippedAdam(agent, 1.0), seeding.generator(agent.seed, seeding.Stream.MINIBATCHES)
    optimizer.prepare()
    with torch_threads(agent.useful_threads):
        with torch.no_grad():
            n_illegal = np.count_nonzero(rows.scored(agent.score)[0][batch.valid] < _ILLEGAL_LOG_PROB)
        if n_illegal:
            raise UsageError(
                f"{n_illegal} of the demonstrated actions are illegal. Let the policy heed its mask."
            )
        for epoch in range(given.epochs):
            sums = torch.zeros(3, device=agent.device)
            for picked in rows.minibatches(generator):
                padded, _, counted, past = rows.padded(picked)
                log_prob, entropy, value = agent.score(*rows.take(padded), past)
                figures = torch.stack([log_prob, entropy, (value - returns[padded]).square()])[:, counted]
                optimizer.zero_grad()
                (0.5 * figures[2] - figures[0] - given.entropy_coef * figures[1]).mean().backward()
                optimizer.step(given.lr * (1 - epoch / given.epochs))
                sums += figures.detach().sum(1)
    means = dict(zip(("log_prob", "entropy", "value_loss"), (sums / batch.steps).tolist(), strict=True))
    stats = checked_stats(means, 0)
    if path:
        config = {"algorithm": "cloning", **demonstrations.config}
        meta = {"steps": 0, "score": None, "tags": {}, "config": config}
        checkpoint_format.write(path, meta | checkpoints.describe_agent(agent), {"agent": agent.state_dict()})
    return stats
