import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlkit import Batch, Linear, UsageError
from rlkit.algos.optimizer import Optimizer
from rlkit.algos.returns import discounted_sums, explained_variance, gae
from rlkit.algos.reward_statistics import RewardScale
from rlkit.algos.schedules import as_schedule
from tests.toys import Counter, parts


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


def flags(*values):
    return column(*values, dtype=bool)


def test_gae_of_every_row_by_hand():
    # Errors: 1 + 2 - 2 = 1, then 2 + 3 - 4 = 1, then 3 + 5 - 6 = 2. Traces decay by 1/4.
    no = flags(0, 0, 0)
    advantage = gae(column(1, 2, 3), column(2, 4, 6, 10), no, no, ~no, gamma=0.5, lam=0.5)
    assert advantage.ravel().tolist() == [1.375, 1.5, 2]


def test_gae_at_episode_ends_by_hand():
    # Row 1 is truncated: 2 + 0.5 * V(final) - 4 = 3. Row 3 is terminated: 5 - 1 = 4.
    reward, value = column(1, 2, 99, 5, 1), column(2, 4, 10, 1, 8, 6)
    advantage = gae(reward, value, flags(0, 0, 0, 1, 0), flags(0, 1, 0, 0, 0), flags(1, 1, 0, 1, 1), 0.5, 0.5)
    assert advantage.ravel().tolist() == [1.75, 3, 0, 4, -4]


def test_v_trace_by_hand():
    # The errors are 1, 1 and 2 as above. Each trace is also cut by the trust in the action that follows.
    no, trust = flags(0, 0, 0), column(0, 0.5, 0.25)
    advantage = gae(column(1, 2, 3), column(2, 4, 6, 10), no, no, ~no, 0.5, 0.5, trust)
    assert advantage.ravel().tolist() == [1 + 1.125 / 8, 1 + 2 / 16, 2]


@pytest.mark.parametrize("seed", range(5))
def test_gae_with_lambda_one_is_the_bootstrapped_return(seed):
    rng = np.random.default_rng(seed)
    reward, value, ending = rng.normal(size=(20, 3)), rng.normal(size=(21, 3)), rng.random((20, 3))
    terminated, truncated, valid = ending < 0.15, ending > 0.85, np.ones((20, 3), bool)
    for row in range(1, 20):
        valid[row] = ~(truncated[row - 1] & valid[row - 1])
    valid[rng.integers(10, 21) :] = False  # cut short
    advantage = gae(reward, value, terminated, truncated, valid, 0.9, 1.0)

    def return_from(row, env):
        if terminated[row, env]:
            return reward[row, env]
        goes_on = row < 19 and valid[row + 1, env]
        return reward[row, env] + 0.9 * (return_from(row + 1, env) if goes_on else value[row + 1, env])

    for row, env in np.argwhere(valid):
        assert advantage[row, env] + value[row, env] == pytest.approx(return_from(row, env))
    assert not advantage[~valid].any()


def test_discounted_sums_by_hand():
    sums, carry = discounted_sums(
        column(1, 2, 99, 4, 99), flags(0, 1, 0, 0, 0), flags(1, 1, 0, 1, 0), 0.5, np.array([6])
    )
    assert sums[[0, 1, 3], 0].tolist() == [4, 4, 4]
    assert carry.tolist() == [4]


def test_reward_scale_by_hand():
    def batch(reward, valid):
        return Batch(None, None, None, reward, flags(0, 0), flags(0, 0), valid, None)

    scale = RewardScale(gamma=0.5)
    assert scale(batch(column(0, 0), flags(1, 1))).tolist() == [[0], [0]]
    # The returns are 0, 0, 6 and 8, whose root mean square is 5.
    assert scale(batch(column(6, 5), flags(1, 1))).ravel().tolist() == pytest.approx([1.2, 1])
    assert scale(batch(column(1, 1e9), flags(1, 0)))[0, 0] == pytest.approx(0.2)


def test_explained_variance_by_hand():
    assert explained_variance(np.array([1.0, 3.0]), np.array([0.0, 4.0])) == 0.75
    assert explained_variance(np.array([1.0, 3.0]), np.array([2.0, 2.0])) == 0


def ppo_loss(ratio, advantage):
    """Its statistics, and the gradient of the rows' summed loss at their log-probabilities."""
    _, agent, algo = parts(Counter, algo={"value_coef": 0.25})
    algo.clip_range.fill_(0.2)
    algo.entropy_coef.fill_(0.5)
    log_prob, ones = torch.tensor(ratio).log().requires_grad_(), torch.ones(len(ratio))
    agent.score = lambda *_: (log_prob, 3 * ones, 5 * ones)
    fields = {"weight": ones, "advantage": torch.tensor(advantage), "old_log_prob": 0 * ones, "target": ones}
    loss, stats = algo.loss(SimpleNamespace(observation=None, mask=None, action=None, past=None, **fields))
    stats = {name: value.item() for name, value in (stats | {"loss": loss}).items()}
    return stats, torch.autograd.grad(len(ratio) * loss, log_prob)[0].tolist()


def test_ppo_losses_by_hand():
    stats, gradient = ppo_loss([1.5, 1.5, 0.5, 0.5, 1.1], [2.0, -2, 2, -2, 10])
    assert stats["policy_loss"] == pytest.approx(-(2.4 - 3 + 1 - 1.6 + 11) / 5)
    assert stats["loss"] == pytest.approx(-1.96 + 0.25 * 4**2 - 0.5 * 3)
    assert gradient == pytest.approx([0, 3, -1, 0, -11])
    assert stats["clip_fraction"] == pytest.approx(0.8)
    assert ppo_loss([2.0, 0.5], [0.0, 0])[0]["approx_kl"] == pytest.approx(0.25)


def test_schedules():
    schedule = Linear(1.0, 0.2, steps=100)
    assert [schedule(steps) for steps in (0, 25, 100, 999)] == pytest.approx([1, 0.8, 0.2, 0.2])
    assert as_schedule("lr", str(schedule)) == as_schedule("lr", "linear:1:.2:1e2") == schedule
    with pytest.raises(UsageError, match="linear:START:END:STEPS"):
        as_schedule("lr", "linear:1:0")


@pytest.mark.parametrize("max_norm", [0.1, math.inf])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_adam_equals_torchs(max_norm, device):
    torch.manual_seed(0)
    ours = torch.nn.Conv2d(3, 4, 2).to(device, memory_format=torch.channels_last)
    theirs, images = copy.deepcopy(ours), torch.randn(5, 2, 3, 4, 4).to(device)
    adam = Optimizer(ours.named_parameters, max_norm, eps=1e-5)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for step, batch in enumerate(images):
        if step == 3:
            ours.to(memory_format=torch.contiguous_format)  # moves the weights, as a change of device does
        adam.prepare()
        adam.flat_grad.zero_()
        reference.zero_grad()
        for module in (ours, theirs):
            module(batch).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm)
        reference.step()
        assert float(adam.step(0.01)) == pytest.approx(norm.item(), rel=1e-4)
        ours.bias.grad[0] = math.inf
        assert float(adam.step(0.01)) == math.inf  # and it is skipped
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
