import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import SyncVectorEnv

from rlkit import ActorCriticAgent, EnvError, SerialSampler, UsageError, evaluate
from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.vector import FirstOfVector
from rlkit.buffers import leaves
from tests.toys import NESTED, Counter, Masked, Sampled, failing, first_batch, parts

MODES = ["NextStep", "SameStep"]


def vectorised(make, mode="NextStep"):
    return lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode, copy=False)


@pytest.mark.parametrize("make_sampler", ["async", "async-server"], indirect=True)
def test_log_probabilities_move_with_their_rows(make_sampler):
    sampler = make_sampler(vectorised(lambda: Counter(2, truncate=True), "SameStep"), 2, 9)
    agent = ActorCriticAgent(sampler.spec)
    agent.model.policy.layers[-1].weight.data.zero_()
    agent.model.policy.layers[-1].bias.data[1] = np.log(2)
    batch = sampler.collect(agent)
    np.testing.assert_allclose(
        np.exp(batch.log_prob)[batch.valid], (batch.action[batch.valid] + 1) / 3, rtol=1e-5
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Masked("method"),
        lambda: Masked("rllib"),
        lambda: Masked("info", form=lambda mask: mask.tolist()),
        lambda: Masked("method", MultiDiscrete([2, 3]), lambda mask: np.split(mask, [2])),
        lambda: Sampled(NESTED, Box(-1, 1, (2,))),
    ],
)
def test_masks_and_nested_spaces(make, mode):
    factory = vectorised(lambda: gymnasium.wrappers.TimeLimit(make(), 3), mode)
    sampler, agent, algo = parts(factory)
    batch = sampler.collect(agent)  # the envs check their actions
    assert sampler.spec == SerialSampler(make).spec
    assert leaves(batch.observation)[-1].any()
    assert np.isfinite(list(algo.update(batch).values())).all()
    assert max(evaluate(agent, factory, 3).lengths) <= 3


@pytest.mark.parametrize(("position", "value"), [(0, np.float32([0, np.nan])), (1, np.inf)])
def test_a_bad_value_names_its_env(position, value):
    with pytest.raises(EnvError, match=r"env 2 .* step 2 .*(observation holds NaN|reward is inf)"):
        first_batch(vectorised(failing(2, 2, lambda result: result.__setitem__(position, value))))


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_wrappers_info_reaches_the_episode(mode):
    wrapper = gymnasium.wrappers.vector.RecordEpisodeStatistics
    assert (
        first_batch(lambda num_envs: wrapper(vectorised(Counter, mode)(num_envs)))
        .episodes[0]
        .info["episode"]["r"]
        == 6
    )


def test_an_env_that_never_resets_is_refused():
    with pytest.raises(UsageError, match="NextStep or SameStep"):
        SerialSampler(vectorised(Counter, "Disabled"))


def test_gymnasiums_own_cartpole_learns():
    sampler, agent, algo = parts("CartPole-v1", 16, 64, vectorized=True)
    while sampler.steps < 20_000:
        algo.update(sampler.collect(agent))
    assert evaluate(agent, "CartPole-v1", 5).return_mean > 100


@pytest.mark.parametrize("mode", MODES)
def test_ale_reports_the_games_own_score(mode):
    env_args = {"max_num_frames_per_episode": 700, "autoreset_mode": mode}
    batch = first_batch("ALE/SpaceInvaders-v5", 2, 180, vectorized=True, env_args=env_args)
    assert (batch.observation.dtype, batch.observation.shape[2:]) == (np.uint8, (4, 84, 84))
    assert batch.reward.max() >= 5
    assert batch.truncated.sum() == 2 == (~batch.valid).sum()
    assert [episode.total_reward for episode in batch.episodes if episode.env == 0] == [
        batch.reward[: batch.truncated[:, 0].argmax() + 1, 0].sum()
    ]


def test_both_atari_paths_are_one_task():
    def starts(**options):
        env = EnvSource("ALE/Breakout-v5", EnvSettings({"repeat_action_probability": 0.0}, **options)).make()
        env = FirstOfVector(env) if options.get("vectorized") else env
        by_noops, seed = {}, 0
        for _ in range(200):
            observation, info = env.reset(seed=seed)
            by_noops[int(info["episode_frame_number"])], seed = observation.copy(), None
        # Only FIRE serves the ball, and an unattended ball costs a life.
        return by_noops, [env.step(0)[4]["lives"] for _ in range(60)][-1]

    (single, single_lives), (vector, vector_lives) = starts(preprocess="atari"), starts(vectorized=True)
    assert sorted(single) == sorted(vector) == list(range(30))
    assert single_lives == vector_lives == 5
    for noops in single:
        np.testing.assert_allclose(single[noops], vector[noops].astype(int), atol=1)


@pytest.mark.parametrize("options", [{"preprocess": "atari"}, {"vectorized": True}])
@pytest.mark.parametrize(("env_args", "frames"), [({}, 4), ({"frameskip": 1}, 1), ({"frameskip": 7}, 7)])
def test_frameskip_has_its_effect_on_both_atari_paths(options, env_args, frames):
    seen, env_args = [], env_args | {"max_num_frames_per_episode": 60}
    on_step = lambda _, step: seen.append(step["info"]["episode_frame_number"])  # noqa: E731
    evaluate("random", "ALE/Pong-v5", 1, env_args=env_args, on_step=on_step, **options)
    assert seen[1] - seen[0] == frames


def test_a_random_frameskip_is_refused_by_the_atari_preprocessing():
    with pytest.raises(UsageError, match=r"frameskip cannot be \(2, 5\)"):
        SerialSampler("ALE/Pong-v5", env_args={"frameskip": (2, 5)}, preprocess="atari")


@pytest.mark.slow
def test_envpool(make_sampler):
    import envpool

    def make(num_envs, seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    sampler = make_sampler(make, 4, 100)
    agent = ActorCriticAgent(sampler.spec)
    batch = sampler.collect(agent)
    assert len(set(batch.observation[0, :, 0])) == 4
    assert all(episode.total_reward == episode.length for episode in batch.episodes)
    np.testing.assert_array_equal(batch.terminated[:-1], ~batch.valid[1:])
    assert evaluate(agent, make, 3).return_mean > 5
    starts = []
    for steps in (1, 2):
        sampler.load_state_dict({"steps": steps, "seed": 0})
        starts.append(sampler.collect(agent).observation[0, 0, 0])
    assert starts[0] != starts[1]
    with pytest.raises(UsageError, match="batch_size"):
        SerialSampler(
            lambda num_envs, seed: envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, batch_size=2)
        )
    with pytest.raises(UsageError, match="seeded only as it is made"):
        SerialSampler(lambda num_envs: make(num_envs, 0))
