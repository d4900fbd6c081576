"""What test_ranks.py runs on each rank. It is one program, because starting the ranks is the slow part."""

import os
import signal
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

sys.path.append(str(Path(__file__).parents[2]))
import rlkit
from rlkit import distributed
from tests.algos.test_off_policy import SMALL
from tests.toys import Jobs, Masked, Sampled, parts, weights

ONE_STEP = {"epochs": 1, "minibatch_size": 10**6, "max_grad_norm": float("inf")}
KINDS = [{}, {"recurrent": "lstm"}]


def after_two_updates(batches, options):
    _, agent, algo = parts(Sampled, agent=options, algo=ONE_STEP)
    for batch in batches:
        algo.update(batch)
    return torch.cat([parameter.grad.flatten() for parameter in agent.parameters()]), weights(agent)


def columns_of(batch, own):
    fields = "observation", "first", "action", "reward", "terminated", "truncated", "valid"
    state = None if batch.state is None else batch.state[own]
    return replace(batch, state=state, **{name: getattr(batch, name)[:, own] for name in fields})


def same_everywhere(agent):
    return torch.equal(*distributed.all_gather(weights(agent)))


def train(kind, env, folder, iterations, resume=False, agent=None, until=None, stages=(), **settings):
    sampler = rlkit.SerialSampler(env, 2, 16, seed=0)
    agent = kind.Agent(sampler.spec, hidden=[8], seed=distributed.rank(), **agent or {})
    algo = kind(agent, **settings)
    runner = rlkit.Runner(sampler, agent, algo, folder, resume=resume, quiet=True, stages=stages)
    summary = runner.train(iterations=iterations, until=until)
    assert same_everywhere(agent)
    assert summary["steps"] == algo.steps == sum(distributed.all_gather(sampler.steps))
    return weights(agent), summary


wholes = []
for options in KINDS:
    samplers = [parts(Sampled, 6, 16, agent=options, seed=seed) for seed in (1, 2)]
    batches = [sampler.collect(agent) for sampler, agent, _ in samplers]
    wholes.append((batches, after_two_updates(batches, options)))

rlkit.join_ranks()
for options, (batches, expected) in zip(KINDS, wholes, strict=True):
    halves = [
        columns_of(batch, slice(3 * distributed.rank(), 3 * distributed.rank() + 3)) for batch in batches
    ]
    assert len(set(distributed.all_gather(halves[0].steps))) == 2  # so that a plain mean would be wrong
    torch.testing.assert_close(after_two_updates(halves, options), expected, atol=1e-5, rtol=1e-4)

sampler, agent, _ = parts(Sampled)
assert not np.array_equal(*distributed.all_gather(sampler.collect(agent).observation))

for kind, env, settings in (
    (rlkit.PPO, Sampled, {"minibatch_size": 7, "target_kl": 1e-5}),
    (rlkit.A2C, Masked, {"stages": [{"env_args": {"length": 3}, "steps": 150}]}),
    (rlkit.DQN, Masked, SMALL | {"prioritized": True, "normalize_observations": True}),
    (rlkit.SAC, lambda: Sampled(action_space=Box(0, 1, (2,))), SMALL),
):
    train(kind, env, f"{kind.name}-broken", 2, **settings)
    resumed = train(kind, env, f"{kind.name}-broken", 4, resume=True, **settings)[0]
    assert torch.equal(resumed, train(kind, env, f"{kind.name}-whole", 4, **settings)[0])

# Batches of tensors, with their episodes as tables.
sampler = rlkit.DeviceSampler("rlkit_envs:TensorCartPole-v0", 6, 32, seed=0)
agent = rlkit.QAgent(sampler.spec, hidden=[8])
algo = rlkit.DQN(agent, replay_size=999, learning_starts=0, replay_ratio=1)
summary = rlkit.Runner(sampler, agent, algo, "device", quiet=True).train(iterations=2)
assert same_everywhere(agent)
assert summary["steps"] == algo.steps == sum(distributed.all_gather(sampler.steps))
assert summary["episodes"] >= summary["even_episodes"] >= 12

# A condition that only the first rank sees, and then a signal that only the second gets.
assert train(rlkit.PPO, Sampled, "until", 9, until=lambda row: row["iteration"] == 3)[1]["iteration"] == 3


class Steers:
    """It runs on every rank. Only the second asks to stop."""

    calls = 0

    def __call__(self, runner, batch, row):
        self.calls += 1
        runner.sampler.set_attr("level", self.calls)
        if distributed.rank() and self.calls % 2 == 0:
            runner.stop("enough")
        return {"rank": distributed.rank()}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


for resume, calls in ((False, 2), (True, 4)):
    steers, rows = Steers(), []
    runner = rlkit.Runner(*parts(Jobs), "steered", resume=resume, quiet=True, callbacks=[steers])
    assert runner.train(iterations=9, until=rows.append)["stop_reason"] == "enough"
    assert (steers.calls, runner.sampler.get_attr("level")) == (calls, (calls,) * 4)
    assert [row["rank"] for row in rows] == ([] if distributed.rank() else [0.5, 0.5])


class Interrupts(Sampled):
    sent = False

    def step(self, action):
        if distributed.rank() and not Interrupts.sent:
            Interrupts.sent = True
            os.kill(os.getpid(), signal.SIGINT)
        return super().step(action)


with pytest.raises(KeyboardInterrupt) if distributed.rank() else nullcontext():
    assert rlkit.Runner(*parts(Interrupts), "signal", quiet=True).train(iterations=9)["iteration"] == 1
print("all held", flush=True)
