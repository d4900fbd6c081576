from functools import partial

import numpy as np
import pytest
import torch

import rlkit
from rlkit import DQN, PPO, ActorCriticAgent, DeviceSampler, QAgent, Rollout, SerialSampler, UsageError
from rlkit.algos.returns import gae
from rlkit.buffers import leaves
from rlkit_envs import TensorConnectFourEnv
from tests.conftest import MODES
from tests.games.toys import TIC_TAC_TOE, Relay, Scripted, first_legal, outcome_of, random_script

# p0 moves twice running, p1 leaves early, and p2 loses on p0's last move.
GAME = [
    (0, [1, 0, 5], {}),
    (1, [2, 10, 0], {}),
    (2, [0, 20, 100], {}),
    (0, [4, 40, 200], {1: "terminated"}),
    (0, [8, 0, -1000], {0: "terminated", 2: "terminated"}),
]


def returns_by_move(batch, gamma):
    zeros = np.zeros(batch.first.shape, np.float32)
    returns = gae(batch.reward, zeros, batch.terminated, batch.truncated, batch.valid, gamma, 1.0)
    return returns, batch.observation[:-1]


def test_returns_of_a_game_worked_out_by_hand():
    with SerialSampler(partial(Scripted, GAME), 1, 3, seed=0) as sampler:
        batch = sampler.collect(ActorCriticAgent(sampler.spec))
    returns, observation = returns_by_move(batch, 0.5)
    found = dict(zip(observation[batch.valid][:, 1].tolist(), returns[batch.valid].tolist(), strict=True))
    assert found == {0: 3 + 4 / 2 + 8 / 4, 3: 4 + 8 / 2, 4: 8, 1: 10 + 20 + 40, 2: 100 + 200 - 1000}
    # The 5 that p2 got before its first turn follows from no action of its own, but is part of its return.
    assert [(each.total_reward, each.length) for each in batch.episodes] == [((15 + 70 - 695) / 3, 5)]


def test_returns_of_a_parallel_game_worked_out_by_hand():
    with SerialSampler(Relay, 1, 4, seed=0) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        batch = sampler.collect(agent)
    is_right = batch.action == batch.observation[:-1, :, 1]
    time, valid = batch.observation[:-1, :, 0], batch.valid
    for t in range(4):
        assert set(batch.reward[valid & (time == t)]) == {is_right[valid & (time == t)].sum()}
    assert [int(valid[batch.seat == seat].sum()) for seat in range(3)] == [2, 3, 4]
    assert (batch.seat[batch.terminated].tolist(), batch.seat[batch.truncated].tolist()) == ([0, 1], [2])
    assert batch.observation[1:][batch.truncated][0, 0] == 4


@pytest.mark.parametrize("opponent", [None, "random"])
@pytest.mark.parametrize("horizon", [1, 2, 7])
def test_every_turn_is_learned_from_once_with_its_own_outcome(horizon, opponent):
    seen, generator = set(), np.random.default_rng(horizon)
    with SerialSampler(Scripted, 3, horizon, seed=horizon, step_info_keys=["move"]) as sampler:
        if opponent:
            sampler.set_opponents({"it": opponent}, {"it": 1, "self": 1})
        agent, n_played = ActorCriticAgent(sampler.spec), 0
        for _ in range(60):
            batch = sampler.collect(agent, stop=lambda: generator.random() < 0.03)
            n_played += sum(episode.length for episode in batch.episodes)
            assert not batch.valid[-1].any()
            for row, env in np.argwhere(batch.valid):
                game, move, seat = batch.observation[row, env].astype(int)
                reward, end, next_move = outcome_of(random_script(game, 3), move)
                assert (game, move) not in seen
                seen.add((game, move))
                assert (batch.seat[row, env], batch.reward[row, env]) == (seat, reward)
                assert batch.mask[row, env, batch.action[row, env]]
                assert batch.terminated[row, env] == (end == "terminated")
                assert batch.info["move"][row, env] == next_move
                if end != "terminated":
                    assert batch.observation[row + 1, env].tolist() == [game, next_move, seat]
                    assert batch.truncated[row, env] == (not batch.valid[row + 1, env])
    assert sampler.steps == len(seen) >= n_played > 100


@pytest.mark.parametrize("mode", ["cpu", "gpu", "async-server"])
def test_all_modes_give_the_same_batches(mode):
    batches = []
    for make in (SerialSampler, MODES[mode]):
        with make(Scripted, 4, 5, seed=1) as sampler:
            agent = ActorCriticAgent(sampler.spec, recurrent="gru", previous_reward=True, seed=0)
            sampler.set_opponents({"a": agent, "b": first_legal}, {"a": 1, "b": 1, "self": 1})
            batch = [sampler.collect(agent) for _ in range(3)][-1]
            fields = batch.observation[:-1][batch.valid], batch.action[batch.valid], batch.reward, batch.state
            batches.append([field.copy() for field in fields])
    for ours, theirs in zip(*batches, strict=True):
        assert np.allclose(ours, theirs, atol=1e-5)


def test_each_seat_has_its_own_memory_in_acting_and_in_learning():
    with MODES["async"](Scripted, 2, 2, seed=0) as sampler:
        options = {"recurrent": "lstm", "previous_reward": True, "previous_action": True}
        agent = ActorCriticAgent(sampler.spec, seed=0, **options)
        with torch.no_grad():
            agent.inputs[0].std.copy_(torch.tensor([2.0**24, 9, 1]))
            agent.model.policy.layers[-1].weight.mul_(300)
        rollout, policy, states, n_checked = Rollout(agent, 64), rlkit.Policy(agent), {}, 0
        for _ in range(12):
            rollout.load(batch := sampler.collect(agent))
            (learned,) = rollout.map(lambda b: agent.score(b.observation, b.mask, b.action, b.past)[0])
            assert np.allclose(learned[:-1][batch.valid], batch.log_prob[batch.valid], atol=1e-4)
            for row, env in np.argwhere(batch.valid):
                observation, action = batch.observation[row, env], batch.action[row, env]
                state, reward = states.get(key := tuple(observation[[0, 2]]), (policy.initial_state(1), 0))
                inputs = {"mask": [batch.mask[row, env]], "state": state, "reward": [reward]}
                alone = policy.probabilities([observation], **inputs)[0, action]
                assert np.log(alone) == pytest.approx(batch.log_prob[row, env], abs=1e-4)
                state = policy.act_batch([observation], **inputs)[1]
                state[0, -2] = action
                states[key], n_checked = (state, batch.reward[row, env]), n_checked + 1
    assert n_checked > 2 * len(states) > 20


def test_a_failed_game_is_replaced_and_its_open_turns_are_dropped():
    with SerialSampler(partial(Scripted, fails_at=9), 1, 4, seed=0, restarts=9) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        for batch in (sampler.collect(agent) for _ in range(4)):
            assert "a planned failure" in batch.failures[0]
            for observation, reward in zip(
                batch.observation[:-1][batch.valid], batch.reward[batch.valid], strict=True
            ):
                assert reward == outcome_of(random_script(int(observation[0]), 3), int(observation[1]))[0]
    with (
        SerialSampler(partial(Scripted, fails_at=3), 1, 4) as sampler,
        pytest.raises(rlkit.EnvError, match=r"env 0.*turn"),
    ):
        sampler.collect(agent)


def test_attributes_reach_the_game():
    with SerialSampler(partial(Scripted, GAME), 2, 4) as sampler:
        sampler.set_attr("bonus", [0, 1])
        assert sampler.get_attr("bonus") == (0, 1)
        first, second = sampler.collect(ActorCriticAgent(sampler.spec)).episodes
    assert second.total_reward - first.total_reward == pytest.approx((5 + 4 + 5) / 3)


def test_agents_with_different_spaces_need_an_opponent():
    env = partial(Relay, sizes=(2, 2, 5))
    with pytest.raises(UsageError, match=r"different spaces: 0 observes Box\(\(2,\).*--seats"):
        SerialSampler(env)
    with SerialSampler(env, 2, 8, seats=["2"]) as sampler:
        opponent = ActorCriticAgent(sampler.spec)
    with SerialSampler(env, 2, 8, seats=["0", "1"]) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        sampler.set_opponents({"other": opponent})
        batch = sampler.collect(agent)
        assert set(batch.seat[batch.valid]) == {0, 1}
        with pytest.raises(UsageError, match='other than "self"'):
            sampler.set_opponents({}, {"self": 1})
        sampler.set_opponents({"other": agent})
        with pytest.raises(rlkit.EnvError, match="cannot play 2, where observations"):
            sampler.collect(agent)


def test_an_opponent_acts_for_all_its_games_at_once():
    sizes = []

    class Counting(ActorCriticAgent):
        def act(self, observation, *inputs):
            sizes.append(len(observation[0]))
            return super().act(observation, *inputs)

    with SerialSampler(TIC_TAC_TOE, 16, 1, seed=0) as sampler:
        sampler.set_opponents({"it": Counting(sampler.spec)})
        batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert sizes == [8, 16, 16]  # in half of the games it opens
    assert batch.seat.T[batch.valid.T].tolist() == [0, 1] * 8


def test_the_critic_alone_sees_the_state():
    with SerialSampler(partial(Relay, shows=False), 4, 16, seed=0, critic_state=True) as sampler:
        agent = ActorCriticAgent(sampler.spec)
        batch = sampler.collect(agent)
        assert (batch.observation["state"][..., 1] == batch.observation["observation"][..., 0]).all()
        PPO(agent).update(batch)
        with pytest.raises(UsageError, match="critic_state is for PPO"):
            QAgent(sampler.spec)
    policy, seen = rlkit.Policy(agent), np.ones((2, 2), np.float32)
    assert policy.act(seen[0]) in (0, 1)
    first, second = policy.values({"observation": seen, "state": np.eye(2)})
    assert first != second
    assert len(rlkit.evaluate(policy, Relay, 3).returns) == 3
    with pytest.raises(UsageError, match="no state"):
        SerialSampler(Scripted, critic_state=True)


def test_dqn_learns_a_team_game():
    with SerialSampler(Relay, 4, 4, seed=0) as sampler:
        agent = QAgent(sampler.spec, seed=0)
        algo = DQN(agent, learning_starts=200, compile=False, planned_steps=4000)
        while sampler.steps < 4000:
            algo.update(sampler.collect(agent))
    assert rlkit.evaluate(agent, Relay, 6).return_mean == pytest.approx((6 + 8 + 9) / 3)


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"overlap": True}, {"stop": True}])
def test_a_game_on_tensors_gives_each_seat_its_own_moves_and_result(options):
    generator, n_ended, n_decided = np.random.default_rng(0), 0, 0
    stop = (lambda: generator.random() < 0.1) if "stop" in options else None
    env = partial(TensorConnectFourEnv, players=2)
    with DeviceSampler(env, 8, 3, seed=0, overlap="overlap" in options) as sampler:
        agent, rewards = ActorCriticAgent(sampler.spec, seed=0), []
        agent.is_captured = "compile" in options
        for _ in range(40):
            batch = sampler.collect(agent, stop).numpy()
            n_ended += len(batch.episodes)
            boards, goes_on = batch.observation.astype(int), batch.valid & ~batch.terminated
            own, other = boards[:-1].sum((3, 4)).transpose(2, 0, 1)
            assert ((other - own) == batch.seat)[batch.valid].all()
            added = (boards[1:] - boards[:-1])[goes_on]
            assert (added.sum((2, 3)) == 1).all()
            assert (added[:, 0].sum(1).argmax(1) == batch.action[goes_on]).all()
            assert not batch.reward[~batch.terminated].any()
            rewards += batch.reward[batch.terminated].tolist()
            for row, column in np.argwhere(batch.terminated):
                n_decided += 1
                assert wins(boards[row, column], batch.action[row, column]) == (
                    batch.reward[row, column] == 1
                )
    assert 2 * n_ended - 16 <= n_decided <= 2 * n_ended
    assert min(rewards.count(1), rewards.count(-1)) > n_ended - 12 > 20


def wins(board, column):
    own = board[0].copy()
    own[board[:, :, column].sum(), column] = 1
    lines = [*own, *own.T, *(np.diagonal(each, k) for each in (own, own[::-1]) for k in range(-2, 4))]
    return any("1111" in "".join(map(str, line)) for line in lines)


def test_a_game_on_tensors_runs_in_the_other_modes_too():
    with SerialSampler("rlkit_envs:TensorConnectFour-v0", 2, 32, env_args={"players": 2}) as sampler:
        batch = sampler.collect(ActorCriticAgent(sampler.spec))
    assert {1, -1} <= set(batch.reward[batch.terminated])
    assert leaves(batch.observation)[0].shape == (2 * 32 + 2 + 1, 2, 2, 6, 7)


def test_what_games_cannot_do_is_refused():
    with DeviceSampler(partial(TensorConnectFourEnv, players=2), 2, 2) as sampler:
        with pytest.raises(UsageError, match="plays every seat"):
            sampler.set_opponents({"it": "random"})
        with pytest.raises(UsageError, match="without a memory"):
            sampler.collect(ActorCriticAgent(sampler.spec, recurrent="gru"))
        with pytest.raises(UsageError, match="R2D1 does not learn games"):
            rlkit.R2D1(QAgent(sampler.spec, recurrent="gru"))
    with pytest.raises(UsageError, match="a game in Python"):
        DeviceSampler(Relay)
    with pytest.raises(UsageError, match="Did you mean 'p1'"):
        SerialSampler(Scripted, seats=["p11"])
    with pytest.raises(UsageError, match=r"seats=.* does nothing"):
        SerialSampler("CartPole-v1", seats=["p1"])
    with SerialSampler("CartPole-v1") as sampler, pytest.raises(UsageError, match="only one agent"):
        sampler.set_opponents({"it": "random"})
