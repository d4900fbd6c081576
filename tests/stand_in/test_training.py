"""Every algorithm in every local mode on the stand-in, and how often each waits and copies."""

import numpy as np
import pytest

from rlkit import DQN, PPO, SAC
from rlkit.algos import ALGORITHMS
from rlkit.buffers import leaves
from tests.capture.pairs import boxed, graphs, make, parameters
from tests.stand_in import counted
from tests.toys import Masked, Orders

pytestmark = [pytest.mark.stand_in, pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")]

ON_DEVICE = {"device": "cuda"}
FAMILIES = {"discrete": (Masked, "ppo", "a2c", "dqn", "r2d1"), "box": (boxed, "ddpg", "td3", "sac")}


def warmed_up(kind, env=None, agent=None, **settings):
    sampler, algo = make(kind, env, ON_DEVICE | (agent or {}), compile=True, **settings)
    for _ in range(3):
        algo.update(sampler.collect(algo.agent))
    return sampler, algo


def counts_of_an_update(sampler, algo):
    """And its gradient steps."""
    batch, before = sampler.collect(algo.agent), algo.updates
    with counted() as counts:
        algo.update(batch)
    return counts, algo.updates - before


@pytest.mark.parametrize("family", FAMILIES)
def test_every_algorithm_learns_in_every_mode(make_sampler, family):
    env, *names = FAMILIES[family]
    sampler = make_sampler(env)
    for name in names:
        # Graphs take seconds, and the same ones serve each mode.
        compile = sampler.mode == "serial" or (name == "ppo" and sampler.settings.inference != "workers")
        algo = make(ALGORITHMS[name], env, ON_DEVICE, lambda *_, **__: sampler, compile=compile)[1]
        if sampler.mode == "async":
            sampler.collect(algo.agent)  # which the agent before this one gathered
        before = parameters(algo.agent)
        for _ in range(3):
            algo.update(sampler.collect(algo.agent))
        assert (parameters(algo.agent) != before).float().mean() > 0.1
        assert any(graphs(algo)) == compile


@pytest.mark.parametrize(
    ("kind", "env", "agent"), [(PPO, Orders, {"recurrent": "lstm"}), (DQN, Masked, {}), (SAC, boxed, {})]
)
def test_acting_costs_one_upload_and_one_sync(kind, env, agent):
    sampler, algo = warmed_up(kind, env, agent)
    batch, act = sampler.collect(algo.agent), algo.agent.actor(capture=True)
    noise = algo.agent.noise(np.random.default_rng(0), sampler.n_envs).astype(np.float32)
    mask = None if batch.mask is None else batch.mask[0]
    inputs = [leaf[0] for leaf in leaves(batch.observation)], mask, noise, batch.state
    act(*inputs)
    with counted() as counts:
        for _ in range(5):
            act(*inputs)
    assert (counts.pinned_uploads, counts.pageable_uploads, counts.graph_launches) == (5, 0, 5)
    assert (counts.syncs, counts.downloads) == (5, 5)


def test_ppos_minibatch_loop_has_no_sync():
    (few, few_steps), (many, steps) = (counts_of_an_update(*warmed_up(PPO, epochs=n)) for n in (1, 9))
    assert steps == 9 * few_steps
    assert many.graph_launches - few.graph_launches == steps - few_steps
    assert many.syncs == few.syncs


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_an_off_policy_step_costs_at_most_one_pinned_upload_and_no_sync(kind):
    (few, few_steps), (many, steps) = (counts_of_an_update(*warmed_up(kind, replay_ratio=n)) for n in (1, 6))
    assert steps > 4 * few_steps > 0
    assert many.pinned_uploads - few.pinned_uploads <= steps - few_steps
    assert (many.syncs, many.pageable_uploads) == (few.syncs, few.pageable_uploads)
