"""Behaviour cloning: fitting an agent to demonstrations, as a start for PPO or A2C."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlkit import checks, seeding
from rlkit.agents import ActorCriticAgent
from rlkit.algos import memory, observing
from rlkit.algos.base import checked_stats
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.returns import gae
from rlkit.algos.reward_scale import RewardScale
from rlkit.buffers import Array, Batch, Tree, leaves, require_memory, to_device
from rlkit.errors import UsageError
from rlkit.experiments.demonstration_rows import DemonstrationRows
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.runners import checkpoint_format, checkpoints
from rlkit.system.files import PathLike
from rlkit.system.resources import float32_by_default, torch_threads

# An action this unlikely has been masked out.
_ILLEGAL_LOG_PROB = -1e19
# For its return, its episode and its place in an epoch, and the sums that those come from.
_BYTES_A_ROW = 80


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
    with float32_by_default():
        means = _fit(agent, demonstrations.steps, given)
    stats = checked_stats(means, 0)
    if path:
        config = {"algorithm": "cloning", **demonstrations.config}
        meta = {"steps": 0, "score": None, "tags": {}, "config": config}
        meta |= checkpoints.describe_agent(agent)
        checkpoints.note_as_own(meta)
        checkpoint_format.write(path, meta, {"agent": agent.state_dict()})
    return stats


def _fit(agent: ActorCriticAgent, steps: Tree, given: CloneSettings) -> dict[str, float]:
    needs = {"returns and indices": len(steps.valid) * _BYTES_A_ROW}
    require_memory("cloning", needs, "Record fewer episodes: {:.0%} of these would fit.".format)
    agent.settle()
    observing.prepare(agent, agent.normalizes_by_default)
    agent.is_untrained = False
    memory.require_room_to_learn(agent, has_target=False)
    rows = DemonstrationRows(steps, agent)
    optimizer, generator = (
        Optimizer(agent.named_parameters, 1.0),
        seeding.generator(agent.seed, seeding.Stream.MINIBATCHES),
    )
    optimizer.prepare()
    at_once = memory.rows_at_once(agent, min(given.minibatch_size, len(rows.valid)), rows.least_at_once)
    if not agent.own_module:
        for part in rows.parts(rows.valid, at_once):
            agent.observe(rows.observation, part, rows.mask)
        observing.observe_previous(agent, leaves(steps.action), steps.reward, rows.valid)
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
