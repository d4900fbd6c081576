import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rlkit
from rlkit import ActorCriticAgent, DeviceSampler
from rlkit_envs import TensorEnv

ON_CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.stand_in])
# Each game: who moves at each step, what each seat gets from it, and whether its end is a truncation.
GAMES = [
    ([0, 0, 1, 0], [[1, 10, 100], [2, 20, 200], [4, 40, 400], [8, 80, 800]], False),
    ([2, 1, 2, 1], [[0, 1, 10], [0, 2, 20], [0, 4, 40], [0, 8, 80]], True),
    ([2, 2, 2, 2], [[0, 0, 1], [0, 0, 2], [0, 0, 4], [9, 9, 8]], False),
]
# By game and move: the reward, and whether it terminated. The last moves before a truncation are left out.
OUTCOMES = {
    **{(0, 0): (1, False), (0, 1): (2 + 4, False), (0, 2): (40 + 80, True), (0, 3): (8, True)},
    **{(1, 0): (10 + 20, False), (1, 1): (2 + 4, False)},
    **{(2, 0): (1, False), (2, 1): (2, False), (2, 2): (4, False), (2, 3): (8, True)},
}


class InTurn(TensorEnv):
    """Plays `GAMES` one after another. It observes how many it has played, and the move."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, Box(0, 999, (2,)), Discrete(2), noise_size=1)
        self.metadata["seats"] = "a", "b", "c"
        self.movers, self.rewards, self.is_cut = (
            torch.tensor(each, device=device) for each in zip(*GAMES, strict=True)
        )

    def start(self, noise):
        game = torch.arange(self.num_envs, device=self.device)
        return self._show(game, game * 0)

    def transition(self, state, action, noise):
        game, move = state
        is_over = move == 4
        reward = self.rewards[game % 3, move.clamp(max=3)] * ~is_over[:, None]
        state, observation, info = self._show(game + is_over, (move + 1) * ~is_over)
        is_cut, ends = self.is_cut[game % 3], move == 3
        return state, observation, reward, ends & ~is_cut, ends & is_cut, info

    def _show(self, game, move):
        return (
            (game, move),
            torch.stack([game, move], 1).float(),
            {"seat": self.movers[game % 3, move.clamp(max=3)]},
        )


@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
def test_uneven_turns_worked_out_by_hand(device, horizon):
    seen = []
    with DeviceSampler(InTurn, 2, horizon, device=device) as sampler:
        agent = ActorCriticAgent(sampler.spec, device=device)
        for _ in range(20 // horizon):
            batch = sampler.collect(agent).numpy()
            for row, env in np.argwhere(batch.valid):
                game, move = batch.observation[row, env].astype(int)
                assert (batch.reward[row, env], batch.terminated[row, env]) == OUTCOMES[game % 3, move]
                seen.append((env, game, move))
    expected = {
        (env, game, move) for env in (0, 1) for game in range(2, 8) for g, move in OUTCOMES if g == game % 3
    }
    assert len(seen) == len(set(seen))
    assert set(seen) >= expected


@pytest.mark.parametrize("device", [ON_CUDA])
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "rlkit_envs:TensorConnectFour-v0", "env_args": {"players": 2}, "mode": "device"},
        {"env": "tests.games.toys:Scripted", "opponent": "league", "agent": {"recurrent": "gru"}},
        {"env": "tests.games.toys:Scripted", "opponent": "league", "mode": "async", "workers": 2},
        {"env": "tests.games.toys:Scripted", "opponent": "random", "mode": "gpu", "workers": 2},
        {"env": "tests.games.toys:Relay", "critic_state": True},
        {
            "env": "tests.sets.toys:PickNeighbour",
            "max_items": 5,
            "max_edges": 5,
            "agent": {"candidates": "observation", "attention": 1},
        },
    ],
)
def test_games_and_graphs_train_and_resume_on_a_gpu(device, settings):
    if "games.toys" in settings["env"]:
        pytest.importorskip("pettingzoo")
    options = {
        "n_envs": 4,
        "horizon": 8,
        "eval_every_steps": 64,
        "eval_episodes": 2,
        "algo": {"compile": True},
    }
    rlkit.train("ppo", "run", device=device, iterations=2, quiet=True, **options, **settings)
    before = rlkit.load_policy("run").agent
    rlkit.train("ppo", "run", resume=True, iterations=3, quiet=True)
    assert not all(map(torch.equal, before.parameters(), rlkit.load_policy("run").agent.parameters()))


@pytest.mark.parametrize("device", [ON_CUDA])
def test_an_arena_on_a_gpu_has_the_cpus_results(device):
    env = "rlkit_envs:TensorConnectFour-v0"
    options = {"env_args": {"players": 2}, "seed": 0}
    run = rlkit.train("ppo", env=env, mode="device", device=device, iterations=1, quiet=True, **options)
    here, there = (
        rlkit.arena({"a": rlkit.load_policy(run, device=where), "b": "random"}, env, 10, **options)
        for where in ("cpu", device)
    )
    assert here == there
