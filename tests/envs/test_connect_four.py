import numpy as np
import pytest

from rlkit_envs import ConnectFourVectorEnv


def has_four(plane):
    lines = [*plane, *plane.T, *(side.diagonal(k) for side in (plane, plane[::-1]) for k in range(-2, 4))]
    return any("1111" in "".join(map(str, line.astype(int))) for line in lines)


def test_random_games_obey_the_rules():
    env, rng = ConnectFourVectorEnv(16, blunder=0.5), np.random.default_rng(0)
    boards, over, results = env.reset(seed=0)[0], np.zeros(16, bool), set()
    for _ in range(100):
        np.testing.assert_array_equal(env.action_masks(), ~boards[:, :, -1].any(1))
        actions, before, was_over = (rng.random((16, 7)) * env.action_masks()).argmax(1), boards, over
        boards, reward, over, _, _ = env.step(actions)
        assert not boards[was_over].any()
        for game in np.flatnonzero(~was_over):
            (ours, theirs), height = boards[game], before[game, :, :, actions[game]].sum()
            assert np.argwhere(ours & ~before[game, 0]).tolist() == [[height, actions[game]]]
            assert theirs.sum() == ours.sum() - has_four(ours)
            assert reward[game] == has_four(ours) - has_four(theirs)
            assert over[game] == (reward[game] != 0 or (ours | theirs).all())
            results.add(reward[game])
    assert results == {-1, 0, 1}


def test_an_alert_opponent_blocks_and_a_full_column_is_refused():
    env = ConnectFourVectorEnv(1, blunder=0)
    env.reset(seed=0)
    while env.action_masks()[0, 0]:
        assert env.step(np.array([0]))[1] <= 0
    with pytest.raises(ValueError, match="column 0 cannot be played"):
        env.step(np.array([0]))
