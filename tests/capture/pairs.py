"""The same algorithm twice, captured and eager, for tests to compare."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rlkit import DQN, R2D1, ActorQAgent, SerialSampler
from rlkit.buffers import leaves
from tests.toys import Masked, Sampled

REPLAY = {"replay_size": 999, "learning_starts": 0, "minibatch_size": 16, "replay_ratio": 2}


def boxed():
    return Sampled(action_space=Box(0, 4, (2,)))


def make(kind, env=None, agent=None, sampler=SerialSampler, **settings):
    """A small sampler and algo. An update takes about four gradient steps."""
    sampler = sampler(env or (boxed if kind.Agent is ActorQAgent else Masked), 4, 8, seed=0)
    options = {"seed": 0} | ({} if "model" in (agent or {}) else {"hidden": [8]})
    options |= {"recurrent": "gru"} if issubclass(kind, R2D1) else {}
    small = {"minibatch_size": 16, "epochs": 2} if kind.name == "ppo" else {}
    small |= REPLAY if hasattr(kind.Settings, "replay_size") else {}
    small |= {"epsilon": 0.3, "target_every": 3} if issubclass(kind, DQN) else {}
    small |= {"burn_in": 2} if issubclass(kind, R2D1) else {}
    agent_class = (options := options | (agent or {})).pop("kind", kind.Agent)
    return sampler, kind(agent_class(sampler.spec, **options), **small | settings)


def parameters(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).cpu()


def graphs(algo):
    """How many each objective has built, and then acting."""
    return [each.captured.graphs for each in algo.objectives.values()] + [algo.agent.acting.graphs]


class Pair:
    """Takes the arguments of `make`. Both learn from the batches of the eager one."""

    def __init__(self, *args, tolerance=1e-3, **settings):
        (self.sampler, self.eager), (_, self.captured) = (
            make(*args, compile=compile, **settings) for compile in (False, True)
        )
        self.tolerance = tolerance

    def __iter__(self):
        return iter((self.eager, self.captured))

    def assert_alike(self, updates=1, acting=True, beside=None):
        """Gives the captured one's last statistics. An algo `beside` learns from the same batches."""
        for _ in range(updates):
            batch = self.sampler.collect(self.eager.agent)
            if acting:
                self.assert_act_alike(batch)
            if beside:
                beside.update(batch)
            before = [parameters(algo.agent) for algo in self]
            expected, found = (algo.update(batch) for algo in self)
            assert found == pytest.approx(expected, rel=self.tolerance, abs=self.tolerance / 10)
            theirs, ours = (parameters(algo.agent) - start for algo, start in zip(self, before, strict=True))
            # Adam magnifies the rounding in a gradient that is nearly 0.
            assert (ours - theirs).norm() <= 10 * self.tolerance * theirs.norm()
        assert not any(graphs(self.eager))
        return found

    def assert_act_alike(self, batch):
        actors = [algo.agent.actor(algo.agent.is_captured) for algo in self]
        noise = self.eager.agent.noise(np.random.default_rng(0), batch.valid.size).astype(np.float32)
        for row, own_noise in enumerate(np.split(noise, len(batch.valid))):
            observation = [leaf[row] for leaf in leaves(batch.observation)]
            mask = None if batch.mask is None else batch.mask[row]
            results = (act(observation, mask, own_noise, batch.state) for act in actors)
            expected, found = ([*leaves(action), *rest] for action, *rest in results)
            torch.testing.assert_close(found, expected, rtol=self.tolerance, atol=self.tolerance)
