import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from rlkit import PPO, ActorCriticAgent, EnvSpec, NotEnoughMemoryError, UsageError
from rlkit.algos.normalization import observe_inputs
from rlkit.buffers.arrays import Moments
from rlkit.models.encoders import Cnn
from rlkit.models.inputs import BoundedInput, NormalizedInput, image_layout
from tests.toys import NESTED, VECTOR, Sampled, first_batch, parts, weights

SPEC = EnvSpec(VECTOR, Discrete(2))


class Own(nn.Module):
    def __init__(self, spec=None, n_actions=2):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5).eval(), nn.Linear(8, n_actions + 1))

    def forward(self, observation):
        outputs = self.body(observation)
        return outputs[:, 1:], outputs[:, :1]


@pytest.mark.parametrize("options", [{}, {"model": Own}])
def test_the_seed_alone_decides_the_weights(options):
    state = torch.get_rng_state()
    first, again, other = (weights(ActorCriticAgent(SPEC, seed=seed, **options)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_seed_left_out_is_drawn_and_recorded():
    agent = ActorCriticAgent(SPEC)
    assert torch.equal(weights(agent), weights(ActorCriticAgent(SPEC, seed=agent.seed)))
    assert agent.seed != ActorCriticAgent(SPEC).seed


def test_a_users_encoder_gets_the_spaces_nesting_and_raw_values():
    seen = []

    class Encoder(nn.Module):
        def forward(self, observation):
            seen.append(observation)
            return observation["pose"].flatten(1)

    sampler, agent, algo = parts(lambda: Sampled(NESTED), agent={"encoder": Encoder()})
    algo.update(sampler.collect(agent))
    batch = sampler.collect(agent)
    index, flags = seen[-1]["a.b"]
    assert (index.dtype, flags["keys"].dtype) == (torch.int64, torch.float32)
    np.testing.assert_array_equal(index, batch.observation["a.b"]["0"][-2] + 1)
    np.testing.assert_array_equal(seen[-1]["pose"], batch.observation.pose[-2].astype(np.float32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Own(n_actions=3)}, r"\[3, 2\] for the policy.*gave \[\[3, 3\], \[3, 1\]\]"),
        ({"encoder": Own}, r"must give \[3, F\]"),
        ({"model": Own, "hidden": (8,)}, "Leave out"),
        ({"model": "mlp"}, "must be an nn.Module"),
        ({"hidden": 64}, "hidden must be a list"),
        ({"activation": "swish"}, "tanh, relu"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        ActorCriticAgent(SPEC, **options)


def test_a_model_too_large_is_refused():
    with pytest.raises(NotEnoughMemoryError, match="layer 2, from 10,000,000 inputs"):
        ActorCriticAgent(SPEC, hidden=(10**7, 10**7))


def test_a_subclass_that_changes_forward_is_obeyed():
    class Stubborn(ActorCriticAgent):
        def forward(self, *inputs):
            logits, value, hidden = super().forward(*inputs)
            return logits + torch.tensor([0, 0, 99]), value, hidden

    sampler, *_ = parts(Sampled)
    assert (sampler.collect(Stubborn(sampler.spec)).action == 2).all()
    assert (first_batch(Sampled).action != 2).any()


def test_the_normaliser_by_hand():
    normalizer = NormalizedInput((2,))
    assert normalizer(torch.tensor([[50.0, -3.0]])).tolist() == [[50, -3]]
    normalizer.reset(normalizes=True)
    normalizer.observe([Moments.of(np.array([[1, 7]]))])
    normalizer.observe([Moments.of(np.array([[1, 7], [5, 7], [5, 7]]))])  # mean 3 and std 2; a constant
    assert normalizer(torch.tensor([[7.0, 7], [-99, 8]])).tolist() == [[2, 0], [-10, 10]]


def test_a_value_near_its_bound_keeps_a_wide_spread():
    low, high = np.float32([-2, -1e6, 0, -np.inf]), np.float32([2, 1e6, 2, np.inf])
    normalizer = BoundedInput(Box(low, high))
    normalizer.reset(normalizes=True)
    normalizer.observe([Moments.of(np.array([[0.99] * 4, [1.01] * 4]))])
    assert normalizer.std.tolist() == pytest.approx([1 * 1 / 2, 0.01, 0.01, 0.01])


def test_both_channel_orders_give_the_same_features():
    first, last, images = Cnn((3, 36, 40), "nature"), Cnn((36, 40, 3), "nature"), torch.rand(2, 3, 36, 40)
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(images), last(images.permute(0, 2, 3, 1)))


@pytest.mark.parametrize(
    ("shape", "channels"), [((64, 40, 40), 64), ((40, 40, 64), 64), ((4, 40, 36, 3), 12)]
)
def test_image_layouts(shape, channels):
    assert image_layout(shape)[0] == channels


def test_pixels_are_scaled_to_one():
    agent = ActorCriticAgent(EnvSpec(Box(0, 255, (36, 36), np.uint8), Discrete(2)))
    images = torch.tensor([0, 51, 255], dtype=torch.uint8)[:, None, None].expand(3, 36, 36)
    assert agent.inputs[0](images)[:, 0, 0].tolist() == pytest.approx([0, 0.2, 1])


def test_pixels_lose_their_background_and_share_their_spread():
    images = np.full((2, 36, 36), 100, np.uint8)
    images[:, 5, 5], images[:, 0, 0] = 255, [0, 72]  # a still pixel, and one whose variance is 36 x 36
    for options, expected in (({}, [36, 0]), ({"encoder": torch.nn.Flatten()}, [72 / 255, 1])):
        agent = ActorCriticAgent(EnvSpec(Box(0, 255, (36, 36), np.uint8), Discrete(2)), **options)
        PPO(agent, normalize_observations=True)
        observe_inputs(agent, [images], np.arange(2))
        seen = agent.inputs[0](torch.tensor(images))[1]
        assert [seen[0, 0], seen[5, 5]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("threads", [None, 1, 2])
def test_it_learns_on_the_threads_that_it_is_given(threads):
    sampler, agent, algo = parts("CartPole-v1", agent={"threads": threads, "recurrent": "gru"})
    algo.update(sampler.collect(agent))  # the first also tries the network, for the memory check
    seen = set()
    agent.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    algo.update(sampler.collect(agent))
    assert seen == {min(threads or 1, torch.get_num_threads())}
