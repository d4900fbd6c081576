import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.capture import Captured
from rlkit_envs import ConnectFourVectorEnv, TensorCartPoleEnv, TensorConnectFourEnv

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def on_host(tensors):
    return [tensor.numpy(force=True) for tensor in tensors]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("env_args", [{}, {"max_episode_steps": 17}])
def test_cart_pole_is_gymnasium_s_step_for_step(device, env_args):
    ours = gymnasium.make_vec("rlkit_envs:TensorCartPole-v0", 12, device=device, **env_args)
    theirs, rng = gymnasium.make_vec("CartPole-v1", 12, **env_args), np.random.default_rng(0)
    assert ours.single_observation_space == theirs.single_observation_space
    assert ours.single_action_space == theirs.single_action_space
    theirs.reset(seed=0)
    seen, over, endings = ours.reset(seed=0)[0].numpy(force=True), np.zeros(12, bool), set()
    for _ in range(520):
        # Four envs play at random, four keep their poles up, and four do so while they drift off the track.
        lean = seen @ [0.05, 0.2, 3, 1] + np.repeat([0, 0, 0.3], 4)
        actions = np.where(np.arange(12) < 4, rng.integers(2, size=12), lean > 0)
        theirs.state = seen.T.astype(np.float64)
        expected = theirs.step(actions)
        seen, reward, terminated, truncated = on_host(ours.step(actions)[:4])
        np.testing.assert_allclose(seen[~over], expected[0][~over], atol=1e-6, rtol=1e-6)
        assert (abs(seen[over]) <= 0.05).all()
        np.testing.assert_equal((reward, terminated, truncated), expected[1:4])
        over = terminated | truncated
        endings |= {
            "time" if truncated[i] else "x" if abs(seen[i, 0]) > 2.4 else "angle" for i in over.nonzero()[0]
        }
    assert endings == ({"time", "angle"} if env_args else {"time", "x", "angle"})


def test_cart_pole_starts_anywhere_in_gymnasium_s_range_as_its_seed_says():
    env = TensorCartPoleEnv(1000, max_episode_steps=1)
    first, actions = env.reset(seed=0)[0], torch.zeros(1000, dtype=torch.int64)
    second = [env.step(actions) for _ in range(2)][1][0]
    for start in (first, second):
        torch.testing.assert_close(
            torch.stack(start.aminmax(dim=0)).abs(), torch.full((2, 4), 0.05), atol=1e-3, rtol=0
        )
    assert (first != second).any(1).all()
    assert torch.equal(env.reset(seed=0)[0], first)
    assert not torch.equal(TensorCartPoleEnv().reset()[0], TensorCartPoleEnv().reset()[0])


@pytest.mark.parametrize("device", DEVICES)
def test_connect_four_is_the_numpy_game(device):
    ours, theirs = TensorConnectFourEnv(32, device, blunder=0.5), ConnectFourVectorEnv(32, blunder=0.5)
    mask, results = ours.reset(seed=0)[1]["action_mask"], set()
    theirs.reset(seed=1)
    same_stream, rng, state = np.random.default_rng(1), np.random.default_rng(0), ours.state
    for _ in range(60):
        np.testing.assert_array_equal(mask.cpu(), theirs.action_masks())
        actions = (rng.random((32, 7)) * theirs.action_masks()).argmax(1)
        noise = np.hstack([same_stream.random((32, 1)), same_stream.random((32, 7))]).astype(np.float32)
        state, *found, info = ours.transition(
            state, *(torch.tensor(x, device=device) for x in (actions, noise))
        )
        np.testing.assert_equal(on_host(found), theirs.step(actions)[:4])
        mask, results = info["action_mask"], results | set(found[1].tolist())
    assert results == {-1, 0, 1}


def test_an_illegal_move_loses_the_tensor_game():
    env = TensorConnectFourEnv(1, blunder=0)
    info, column = env.reset(seed=0)[1], torch.tensor([0])
    while info["action_mask"][0, 0]:
        before, *_, info = env.step(column)
    board, reward, terminated, _, _ = env.step(column)
    assert (reward.item(), terminated.item(), torch.equal(board, before)) == (-1, True, True)
    board, reward, terminated, _, _ = env.step(column)
    assert (reward.item(), terminated.item(), board.any()) == (0, False, False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("env_class", [TensorCartPoleEnv, TensorConnectFourEnv])
def test_a_transition_is_captured_and_keeps_its_state_s_form(env_class, device):
    env, captured, rng = env_class(8, device), Captured("The step"), np.random.default_rng(0)
    env.reset(seed=0)

    def step(action, noise, *state):
        state, *rest, info = env.transition(state, action, noise)
        return [*state, *rest, *info.values()]

    fast = captured.prepare(step, device=torch.device(device), enabled=True, as_arrays=True)
    state = first = on_host(env.state)
    for _ in range(60):
        arrays = (
            rng.integers(env.single_action_space.n, size=8),
            rng.random((8, env.noise_size), np.float32),
            *state,
        )
        expected = on_host(step(*(torch.tensor(array, device=device) for array in arrays)))
        for found, wanted in zip(fast(*arrays), expected, strict=True):
            torch.testing.assert_close(found, wanted, atol=1e-6 * (wanted.dtype == np.float32), rtol=0)
        state = expected[: len(state)]
    assert [(part.shape, part.dtype) for part in state] == [(part.shape, part.dtype) for part in first]
    assert (captured.graphs, captured.obstacle) == (1, None)


def test_the_other_envs_do_not_import_torch():
    code = "import sys, rlkit_envs; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
