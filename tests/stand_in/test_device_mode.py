"""Every algorithm in device mode on the stand-in, where a batch must wait only a few times."""

import pytest
from gymnasium.spaces import Box

from rlkit import DeviceSampler
from rlkit.algos import ALGORITHMS
from rlkit.runners.tracker import Tracker
from rlkit_envs import TensorEnv
from tests.capture.pairs import make, parameters
from tests.stand_in import counted

pytestmark = [pytest.mark.stand_in, pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")]

CART_POLE, CONNECT_FOUR = "rlkit_envs:TensorCartPole-v0", "rlkit_envs:TensorConnectFour-v0"


class Slider(TensorEnv):
    """The action moves a point, and an episode is truncated after five steps."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, Box(-9, 9, (1,)), Box(-1, 1, (1,)), noise_size=1)

    def start(self, noise):
        return (noise, noise.new_zeros(self.num_envs)), noise, {}

    def transition(self, state, action, noise):
        goes_on = state[1] < 5
        place, steps = (state[0] + action).where(goes_on[:, None], noise), (state[1] + 1) * goes_on
        return (place, steps), place, -place[:, 0].abs() * goes_on, steps < 0, steps == 5, {}


def counts_of_a_batch(name, env, n_envs, horizon, compile):
    """Of collecting it; and of learning from it, in two to four gradient steps, and logging it."""
    sampler, kind = DeviceSampler(env, n_envs, horizon, seed=0, device="cuda"), ALGORITHMS[name]
    size = {} if name == "a2c" else {"minibatch_size": n_envs * horizon // 2}
    algo = make(kind, env, {"device": "cuda"}, lambda *_, **__: sampler, compile=compile, **size)[1]
    tracker, before = Tracker(), parameters(algo.agent)
    for _ in range(3):
        with counted() as collecting:
            batch = sampler.collect(algo.agent)
        with counted() as learning:
            algo.update(batch)
            tracker.add(batch)
    assert (parameters(algo.agent) != before).float().mean() > 0.1
    return collecting, learning


@pytest.mark.parametrize(
    ("name", "env", "most_syncs"),
    [
        ("ppo", CONNECT_FOUR, 3),
        ("a2c", CART_POLE, 3),
        ("dqn", CART_POLE, 4),
        ("r2d1", CART_POLE, 8),  # with one for the priorities of each gradient step
        *((name, Slider, 5) for name in ("ddpg", "td3", "sac")),
    ],
)
def test_a_batch_takes_a_few_syncs_whatever_its_size(name, env, most_syncs):
    # Graphs take seconds to build, and they must not add to the syncs either.
    small, large = counts_of_a_batch(name, env, 4, 6, False), counts_of_a_batch(name, env, 24, 18, True)
    for collecting, learning in (small, large):
        assert (collecting.syncs, collecting.downloads, collecting.uploads) == (2, 1, 0)
        assert learning.syncs <= most_syncs
    assert large[0].graph_launches == 1
