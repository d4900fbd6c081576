import numpy as np
import pytest
import torch

from rlkit import UsageError
from rlkit.distributions import Beta, Gaussian, SquashedGaussian
from tests.distributions.test_distributions import samples

LOW, HIGH = [2.0], [6.0]
CASES = {
    "gaussian": (Gaussian(LOW, HIGH, -2.0), [0.3]),
    "squashed": (SquashedGaussian(LOW, HIGH, -0.3), [0.8]),
    "beta": (Beta(LOW, HIGH), [3.0, -1.0]),
}


@pytest.mark.parametrize("name", CASES)
def test_density_entropy_and_samples_agree(name):
    (distribution, outputs), n = CASES[name], 40_000
    outputs = torch.tensor([outputs])
    grid = (2 + 4 * (np.arange(n, dtype=np.float32) + 0.5) / n)[:, None]
    scores = distribution.score(outputs.repeat(n, 1), None, torch.tensor(grid))
    log_density, entropy = (each.numpy(force=True) for each in scores)
    chance = np.exp(log_density) * 2 / n  # the scaled units span 2
    assert chance.sum() == pytest.approx(1, abs=1e-3)
    assert -(chance * log_density).sum() == pytest.approx(entropy[0], abs=2e-3)
    drawn = samples(distribution, outputs, None, n)
    assert abs(np.searchsorted(np.sort(drawn[:, 0]), grid[:, 0]) / n - chance.cumsum()).max() < 0.01


@pytest.mark.parametrize(("name", "scaled"), [("gaussian", 0.3), ("squashed", np.tanh(0.8))])
def test_a_gaussians_greedy_action_by_hand(name, scaled):
    distribution, outputs = CASES[name]
    assert distribution.greedy(torch.tensor([outputs]), None).item() == pytest.approx(4 + 2 * scaled)


def test_beta_by_hand():
    outputs = torch.tensor([[2.0, 1.0]]).expm1().log()  # alpha 3 and beta 2: 12 x^2 (1 - x)
    assert Beta(LOW, HIGH).score(outputs, None, torch.tensor([[5.0]]))[0].exp() == pytest.approx(27 / 16 / 2)
    assert Beta(LOW, HIGH).greedy(outputs, None).item() == pytest.approx(2 + 4 * 3 / 5)


@pytest.mark.parametrize("name", ["squashed", "beta"])
def test_actions_on_the_bounds_have_finite_gradients(name):
    distribution = CASES[name][0]
    outputs = (torch.tensor([[50.0], [-50]]) * torch.ones(distribution.size)).requires_grad_()
    sum(distribution.score(outputs, None, torch.tensor([LOW, HIGH]))).sum().backward()
    assert outputs.grad.isfinite().all()
    with pytest.raises(UsageError, match="dimension 1 has none"):
        type(distribution)([0, 0], [1, np.inf])
