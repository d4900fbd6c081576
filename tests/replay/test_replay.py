import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from rlkit import DQN, NotEnoughMemoryError, QAgent, UsageError
from rlkit.buffers import leaves
from rlkit.replay import Replay, ReplaySettings
from rlkit.replay.replay import n_step_returns
from rlkit.replay.sum_tree import SumTree
from tests.toys import NESTED, Counter, Masked, Sampled, parts

FRAME = Box(0, 255, (36, 36), np.uint8)


def channels_last():
    space = Box(0, 1, (12, 12, 3))
    return TransformObservation(
        FrameStackObservation(Sampled(Box(0, 1, (12, 12))), 3), lambda x: np.moveaxis(x, 0, -1), space
    )


ENVS = {
    "nested": lambda: Sampled(NESTED),
    "masked": Masked,
    "stack": lambda: FrameStackObservation(Sampled(FRAME), 4),
    "zero-padded": lambda: FrameStackObservation(Sampled(Box(0, 1, (20,))), 3, padding_type="zero"),
    "channels-last": channels_last,
    "colours": lambda: Sampled(Box(0, 255, (3, 36, 36), np.uint8)),
}


def filled(env, batches=6, n_envs=2, horizon=7, agent=None, burn_in=None, **settings):
    sampler, agent, _ = parts(env, n_envs, horizon, agent=agent)
    replay = Replay(sampler.spec, ReplaySettings(**{"replay_size": 50} | settings), burn_in)
    for _ in range(batches):
        replay.append(sampler.collect(agent))
    return replay


def test_n_step_returns_by_hand():
    reward, no = np.array([[1.0] * 4, [2] * 4, [4] * 4]), np.zeros((3, 4), bool)
    terminated, truncated, valid = no.copy(), no.copy(), ~no
    terminated[1, 1] = truncated[1, 2] = True
    valid[1, 3] = False
    result = n_step_returns(reward, np.full((3, 4), 0.5), terminated, truncated, valid)
    assert [column.tolist() for column in result] == [[3, 2, 2, 1], [1 / 8, 0, 1 / 4, 1 / 2], [3, 2, 2, 1]]


@pytest.mark.parametrize("options", [{}, {"compress": True, "prioritized": True}, {"replay_dir": "disk"}])
@pytest.mark.parametrize("env", ENVS)
def test_every_sample_is_a_step_that_happened_also_after_wrapping(env, options):
    sampler, agent, _ = parts(ENVS[env], 3, 5)
    replay, happened = Replay(sampler.spec, ReplaySettings(replay_size=60, **options)), {}
    for number in range(14):
        if number == 8:  # as after a resume whose envs did not replay
            sampler = parts(ENVS[env], 3, 5, seed=1)[0]
        replay.append(batch := sampler.collect(agent))
        for t, b in np.argwhere(batch.valid):
            fields = [*leaves(batch.observation), *([] if batch.mask is None else [batch.mask])]
            step = batch.action[t, b], batch.reward[t, b], 0.99 * ~batch.terminated[t, b]
            happened[leaves(batch.observation)[0][t, b].tobytes(), batch.reward[t, b]] = (
                [field[t : t + 2, b].copy() for field in fields],
                step,
            )
        sample = replay.sample(40, np.random.default_rng(number))
        pairs = zip(
            [*sample.current.observation, sample.current.mask],
            [*sample.successor.observation, sample.successor.mask],
            strict=True,
        )
        pairs = [np.stack(pair, 1) for pair in pairs if pair[0] is not None]
        for i in range(40 if env != "nested" else 0):
            fields, step = happened[pairs[0][i, 0].tobytes(), sample.returns[i]]
            assert all((ours[i] == theirs).all() for ours, theirs in zip(pairs, fields, strict=True))
            assert (sample.action[i], sample.returns[i], sample.discount[i]) == pytest.approx(step)
        by_reward = {reward: fields for (_, reward), (fields, _) in happened.items()}
        for i in range(40 if env == "nested" else 0):
            assert all((a[i] == b).all() for a, b in zip(pairs, by_reward[sample.returns[i]], strict=True))
    assert 55 <= len(replay) <= 60


def test_a_truncated_step_has_its_true_final_observation_after_wrapping():
    replay = filled(lambda: Counter(3, truncate=True), batches=20, n_step=2, gamma=0.5)
    sample = replay.sample(200, np.random.default_rng(0))
    (episode, step), (next_episode, next_step) = (
        sample.current.observation[0].T,
        sample.successor.observation[0].T,
    )
    assert (episode == next_episode).all()
    assert episode.min() > 25
    found = set(zip(step, next_step, sample.returns, sample.discount, strict=True))
    assert found == {(0, 2, 1 + 2 / 2, 0.25), (1, 3, 2 + 3 / 2, 0.25), (2, 3, 3, 0.5)}


def test_durations_and_clipping_reach_the_returns():
    sampler, agent, _ = parts(
        lambda: Counter(9, change=lambda _, r: [*r[:4], {"t": 2}]), 1, 4, duration_key="t"
    )
    replay = Replay(sampler.spec, ReplaySettings(replay_size=20, gamma=0.5, n_step=2, clip_rewards=True))
    replay.append(sampler.collect(agent))
    sample = replay.sample(50, np.random.default_rng(0))
    assert set(zip(sample.returns, sample.discount, strict=True)) == {(1.25, 1 / 16), (1, 1 / 4)}


@pytest.mark.parametrize(("env", "frames"), [("stack", 1), ("channels-last", 1), ("colours", 3)])
def test_a_stacked_frame_is_stored_once(env, frames):
    replay = filled(ENVS[env], replay_size=10_000)
    ring = replay._storage._frames[0]
    assert (ring is None) == (frames == 3)
    if ring:
        assert ring.ring.written == len(replay) + 2
        assert ring.nbytes() < 1.03 * 10_000 * 36 * 36


def test_frames_that_compress_worse_than_at_first_get_more_room():
    class Noisier(gymnasium.ObservationWrapper):
        seen = 0

        def observation(self, observation):
            self.seen += 1
            return observation * (self.seen > 9)

    replay = filled(lambda: Noisier(Sampled(FRAME)), batches=40, replay_size=200, compress=True)
    assert len(replay) >= 180
    assert replay.sample(50, np.random.default_rng(0)).current.observation[0].std((1, 2)).min() > 60


@pytest.mark.parametrize("size", [1, 31, 33, 1500])
def test_the_sum_tree_finds_what_a_cumulative_sum_does(size):
    rng, tree, priorities = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(4):
        places = rng.permutation(size)[: 1 + size // 3]
        tree[places] = priorities[places] = rng.random(len(places)) * 10.0 ** rng.integers(-3, 3)
        shares = rng.random(200)
        assert (
            tree.find(shares) == np.searchsorted(priorities.cumsum(), shares * priorities.sum(), "right")
        ).all()
        assert priorities[tree.find(np.array([0.0, 1.0]))].all()


def test_priorities_set_the_odds_and_the_weights():
    replay = filled(lambda: Counter(99), 1, 1, 4, prioritized=True, priority_alpha=0.5)
    replay.set_errors(np.arange(4), np.array([1.0, -1, 4, 16]))
    sample = replay.sample(800, np.random.default_rng(0), beta=1.0)
    assert np.bincount(sample.indices) == pytest.approx([100, 100, 200, 400], abs=1)
    assert sample.weight == pytest.approx(np.array([1, 1, 0.5, 0.25])[sample.indices], rel=1e-4)


@pytest.mark.parametrize("prioritized", [False, True])
def test_sequences_are_whole_and_start_from_their_stored_state(prioritized):
    sampler, agent, _ = parts(lambda: Counter(999), 2, 4, agent={"recurrent": "gru"})
    replay, states = (
        Replay(sampler.spec, ReplaySettings(40, n_step=3, prioritized=prioritized), burn_in=3),
        {},
    )
    for number in range(12):
        replay.append(batch := sampler.collect(agent))
        states[4 * number] = batch.state[0]
        sample = replay.sample(30, np.random.default_rng(number))
        assert (sample is None) == (number == 0)
    steps = sample.current.observation[0][:, 1].reshape(8, 30)
    assert (steps == steps[0] + np.arange(8)[:, None]).all()
    assert set(steps[0]) == {28, 32, 36, 40}
    np.testing.assert_allclose(sample.history[0], [states[start] for start in steps[0]], atol=1e-6)
    assert (sample.successor.reshape(4, 30) // 30).T.tolist() == [[3, 4, 4, 4]] * 30


def test_a_replay_too_large_is_refused_at_once_with_the_ways_out():
    agent = QAgent(parts(ENVS["stack"])[0].spec)
    with pytest.raises(
        NotEnoughMemoryError, match=r"(?s)observation.*keep [\d,]+ steps.*compress.*on a disk"
    ):
        DQN(agent, replay_size=10**11)
    with pytest.raises(NotEnoughMemoryError, match="limited by the disk"):
        DQN(agent, replay_size=10**13, replay_dir=".")


def test_a_replay_smaller_than_two_batches_is_refused():
    with pytest.raises(UsageError, match="at least 30"):
        filled(Sampled, replay_size=20)
