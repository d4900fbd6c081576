import gymnasium
import pytest
from gymnasium.utils.env_checker import check_reset_seed_determinism

from rlkit_envs import JobShopEnv


def test_a_small_shop_by_hand():
    env = JobShopEnv(2, 2)
    env.reset(options={"machines": [[0, 1], [0, 1]], "durations": [[3, 2], [1, 4]]})
    # Machine 0 runs job 1 in 0-1 and job 0 in 1-4. Machine 1 runs job 1 in 1-5 and job 0 in 5-7.
    steps = [env.step(job) for job in (1, 0, 1)]
    assert env.action_masks().tolist() == [True, False]
    with pytest.raises(ValueError, match="job 1 is not legal"):
        env.step(1)
    steps.append(env.step(0))
    assert [step[1:3] for step in steps] == [(-1, False), (-3, False), (-1, False), (-2, True)]
    assert steps[-1][4] == {"makespan": 7}


@pytest.mark.parametrize("seed", range(5))
def test_legal_play_places_every_operation(seed):
    env = gymnasium.make("rlkit_envs:JobShop-v0", n_jobs=4, n_machines=3).unwrapped
    check_reset_seed_determinism(env)
    env.reset(seed=seed)
    steps = [env.step(env.np_random.choice(env.action_masks().nonzero()[0])) for _ in range(12)]
    assert all(step[0] in env.observation_space for step in steps)
    assert [step[2] for step in steps] == [False] * 11 + [True]
    assert sum(step[1] for step in steps) == -steps[-1][4]["makespan"]
