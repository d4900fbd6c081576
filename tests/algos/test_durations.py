import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlkit import A2C, EnvError, UsageError
from rlkit.algos.returns import gae
from tests.toys import Counter, first_batch, parts, weights


def timed(duration=lambda env: env.t):
    return Counter(change=lambda env, result: [*result[:4], {"took": duration(env)}])


def test_gae_with_durations_by_hand():
    no, reward, value = np.zeros((2, 1), bool), np.array([[1.0], [2]]), np.array([[1.0], [4], [16]])
    # Step 1 takes 3: 2 + 16 / 8 - 4 = 0. Step 0 takes 1: 1 + 4 / 2 - 1 = 2. With 32 at the end, 2 and 2.5.
    discount = 0.5 ** np.array([[1], [3]])
    assert gae(reward, value, no, no, ~no, discount, 0.5).tolist() == [[2], [0]]
    assert gae(reward, value + [[0], [0], [16]], no, no, ~no, discount, 0.5).tolist() == [[2.5], [2]]  # noqa: RUF005


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_durations_reach_the_batch(mode):
    env = (lambda num_envs: SyncVectorEnv([timed] * num_envs, autoreset_mode=mode)) if mode else timed
    batch = first_batch(env, duration_key="took")
    assert batch.discount(0.5)[:, 0][batch.valid[:, 0]][:5].tolist() == [0.5, 0.25, 0.125, 0.5, 0.25]


def test_ppo_takes_two_units_of_time_as_gamma_squared():
    def trained(gamma, **options):
        sampler, agent, algo = parts(lambda: timed(lambda _: 2), algo={"gamma": gamma}, **options)
        algo.update(sampler.collect(agent))
        return weights(agent)

    assert torch.equal(trained(0.5, duration_key="took"), trained(0.25))
    assert not torch.equal(trained(0.5), trained(0.25))


@pytest.mark.parametrize("duration", [-1, float("nan"), None, "3"])
def test_a_bad_duration_is_named(duration):
    with pytest.raises(EnvError, match=r"step 1 .*info\['took'\] is .* at least 0"):
        first_batch(lambda: timed(lambda _: duration), duration_key="took")


def test_a2c_takes_one_plain_policy_gradient_step_a_batch():
    sampler, agent, _ = parts(lambda: Counter(1), 8, 64)
    options = {"normalize_advantages": False, "normalize_rewards": False, "normalize_observations": False}
    algo = A2C(agent, lr=0.0, value_coef=0.0, entropy_coef=0.0, max_grad_norm=float("inf"), **options)
    algo.update(batch := sampler.collect(agent))
    observation, action = (
        torch.tensor(batch.observation[:-1]).flatten(0, 1),
        torch.tensor(batch.action).flatten(),
    )
    log_prob, _, value = agent.score([observation], None, action)
    bias = agent.model.policy.layers[-1].bias
    torch.testing.assert_close(
        bias.grad, torch.autograd.grad(-(log_prob * (1 - value.detach())).mean(), bias)[0]
    )
    assert algo.updates == 1
    with pytest.raises(UsageError, match="Unknown A2C setting 'epochs'"):
        A2C(agent, epochs=4)
