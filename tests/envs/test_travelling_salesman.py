import math

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from rlkit_envs import TravellingSalesmanEnv


def test_a_tour_worked_out_by_hand():
    env = TravellingSalesmanEnv(4)
    env.reset(options={"cities": [[0, 0], [0.3, 0], [0.3, 0.4], [0, 0.4]]})
    observation, reward, *_ = env.step(1)
    assert env.action_masks().tolist() == [False, False, True, True]
    assert not observation[:2].any()
    # Seen from city 1 with city 0 straight ahead, city 2 is on the right. The unit is 0.3.
    far, farther, near = (math.log(1 + distance / 0.3) for distance in (0.4, 0.5, 0.3))
    assert observation[2] == pytest.approx([0, -far, 0, -1, far, farther, near, far, near, 0.3], abs=1e-6)
    (_, second, ended, *_), (_, third, finished, _, info) = env.step(3), env.step(2)
    assert [reward, second, third, info["tour_length"]] == pytest.approx([-0.3, -0.5, -0.8, 1.6])
    assert (ended, finished) == (False, True)


def test_seeds_repeat_and_mistakes_are_refused():
    env = TravellingSalesmanEnv()
    assert data_equivalence(env.reset(seed=1), env.reset(seed=1))
    with pytest.raises(ValueError, match="not open"):
        env.step(0)
    with pytest.raises(ValueError, match="n_cities"):
        TravellingSalesmanEnv(2)
    env.reset(options={"cities": np.zeros((20, 2))})
    assert np.isfinite(env.step(1)[0]).all()
