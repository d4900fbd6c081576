import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import PPO, ActorCriticAgent, NotEnoughMemoryError
from rlkit.samplers import parallel
from tests.toys import Counter, Masked, arrays_of, wait_until

pytestmark = pytest.mark.parametrize("make_sampler", ["async", "async-server"], indirect=True)


@pytest.mark.parametrize("env", [Masked, "Pendulum-v1"])
def test_log_probabilities_are_those_of_the_weights_and_normaliser_that_acted(make_sampler, env):
    sampler = make_sampler(env, 3, 20)
    agent = ActorCriticAgent(sampler.spec, seed=0)
    algo, versions = PPO(agent, lr=0.01), []
    for turn in range(4):
        versions.append(copy.deepcopy(agent))
        batch = sampler.collect(agent)
        assert batch.lag == min(turn, 1)
        observation, action = (torch.tensor(x[:20]).flatten(0, 1) for x in (batch.observation, batch.action))
        mask = None if batch.mask is None else torch.tensor(batch.mask[:20]).flatten(0, 1)
        matches = [
            np.allclose(
                version.score([observation], mask, action)[0].detach(), batch.log_prob.ravel(), atol=1e-4
            )
            for version in versions
        ]
        assert np.flatnonzero(matches).tolist() == [turn - batch.lag]
        algo.update(batch)


def test_sampling_goes_on_for_one_batch_and_leaves_the_borrowed_one_alone(make_sampler, tmp_path):
    sampler = make_sampler(lambda: Counter(change=lambda env, _: (tmp_path / str(env.total)).touch()), 1, 5)
    batch = sampler.collect(ActorCriticAgent(sampler.spec))
    before = arrays_of(batch)
    assert wait_until(Path("10").exists, 30)
    assert not wait_until(Path("11").exists, 0.3)
    assert sampler.steps == 5
    for now, then in zip(arrays_of(batch), before, strict=True):
        np.testing.assert_array_equal(now, then)


def test_the_learner_keeps_off_the_cores_of_the_others(make_sampler, monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 16)
    sampler = make_sampler(Counter)  # with 2 workers; a server takes half of the rest
    assert (
        sampler.collect(ActorCriticAgent(sampler.spec)).free_cores
        == {"workers": 14, "server": 7}[sampler.settings.inference]
    )


def test_both_buffers_are_checked_together(make_sampler):
    with pytest.raises(NotEnoughMemoryError, match=r"buffer 1\.observation\n.*buffer 2\.observation"):
        make_sampler("CartPole-v1", horizon=10**12)
