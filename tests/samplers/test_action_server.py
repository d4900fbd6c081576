"""With the agent on a GPU, the action server lets each worker go at its own pace."""

import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlkit import ActorCriticAgent, EnvError, SerialSampler
from rlkit.samplers import action_server, actor
from tests.toys import Counter, Orders, arrays_of, failing, wait_until

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]
BOTH = pytest.mark.parametrize("make_sampler", ["gpu", "async-server"], indirect=True)
IN_THIS_PROCESS = pytest.mark.parametrize("make_sampler", ["gpu"], indirect=True)


class Stumbling(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.02 * (np.random.default_rng().random() < 0.1))
        return super().step(action)


@BOTH
def test_workers_at_their_own_pace_give_the_serial_batches(make_sampler, monkeypatch):
    # So that in this process, at least, they also meet in the middle of a batch.
    monkeypatch.setattr(actor, "_NOISE_BLOCK", 150)
    monkeypatch.setattr(action_server, "_MAX_ROWS_APART", 5)
    sampler = make_sampler(lambda: Stumbling(Orders()), 5, 20, workers=3)
    serial = SerialSampler(Orders, 5, 20, seed=0)
    memory = {"recurrent": "lstm", "previous_action": True, "previous_reward": True}
    agent = ActorCriticAgent(sampler.spec, seed=0, hidden=[8], device="cuda", **memory)
    for _ in range(2):
        ours, theirs = sampler.collect(agent), serial.collect(agent)
        for found, expected in zip(
            [*arrays_of(ours), ours.state], [*arrays_of(theirs), theirs.state], strict=True
        ):
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("make_sampler", ["async-server"], indirect=True)
def test_their_log_probabilities_are_those_of_their_actions(make_sampler):
    sampler = make_sampler(lambda: Stumbling(gymnasium.make("Pendulum-v1")), 4, 20)
    agent = ActorCriticAgent(sampler.spec, seed=0, device="cuda")
    batch = sampler.collect(agent)
    _, outputs, _ = agent.actor()([np.concatenate(batch.observation[:-1])], None, None)
    expected = agent.log_prob(outputs, None, np.concatenate(batch.action))
    np.testing.assert_allclose(batch.log_prob.ravel(), expected, atol=1e-4)


@IN_THIS_PROCESS
def test_a_waiting_env_holds_up_no_other_worker_and_a_stop_ends_the_batch(make_sampler):
    def make():
        def change(env, _):
            if env.total == 2 and claim("slow"):
                assert wait_until(Path("ahead").exists, 20)
            if env.total == 9:
                Path("ahead").touch()

        return Counter(change=change)

    sampler = make_sampler(make, 4, 2000)
    batch = sampler.collect(ActorCriticAgent(sampler.spec, device="cuda"), stop=Path("ahead").exists)
    steps = batch.valid.sum(0)
    assert 9 <= steps.max() < 100
    np.testing.assert_array_equal(batch.valid, np.arange(2000)[:, None] < steps)


@IN_THIS_PROCESS
def test_an_envs_error_is_raised(make_sampler):
    sampler = make_sampler(failing(1, 4, lambda _: 1 / 0))
    with pytest.raises(EnvError, match=r"env 1 .* step 4 .*ZeroDivision"):
        sampler.collect(ActorCriticAgent(sampler.spec, device="cuda"))


def claim(name):
    """True for the first process that asks."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
