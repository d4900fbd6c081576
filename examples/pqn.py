"""An algorithm of your own in one file: PQN (Gallici et al., 2024), on Taxi with its action masks.

It is Q-learning with no replay and no target network. Layer norm and Q(lambda) returns keep it stable.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rlkit

STEPS = 300_000


@dataclass(frozen=True)
class PQNSettings(rlkit.AlgoSettings):
    """PQN. On the command line each field is a flag, such as --algo.q-lambda."""

    max_grad_norm: float = 10.0
    epochs: int = 4
    minibatch_size: int = 256
    gamma: float = 0.99
    q_lambda: float = 0.65
    """0 trusts the next step's value, 1 trusts the sampled returns."""
    exploration_steps: int = 100_000
    """Epsilon falls from 1 to 0.02 over these."""


class LayerNormAgent(rlkit.QAgent):
    """Normalises the output of each dense hidden layer."""

    def __init__(self, spec: rlkit.EnvSpec, **settings: Any) -> None:
        super().__init__(spec, **settings)
        layers = self.actions.layers  # the MLP from the features to the Q-values
        for i, layer in enumerate(layers[:-1]):
            layers[i] = nn.Sequential(layer, nn.LayerNorm(layer.out_features))


class PQN(rlkit.Algo):
    name = "pqn"
    Settings = PQNSettings
    Agent = LayerNormAgent

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        """For the command line. At a constant rate, the greedy policy keeps a few loops in rare states."""
        return {"n_envs": 32, "horizon": 32, "algo": {"lr": rlkit.Linear(3e-3, 1e-4, steps or STEPS)}}

    def __init__(self, agent: LayerNormAgent, **settings: Any) -> None:
        super().__init__(agent, **settings)
        self.rollout = rlkit.Rollout(agent, self.settings.minibatch_size)
        self.first_action = int(agent.spec.action_space.start)

    def loss(self, minibatch: rlkit.Minibatch) -> tuple[Tensor, dict[str, Any]]:
        values, _ = self.agent(minibatch.observation, minibatch.mask, minibatch.past)
        taken = values.gather(1, minibatch.action[:, None] - self.first_action)[:, 0]
        loss = (minibatch.weight * (taken - minibatch.target).square()).mean()
        return loss, {"loss": loss, "q_mean": (minibatch.weight * taken).mean()}

    def learn(self, batch: rlkit.Batch) -> dict[str, float]:
        if batch.steps:
            self.rollout.load(batch)
            (best,) = self.rollout.map(self.best_value)
            self.rollout.add(target=self.returns(batch, best))
            generator = self.generator()
            for _ in range(self.settings.epochs):
                for minibatch in self.rollout.minibatches(generator):
                    self.gradient_step(minibatch)
        return {}

    def explore(self) -> dict[str, float]:
        epsilon = rlkit.Linear(1.0, 0.02, self.settings.exploration_steps)(self.steps)
        self.agent.explore(epsilon)
        return {"epsilon": epsilon}

    def best_value(self, minibatch: rlkit.Minibatch) -> Tensor:
        """[N], of the best legal action."""
        values, _ = self.agent(minibatch.observation, minibatch.mask, minibatch.past)
        return (values if minibatch.mask is None else values.masked_fill(~minibatch.mask, -torch.inf)).amax(1)

    def returns(self, batch: rlkit.Batch, best: np.ndarray) -> np.ndarray:
        """Q(lambda) returns [T, B], from the best values [T + 1, B]. An invalid row keeps its value."""
        lam, returns = self.settings.q_lambda, best.copy()
        discount = np.broadcast_to(batch.discount(self.settings.gamma), batch.reward.shape)
        for t in reversed(range(len(batch.reward))):
            ahead = np.where(batch.terminated[t], 0, lam * returns[t + 1] + (1 - lam) * best[t + 1])
            returns[t] = np.where(batch.valid[t], batch.reward[t] + discount[t] * ahead, best[t])
        return returns[:-1]


def main() -> None:
    sampler = rlkit.SerialSampler("Taxi-v4", n_envs=32, horizon=32, seed=0)
    agent = LayerNormAgent(sampler.spec, seed=0)
    rlkit.Runner(sampler, agent, PQN(agent, lr=rlkit.Linear(3e-3, 1e-4, STEPS))).train(steps=STEPS)

    mean = rlkit.evaluate(agent, "Taxi-v4", episodes=1_000).return_mean
    print(f"Mean return over 1,000 episodes: {mean:.2f}.")
    if mean < 7:
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
