"""`DeviceSampler`: its batches, its errors, and training on it."""

import csv
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeReward, NumpyToTorch

import rlkit
from rlkit import PPO, ActorCriticAgent, DeviceSampler, Runner, SerialSampler
from rlkit.agents.history import past_along
from rlkit.buffers import leaves
from rlkit.buffers.arrays import to_host
from rlkit.config.classes import ALGORITHMS
from rlkit.errors import EnvError, NonFiniteError, NotEnoughMemoryError, RlkitWarning, UsageError
from rlkit_envs import TensorCartPoleEnv
from tests.samplers.tensor_toys import Corridor, Simulator

CART_POLE, CONNECT_FOUR = "rlkit_envs:TensorCartPole-v0", "rlkit_envs:TensorConnectFour-v0"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FIELDS = (
    "observation",
    "mask",
    "action",
    "reward",
    "terminated",
    "truncated",
    "valid",
    "first",
    "duration",
    "state",
)


def parts(env, n_envs=4, horizon=8, agent=None, **options):
    sampler = DeviceSampler(env, n_envs, horizon, seed=0, **options)
    return sampler, ActorCriticAgent(sampler.spec, seed=0, hidden=[8], device=sampler.device, **agent or {})


def arrays(batch):
    batch = batch.numpy()
    return [
        leaf.copy()
        for name in FIELDS
        if getattr(batch, name) is not None
        for leaf in leaves(getattr(batch, name))
    ]


def weights(agent):
    return torch.cat([each.detach().cpu().flatten() for each in agent.parameters()])


def from_numpy(name, mode=AutoresetMode.NEXT_STEP, **arguments):
    def make(num_envs, device):
        options = {"vector_kwargs": {"autoreset_mode": mode}, **arguments}
        return NumpyToTorch(gymnasium.make_vec(name, num_envs, "sync", **options), device)

    return make


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_by_hand_where_the_final_observation_is_missing(device):
    sampler, agent = parts(Simulator, 2, 6, env_args={"lengths": (2, 9)}, device=device)
    batch = sampler.collect(agent)
    assert batch.reward.device == sampler.device
    batch = batch.numpy()
    # The observation before each time-out stands in for the final one, in a row of its own.
    assert batch.observation[:, 0].tolist() == [[0, 0], [0, 1], [0, 1], [1, 0], [1, 1], [1, 1], [2, 0]]
    assert batch.valid.T.tolist() == [[1, 1, 0, 1, 1, 0], [1, 1, 1, 1, 0, 0]]
    assert batch.reward.T.tolist() == [[1, 2, 0, 1, 2, 0], [1, 2, 3, 4, 0, 0]]
    assert batch.truncated[:, 0].tolist() == [0, 1, 0, 0, 1, 0]
    assert batch.first[:, 0].tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert batch.observation[:, 1, 1].tolist() == [0, 1, 2, 3, 4, 4, 4]
    assert list(batch.episodes) == [rlkit.buffers.Episode(3, 2, {"success": False}, 0, row) for row in (1, 4)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("final", [None, "final_obs", "final_observation"])
@pytest.mark.parametrize("horizon", [1, 2, 5, 16])
def test_same_step_resets_lose_no_step_and_keep_each_successor(horizon, final, device):
    sampler, agent = parts(Simulator, 4, horizon, env_args={"final": final}, device=device)
    steps, episodes, last, generator = [[] for _ in range(4)], [], None, np.random.default_rng(horizon)
    for _ in range(12):
        batch = sampler.collect(agent, stop=lambda: generator.random() < 0.05).numpy()
        if last is not None:
            np.testing.assert_array_equal(batch.observation[0], last)
        last, episodes = batch.observation[-1].copy(), episodes + list(batch.episodes)
        assert batch.mask.any(2).all()
        for row, env in np.argwhere(batch.valid):
            now, after = batch.observation[row : row + 2, env]
            steps[env].append(now.tolist())
            assert batch.mask[row, env, batch.action[row, env]]
            assert (batch.reward[row, env], batch.first[row, env]) == (now[1] + 1, now[1] == 0)
            if not batch.terminated[row, env]:
                shown = now[1] + (bool(final) or not batch.truncated[row, env])
                assert after.tolist() == [now[0], shown]
                assert batch.mask[row + 1, env].tolist() == [i != shown % 3 for i in range(3)]
    calls = sampler._env.calls
    assert calls >= 4
    assert sampler.steps == 4 * calls
    for env, length in enumerate((1, 2, 3, 7)):
        assert steps[env] == [list(divmod(call, length)) for call in range(calls)]
        own = [(each.total_reward, each.length, each.info) for each in episodes if each.env == env]
        extra = {"steps": length} if final else {}
        total = length * (length + 1) / 2
        assert own == [(total, length, {"success": i % 3 == 2} | extra) for i in range(calls // length)]


@pytest.mark.parametrize("name", ["Taxi-v4", "Pendulum-v1", "Blackjack-v1"])
def test_numpy_to_torch_gives_the_batches_of_the_serial_sampler(name):
    class WithoutNoise(ActorCriticAgent):
        def noise(self, generator, rows, column=0):
            return np.full((rows, self.noise_size), 0.1 * column, np.float32)

    def on_host(num_envs):
        return gymnasium.make_vec(name, num_envs, "sync", max_episode_steps=5)

    samplers = (
        DeviceSampler(from_numpy(name, max_episode_steps=5), 3, 8, seed=0),
        SerialSampler(on_host, 3, 8, seed=0),
    )
    agent = WithoutNoise(samplers[1].spec, seed=0)
    for _ in range(3):
        ours, theirs = (sampler.collect(agent) for sampler in samplers)
        for found, expected in zip(arrays(ours), arrays(theirs), strict=True):
            np.testing.assert_array_equal(found, expected)
        assert ours.episodes
        for found, expected in zip(ours.episodes, theirs.episodes, strict=True):
            assert (found.env, found.row, found.length) == (expected.env, expected.row, expected.length)
            assert found.total_reward == pytest.approx(expected.total_reward)


def test_returns_are_in_the_envs_own_units_under_a_reward_normaliser():
    def make(num_envs):
        return NumpyToTorch(NormalizeReward(gymnasium.make_vec("CartPole-v1", num_envs)))

    sampler, agent = parts(make, 4, 64)
    episodes = sampler.collect(agent).episodes
    assert len(episodes) > 2
    assert episodes.total_reward.tolist() == episodes.length.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("env", "agent"),
    [(CONNECT_FOUR, {}), (Corridor, {"recurrent": "gru", "previous_action": True, "previous_reward": True})],
)
def test_the_captured_loop_gives_the_batches_of_the_eager_one(env, agent, device):
    options = {"device": device} | ({"duration_key": "time"} if env is Corridor else {})
    (eager, plain), (captured, fast) = (parts(env, 4, 12, agent, **options) for _ in range(2))
    fast.is_captured = True
    with warnings.catch_warnings(action="error", category=RlkitWarning):
        for _ in range(3):
            ours, theirs = captured.collect(fast), eager.collect(plain)
            for found, expected in zip(arrays(ours), arrays(theirs), strict=True):
                np.testing.assert_allclose(found, expected, atol=1e-4)
            assert [each.info for each in ours.episodes] == [each.info for each in theirs.episodes]
    assert ours.episodes
    assert (captured._collector._stepper.captured.graphs, fast.acting.graphs) == (1, 0)


def test_a_recurrent_state_is_the_one_that_learning_works_out():
    for env in (Corridor, Simulator):
        sampler, agent = parts(
            env, 4, 7, {"recurrent": "lstm", "previous_action": True, "previous_reward": True}
        )
        rollout, batch = rlkit.Rollout(agent, 64), sampler.collect(agent).numpy()
        for _ in range(4):
            rollout.load(batch)
            past = past_along(agent, batch.state, batch.first[:-1], batch.action[:-1], batch.reward[:-1])
            observation = [torch.as_tensor(leaf[:-1]).flatten(0, 1) for leaf in leaves(batch.observation)]
            hidden = agent(observation, None, past._replace(wants_hidden=True))[2].detach().numpy()
            expected = agent.next_state(hidden, batch.action[-1], batch.reward[-1])
            goes_on = batch.valid[-1] & ~(batch.terminated | batch.truncated)[-1]
            is_first, batch = batch.first[-1].copy(), sampler.collect(agent).numpy()
            np.testing.assert_allclose(batch.state[goes_on], expected[goes_on], atol=1e-5)
            assert not batch.state[is_first].any()


def test_a_step_of_a_subclass_or_a_wrapper_runs():
    class Doubled(TensorCartPoleEnv):
        def step(self, actions):
            observation, reward, *rest = super().step(actions)
            return observation, 2 * reward, *rest

    def wrapped(num_envs):
        return gymnasium.wrappers.vector.TransformReward(
            TensorCartPoleEnv(num_envs), lambda reward: 2 * reward
        )

    for env in (Doubled, wrapped):
        sampler, agent = parts(env)
        assert sampler.collect(agent).reward[0].tolist() == [2] * 4


def test_a_transition_that_cannot_be_captured_is_called_beside_the_captured_policy():
    class Branching(TensorCartPoleEnv):
        def transition(self, state, action, noise):
            return super().transition(state, action if noise.sum() >= 0 else 1 - action, noise)

    (sampler, agent), (other, plain) = parts(Branching), parts(CART_POLE)
    agent.is_captured = True
    with pytest.warns(RlkitWarning, match="The env's step runs eagerly"):
        batch = sampler.collect(agent)
    assert agent.acting.graphs == 1
    torch.testing.assert_close(batch.observation, other.collect(plain).observation)


def test_a_simulator_that_is_no_vector_env_resets_in_the_same_step():
    class Plain:
        def __init__(self, num_envs, device):
            inner = Simulator(num_envs, device)
            names = "num_envs", "single_observation_space", "single_action_space", "reset", "step", "close"
            vars(self).update({name: getattr(inner, name) for name in names})

    ours, theirs = (arrays(sampler.collect(agent)) for sampler, agent in (parts(Plain), parts(Simulator)))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, expected)


def spoil(place, value):
    def change(calls, result):
        if calls == 3:
            target = result[4] if place == "action_mask" else result
            target[place] = target[place].clone()
            target[place][2] = value

    return change


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoil(0, np.nan), "env 2 .* step 3 .*observation is NaN"),
        (spoil(1, np.inf), "env 2 .* step 3 .*reward is NaN or infinite"),
        (spoil("action_mask", False), "env 2 .* step 3 .*no legal action"),
        (lambda _, result: result.__setitem__(1, result[1][:1]), r"step 1 .*reward has shape \(1,\)"),
        (lambda *_: 1 / 0, "env 0 to 3 .* step 1 .*ZeroDivisionError"),
    ],
)
def test_a_fault_names_its_env_and_step(change, message, device):
    sampler, agent = parts(Simulator, env_args={"lengths": (99,), "change": change}, device=device)
    with pytest.raises(EnvError, match=message):
        sampler.collect(agent)


@pytest.mark.parametrize("device", DEVICES)
def test_a_discrete_observation_outside_its_space_is_named(device):
    class Beyond(Corridor):
        def transition(self, state, action, noise):
            state, observation, *rest = super().transition(state, action, noise)
            return state, observation | {"cell": observation["cell"] + 7}, *rest

    sampler, agent = parts(Beyond, device=device)
    with pytest.raises(EnvError, match=r"env 0 .* step 1 .*observation.cell is outside its space"):
        sampler.collect(agent)


def test_a_nan_action_is_the_policys_fault():
    sampler, agent = parts(Corridor)
    agent.distribution.continuous.log_std.data.fill_(np.nan)
    with pytest.raises(NonFiniteError, match="policy"):
        sampler.collect(agent)


def test_a_failed_simulator_is_made_anew_if_restarts_allow():
    made = []

    def make(num_envs, device):
        made.append(num_envs)
        return Simulator(num_envs, device, change=(lambda *_: 1 / 0) if len(made) == 1 else None)

    sampler, agent = parts(make, restarts=1)
    assert "ZeroDivisionError" in sampler.collect(agent).failures[0]
    assert len(made) == 2


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "single env.*NumpyToTorch"),
        ("CartPole-v1", {"vectorized": True}, "gives no tensors"),
        (lambda: TensorCartPoleEnv(3), {}, "vector env of 3, but n_envs is 4"),
        (CART_POLE, {"device": "cuda:99"}, "not there"),
    ],
)
def test_what_cannot_run_on_a_device_is_refused(env, options, message):
    with pytest.raises(UsageError, match=message):
        DeviceSampler(env, 4, 8, **options)


def test_a_batch_that_does_not_fit_is_refused():
    with pytest.raises(NotEnoughMemoryError, match="n_envs x horizon"):
        DeviceSampler(CART_POLE, 1024, 2**30)


@pytest.mark.cuda
def test_an_agent_on_another_device_is_refused():
    sampler = DeviceSampler(CART_POLE, device="cuda")
    with pytest.raises(UsageError, match=r"device=sampler\.device"):
        sampler.collect(ActorCriticAgent(sampler.spec))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_trains_and_its_policy_loads(name, device):
    kind = ALGORITHMS[name]
    env = from_numpy("Pendulum-v1", max_episode_steps=5) if kind.Agent is rlkit.ActorQAgent else CONNECT_FOUR
    sampler = DeviceSampler(env, 4, 8, seed=0, device=device)
    agent = kind.Agent(
        sampler.spec, hidden=[8], device=device, **{"recurrent": "gru"} if name == "r2d1" else {}
    )
    replay = {"replay_size": 999, "learning_starts": 16, "minibatch_size": 16, "replay_ratio": 2}
    before, algo = weights(agent), kind(agent, **{} if kind.Agent is ActorCriticAgent else replay)
    summary = Runner(sampler, agent, algo, "run", quiet=True).train(iterations=6)
    assert summary["episodes"] > 4
    assert not torch.equal(weights(agent), before)
    assert torch.equal(weights(rlkit.load_policy("run").agent), weights(agent))


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("agent", [{}, {"recurrent": "lstm", "previous_reward": True}])
def test_ppo_learns_from_a_batch_on_cuda_as_from_its_copy_on_the_host(agent, compile):
    (sampler, ours), (_, theirs) = (parts(Corridor, 16, 12, agent, device="cuda") for _ in range(2))
    # With one minibatch an epoch, the order of the rows does not matter.
    on_device, on_host = (
        PPO(ours, compile=compile, minibatch_size=999),
        PPO(theirs, compile=False, minibatch_size=999),
    )
    with warnings.catch_warnings(action="error", category=RlkitWarning):
        for _ in range(3):
            batch = sampler.collect(ours)
            assert on_device.update(batch) == pytest.approx(on_host.update(batch.numpy()), abs=2e-3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_on_a_pure_env_equals_an_unbroken_one(device):
    def trained(folder, iterations, resume=False):
        sampler, agent = parts(Corridor, agent={"recurrent": "gru"}, device=device)
        Runner(sampler, agent, PPO(agent), folder, resume=resume, quiet=True).train(iterations=iterations)
        return weights(agent)

    trained("broken", 2)
    torch.testing.assert_close(
        trained("broken", 4, True), trained("whole", 4), rtol=0, atol=1e-5 * (device != "cpu")
    )


def test_a_simulator_starts_new_episodes_on_resuming():
    sampler, agent = parts(Simulator)
    sampler.collect(agent)
    assert sampler.load_state_dict(sampler.state_dict()) == [0, 1, 2, 3]
    batch = sampler.collect(agent)
    assert batch.first[0].all()
    assert not batch.observation[0].any()


def test_a_time_out_without_a_final_observation_is_bootstrapped():
    def pay_one(_, result):
        result[0], result[1], result[2] = 0 * result[0], torch.ones(16), torch.zeros(16, dtype=torch.bool)

    sampler, agent = parts(Simulator, 16, 16, env_args={"lengths": (2,), "change": pay_one})
    algo = PPO(
        agent, gamma=0.8, lr=0.05, normalize_rewards=False, normalize_observations=False, compile=False
    )
    for _ in range(40):
        algo.update(sampler.collect(agent))
    # Taken as an end, it would give a value of 1.4.
    assert agent([torch.zeros(1, 2)])[1].item() == pytest.approx(5, abs=0.3)


def test_the_command_line_learns_cart_pole_in_device_mode():
    options = {"env": CART_POLE, "mode": "device", "n_envs": 32, "horizon": 32, "seed": 0, "device": "cpu"}
    run = rlkit.train("ppo", "run", steps=30_000, quiet=True, **options)
    with open(run / "progress.csv") as file:
        assert float(list(csv.DictReader(file))[-1]["return_mean"]) > 80


@pytest.mark.parametrize("captured", [False, True])
def test_with_overlap_a_batch_comes_from_the_weights_of_the_call_before(captured):
    (ahead, agent), (in_turn, plain) = parts(Corridor, overlap=True), parts(Corridor)
    agent.is_captured = captured
    for number in range(4):
        batch, expected = ahead.collect(agent), in_turn.collect(plain)
        log_prob = plain.score(
            [leaf[:-1].flatten(0, 1) for leaf in leaves(expected.observation)],
            expected.mask[:-1].flatten(0, 1),
            [leaf.flatten(0, 1) for leaf in leaves(expected.action)],
        )[0]
        plain.load_state_dict(agent.state_dict())
        with torch.no_grad():  # while the next batch is under way
            for weight in agent.parameters():
                weight.add_(0.3 * torch.randn(weight.shape, generator=torch.manual_seed(number)))
        for found, wanted in zip(arrays(batch), arrays(expected), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
        torch.testing.assert_close(
            batch.log_prob[batch.valid], log_prob[batch.valid.flatten()], atol=1e-4, rtol=0
        )
        assert batch.lag == min(number, 1)
    assert ahead._collector._stepper.captured.graphs == captured


def test_overlap_is_refused_where_it_would_gain_nothing():
    with pytest.raises(UsageError, match="pure step on the CPU"):
        DeviceSampler(Simulator, overlap=True)


def test_a_curriculum_never_has_two_instances_of_a_simulator():
    alive, lengths = set(), []

    class Sole(Simulator):
        def __init__(self, num_envs, device, length=7):
            assert not alive
            super().__init__(num_envs, device, (length,))
            alive.add(self)
            lengths.append(length)

        def close_extras(self):
            alive.discard(self)

    sampler, agent = parts(Sole)
    stages = [{"env_args": {"length": 2}, "steps": 1}]
    Runner(sampler, agent, PPO(agent), "run", quiet=True, stages=stages).train(iterations=2)
    assert lengths == [7, 2, 7]


def test_a_state_may_come_back_with_its_keys_in_another_order():
    class Reordered(Corridor):
        def transition(self, state, action, noise):
            state, *rest = super().transition(state, action, noise)
            return dict(reversed(state.items())), *rest

    ours, theirs = (arrays(sampler.collect(agent)) for sampler, agent in (parts(Reordered), parts(Corridor)))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_step_beside_a_transition_runs():
    class Both(Corridor):
        transition = Corridor.transition

        def step(self, actions):
            observation, reward, *rest = super().step(actions)
            return observation, 0 * reward + 7, *rest

    sampler, agent = parts(Both)
    assert sampler.collect(agent).reward[0].tolist() == [7] * 4


def test_resets_of_another_kind_than_was_declared_are_refused():
    def undeclared(num_envs, device):
        env = Simulator(num_envs, device, (5,), "final_obs")
        env.metadata = {}
        return env

    def never_resetting(num_envs, device):
        env = Simulator(num_envs, device, (999,), change=lambda calls, result: result[3].fill_(calls > 5))
        names = "num_envs", "single_observation_space", "single_action_space", "reset", "step", "close"
        return SimpleNamespace(**{name: getattr(env, name) for name in names})

    for env, message in ((undeclared, "seems to reset in the same step"), (never_resetting, "not to reset")):
        sampler, agent = parts(env, horizon=300)
        with pytest.raises(EnvError, match=message):
            sampler.collect(agent)


def test_numpy_to_torch_over_same_step_resets_gives_the_final_observations():
    def on_host(num_envs):
        options = {"vector_kwargs": {"autoreset_mode": AutoresetMode.SAME_STEP}, "max_episode_steps": 3}
        return gymnasium.make_vec("Pendulum-v1", num_envs, "sync", **options)

    sampler, agent = parts(from_numpy("Pendulum-v1", AutoresetMode.SAME_STEP, max_episode_steps=3))
    agent.distribution.log_std.data.fill_(-20)
    expected = SerialSampler(on_host, 4, 8, seed=0).collect(agent)
    np.testing.assert_allclose(sampler.collect(agent).observation, expected.observation, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_sequence_leaves_out_the_rows_in_which_its_env_waited(device):
    sampler = DeviceSampler(Simulator, 2, 12, env_args={"lengths": (5, 999)}, device=device)
    agent = rlkit.QAgent(sampler.spec, recurrent="gru", device=device)
    algo = rlkit.R2D1(agent, burn_in=4, learning_starts=10**6, replay_size=999, n_step=1)
    for _ in range(3):
        algo.update(sampler.collect(agent))
    sample = algo.replay.sample(32, np.random.default_rng(0))
    steps, weight = to_host([sample.current.observation[0][:, 1], sample.weight])
    steps, weight = steps.reshape(-1, 32), weight.reshape(-1, 32)
    endless = np.flatnonzero(steps.max(0) > 5)
    assert len(endless)
    for column in endless:
        rows = 4 + np.count_nonzero(weight[:, column]) + 1
        assert 4 + 9 <= rows < len(steps)
        assert np.diff(steps[:rows, column]).tolist() == [1] * (rows - 1)


@pytest.mark.cuda
def test_a_pure_step_that_indexes_with_a_list_is_captured_on_cuda():
    class Mirrored(TensorCartPoleEnv):
        def transition(self, state, action, noise):
            return super().transition(state, action, noise[:, [3, 2, 1, 0]])

    sampler, agent = parts(Mirrored, device="cuda")
    agent.is_captured = True
    assert sampler.collect(agent).steps
    assert sampler._collector._stepper.captured.graphs == 1


def test_a_transition_that_resets_at_once_is_refused():
    class Hasty(Corridor):
        def transition(self, state, action, noise):
            state, observation, reward, *rest = super().transition(state, action, noise)
            return state, observation, reward + 1, *rest

    sampler, agent = parts(Hasty, horizon=12)
    with pytest.raises(EnvError, match="must only start the next one"):
        sampler.collect(agent)


def test_a_simulator_s_id_gets_the_number_of_envs_and_its_wrapper_s_spaces_count():
    class Registered(gymnasium.Env):
        def __init__(self, num_envs=1, device=None):
            self.inner = inner = Simulator(num_envs, device)
            names = "num_envs", "single_observation_space", "single_action_space", "observation_space"
            vars(self).update(
                {name: getattr(inner, name) for name in (*names, "action_space", "step", "reset")}
            )

    def wrapped(num_envs, device):
        env = gymnasium.Wrapper(Registered(num_envs, device))
        env.single_observation_space = gymnasium.spaces.Box(0, 99, (2,))
        return env

    gymnasium.register("RegisteredSimulator-v0", Registered)
    sampler, agent = parts("RegisteredSimulator-v0")
    assert sampler.collect(agent).reward[0].tolist() == [1] * 4
    assert DeviceSampler(wrapped, 4).spec.observation_space.high.tolist() == [99, 99]


def test_it_collects_in_inference_mode_and_under_a_default_of_float64():
    torch.set_default_dtype(torch.float64)
    try:
        sampler, agent = parts(CART_POLE)
        with torch.inference_mode():
            batch = sampler.collect(agent)
        assert PPO(agent).update(batch)["entropy"] == pytest.approx(np.log(2), abs=0.01)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_subclass_that_overrides_learn_gets_arrays_unless_it_asks():
    class Counting(PPO):
        def learn(self, batch):
            return super().learn(batch)

    class Asking(Counting):
        takes_tensors, learn = True, Counting.learn

    assert [kind.takes_tensors for kind in (rlkit.A2C, rlkit.SAC, Counting, Asking)] == [
        True,
        True,
        False,
        True,
    ]
