import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rlkit import DDPG, DQN, R2D1, SAC, TD3, ActorQAgent, QAgent, Runner, SerialSampler, UsageError, evaluate
from rlkit.algos import Minibatch, returns
from rlkit.checkpoints.store import listed
from rlkit.errors import RlkitWarning
from rlkit.replay import ring
from tests.toys import NESTED, Counter, Masked, Sampled, weights

BOX = Box(0, 4, (2,))
SMALL = {"replay_size": 400, "learning_starts": 16, "minibatch_size": 16, "replay_ratio": 2}


def make(kind, env, agent=None, horizon=8, **settings):
    sampler = SerialSampler(env, 4, horizon, seed=0)
    agent = kind.Agent(sampler.spec, seed=0, hidden=[16], **agent or {})
    return sampler, agent, kind(agent, **SMALL | settings)


def set_outputs(head, values):
    head.layers[-1].weight.data.zero_()
    head.layers[-1].bias.data = torch.tensor(values, dtype=torch.float32)


def drawn(algo, size):
    """A minibatch of `size` steps or sequences from its replay."""
    algo._rank_steps = [0]
    _, microbatch = next(algo._minibatches(1, size))
    return Minibatch(microbatch.source, [torch.tensor(array) for array in microbatch.arrays])


def errors(loss, minibatch):
    return loss(minibatch)[1]["priority"].detach()


def test_rescaling_by_hand():
    values = torch.tensor([-8.0, 0, 3, 1e-3, 1e5])
    assert returns.rescaled(values)[:3].tolist() == pytest.approx([-2.008, 0, 1.003])
    torch.testing.assert_close(returns.unrescaled(returns.rescaled(values)), values, atol=1e-6, rtol=1e-5)


def test_projection_by_hand():
    values, chances = torch.tensor([[-9.0, 0.5, 2], [0, 2, 9]]), torch.tensor([[0.2, 0.4, 0.4]] * 2)
    result = returns.projected(values, chances, torch.tensor([-2.0, 0, 2]))
    torch.testing.assert_close(result, torch.tensor([[0.2, 0.3, 0.5], [0, 0.2, 0.8]]))


@pytest.mark.parametrize(("double", "ahead"), [(True, 10), (False, 20)])
def test_dqn_targets_by_hand(double, ahead):
    sampler, agent, algo = make(DQN, lambda: Counter(2), gamma=0.5, double=double, n_step=1)
    algo.replay.append(sampler.collect(agent))
    set_outputs(agent.actions, [3, 1])
    set_outputs(algo.target.actions, [10, 20])
    minibatch = drawn(algo, 20)
    targets = torch.where(minibatch.observation[:, 1] == 0, 1 + ahead / 2, 2)
    assert (
        errors(algo.loss, minibatch).tolist() == (torch.tensor([3, 1])[minibatch.action] - targets).tolist()
    )


def test_hubers_loss_and_its_gradient_by_hand():
    sampler, agent, algo = make(DQN, lambda: Counter(1), huber_delta=2)
    algo.replay.append(sampler.collect(agent))
    set_outputs(agent.actions, [6, 0])  # the target is 1, so the errors are 5 and -1
    minibatch = drawn(algo, 2)
    minibatch.action = torch.tensor([0, 1])
    loss = algo.loss(minibatch)[0]
    assert loss == (2 * (5 - 1) + 0.5) / 2
    assert torch.autograd.grad(loss, agent.actions.layers[-1].bias)[0].tolist() == [2 / 2, -1 / 2]


class NeverTheLast(Masked):
    def look(self):
        observation, _ = super().look()
        self.mask[0], self.mask[4] = True, False
        return observation, {"action_mask": self.mask}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"dueling": True, "categorical": True}, {"dueling": True, "recurrent": "gru"}]
)
def test_an_illegal_action_with_a_huge_value_changes_no_target_and_is_never_taken(options, double):
    kind, more = (R2D1, {"burn_in": 2}) if "recurrent" in options else (DQN, {})
    sampler, agent, algo = make(kind, NeverTheLast, options, n_step=3, double=double, **more)
    for _ in range(2):
        algo.replay.append(sampler.collect(agent))  # the env raises on an illegal action
    before = errors(algo.loss, minibatch := drawn(algo, 8))
    for network in (agent, algo.target):
        network.actions.layers[-1].bias.data[-1] = 1e6
    torch.testing.assert_close(errors(algo.loss, minibatch), before)
    for epsilon in (0.0, 0.5):
        agent.explore(epsilon)
        assert sampler.collect(agent).action.max() < 4


def test_each_env_has_its_own_epsilon():
    sampler = SerialSampler(lambda: Counter(99), 3, 2000, seed=0)
    set_outputs((agent := QAgent(sampler.spec)).actions, [1, 0])
    agent.explore(0.5, spread=2)
    expected = [0.5 ** (1 + 2 * place) / 2 for place in (0, 0.618, 0.236)]
    assert sampler.collect(agent).action.mean(0) == pytest.approx(expected, abs=0.025)


def test_burn_in_gives_the_values_that_the_agent_had_as_it_acted():
    options = {"recurrent": "lstm", "previous_action": True, "previous_reward": True}
    sampler, agent, algo = make(R2D1, lambda: Sampled(action_space=Discrete(3, start=2)), options, burn_in=5)
    acted, act = {}, agent.actor()

    def recording(observation, *rest):
        result = act(observation, *rest)
        acted.update(zip(map(bytes, observation[0]), result[1], strict=True))
        return result

    agent.actor = lambda *_, **__: recording
    for _ in range(5):
        algo.replay.append(sampler.collect(agent))
    minibatch = drawn(algo, 12)
    expected = [acted[bytes(row)] for row in minibatch.observation.numpy()]
    assert len(expected) == 12 * 8
    np.testing.assert_allclose(algo._outputs(minibatch)[0].detach(), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "ahead"), [(DDPG, 8), (TD3, 6), (SAC, None)])
def test_critic_targets_by_hand(kind, ahead):
    sampler, agent, algo = make(kind, lambda: Sampled(action_space=Box(0, 4, (1,))), gamma=0.5)
    algo.replay.append(sampler.collect(agent))
    for head, value in zip([*agent.critics, *algo.target.critics], (100, 100, 8, 6), strict=True):
        set_outputs(head, [value])
    set_outputs(agent.policy, [0, 0])
    minibatch = drawn(algo, 99)
    if kind is SAC:
        noise = minibatch.next_noise[:, 0]
        ahead = 6 + noise**2 / 2 + math.log(2 * math.pi) / 2 + (1 - noise.tanh() ** 2).log()
    assert set(minibatch.discount.tolist()) == {0, 0.5}
    expected = 100 - minibatch.reward - minibatch.discount * ahead
    np.testing.assert_allclose(errors(algo.critic_loss, minibatch), expected, rtol=1e-5)


def test_sac_leaves_frozen_weights_and_learns_the_others():
    sampler, agent, algo = make(SAC, lambda: Sampled(action_space=BOX))
    frozen, free = agent.policy.layers[0].requires_grad_(False), agent.policy.layers[1]
    before = [layer.weight.clone() for layer in (frozen, free)]
    algo.update(sampler.collect(agent))
    assert (torch.equal(frozen.weight, before[0]), torch.equal(free.weight, before[1])) == (True, False)


def test_warm_up_is_uniform_over_the_box():
    sampler, agent, _ = make(SAC, lambda: Sampled(action_space=BOX), horizon=500)
    assert np.quantile(sampler.collect(agent).action, [0, 0.25, 0.5, 1]) == pytest.approx(
        [0, 1, 2, 4], abs=0.12
    )


class Aim(Sampled):
    """One step, whose best action is 2 plus the observation."""

    def __init__(self):
        super().__init__(Box(-1, 1, (1,)), Box(0, 4, (1,)))

    def reset(self, **options):
        self.seen, info = super().reset(**options)
        return self.seen, info

    def step(self, action):
        return self.seen, -abs(action[0] - 2 - self.seen[0]), True, False, {}


@pytest.mark.parametrize("kind", [DDPG, TD3, SAC])
def test_the_policy_climbs_the_critic(kind):
    sampler = SerialSampler(Aim, 4, 16, seed=0)
    agent = ActorQAgent(sampler.spec, seed=0, hidden=[32, 32])
    algo = kind(agent, lr=5e-3, learning_starts=128, minibatch_size=64, replay_ratio=64, replay_size=1000)
    while sampler.steps < 500:
        stats = algo.update(sampler.collect(agent))
    assert evaluate(agent, Aim, 30).return_mean > -0.25  # a constant action gets -0.5
    assert stats.get("temperature", 0) < 0.5


@pytest.mark.parametrize("options", [{}, {"dueling": True, "categorical": True}])
def test_dqn_learns_the_best_legal_action(options):
    more = {"prioritized": bool(options), "value_rescaling": bool(options)}
    sampler, agent, algo = make(DQN, lambda: Masked(length=1), options, lr=1e-2, replay_ratio=8, **more)
    while sampler.steps < 800:
        algo.update(sampler.collect(agent))
    best = evaluate(lambda _, mask: np.flatnonzero(mask)[-1], lambda: Masked(length=1), 30)
    assert evaluate(agent, lambda: Masked(length=1), 30).returns == best.returns


IMAGES = Dict(image=Box(0, 255, (36, 36), np.uint8), rest=NESTED)
RESUMED = {
    "dqn": (DQN, Masked, {"dueling": True}, {"prioritized": True, "n_step": 3, "target_every": 5}),
    "dqn-images": (DQN, lambda: Sampled(IMAGES), {"cnn": "small"}, {"compress": True, "replay_dir": "disk"}),
    "r2d1": (R2D1, Masked, {"recurrent": "gru", "previous_reward": True}, {"burn_in": 3}),
    "td3": (TD3, lambda: Sampled(NESTED, BOX), {}, {"normalize_observations": True}),
    "sac": (SAC, lambda: Sampled(action_space=BOX), {}, {"prioritized": True}),
}


def trained(name, folder, iterations, resume=False, **changes):
    kind, env, agent, settings = RESUMED[name]
    parts = make(kind, env, agent, **settings | {"replay_size": 100} | changes)
    Runner(*parts, folder, resume=resume, quiet=True, checkpoint_every_iterations=2).train(
        iterations=iterations
    )
    return parts[2]


@pytest.mark.parametrize("name", RESUMED)
def test_resume_is_exact_with_replay_cursor_and_priorities(name, monkeypatch):
    monkeypatch.setattr(ring, "SHARD_BYTES", 20_000 if "images" in name else 700)
    trained(name, "broken", 5)
    resumed, whole = trained(name, "broken", 8, resume=True), trained(name, "whole", 8)
    assert resumed.updates == whole.updates > 0
    assert torch.equal(weights(resumed.agent), weights(whole.agent))
    assert torch.equal(weights(resumed.target), weights(whole.target))


def test_checkpoints_share_the_replay_that_has_not_changed(monkeypatch):
    monkeypatch.setattr(ring, "SHARD_BYTES", 700)
    trained("dqn", "run", 10, replay_size=1000)
    with pytest.warns(RlkitWarning, match="replay_size 1000 -> 500"):
        assert len(trained("dqn", "run", 12, resume=True, replay_size=500).replay) == 12 * 32
    older, newer = (
        {file.stat().st_ino for file in path.glob("piece_*")} for path in listed(Path("run/checkpoints"))[-2:]
    )
    assert len(older - newer) <= 2 < len(older & newer)


def test_a_damaged_piece_falls_back_to_the_checkpoint_before():
    trained("dqn", "run", 4)
    (listed(Path("run/checkpoints"))[-1] / "piece_00000.safetensors").write_bytes(b"torn")
    with pytest.warns(RlkitWarning, match="piece_00000.* the one before it is used"):
        resumed = trained("dqn", "run", 4, resume=True)
    assert torch.equal(weights(resumed.agent), weights(trained("dqn", "whole", 4).agent))


def test_a_replay_that_no_checkpoint_has_whole_starts_empty():
    before = trained("dqn", "run", 4)
    for path in Path("run").glob("checkpoints/*/piece_*"):
        path.unlink()
    with pytest.warns(RlkitWarning, match="the replay starts empty"):
        after = trained("dqn", "run", 5, resume=True, learning_starts=32)
    assert (len(after.replay), after.updates) == (32, before.updates)
    assert torch.equal(weights(after.agent.actions), weights(before.agent.actions))


def test_resuming_with_another_horizon_is_refused_before_anything_is_written():
    trained("dqn", "run", 2)
    with pytest.raises(UsageError, match="stored with horizon = 8, not 9"):
        trained("dqn", "run", 3, resume=True, horizon=9)
    assert "horizon = 8" in Path("run/config.toml").read_text()


def test_weights_that_are_loaded_late_reach_the_target():
    sampler, agent, algo = make(DQN, Masked, lr=0.0)
    set_outputs(agent.actions, [7] * 5)
    before = copy.deepcopy(agent.actions)
    algo.update(sampler.collect(agent))
    assert torch.equal(weights(algo.target.actions), weights(before))


@pytest.mark.parametrize(
    ("kind", "space", "agent", "message"),
    [
        (DQN, BOX, {}, "need a Discrete space"),
        (DQN, MultiDiscrete([2, 2]), {}, "need a Discrete space"),
        (DQN, Discrete(2), {"recurrent": "lstm"}, "Use R2D1"),
        (R2D1, Discrete(2), {}, "needs an agent with a memory"),
        (SAC, Discrete(2), {}, "need a Box"),
        (TD3, Box(0, np.inf, (1,)), {}, "needs bounds"),
    ],
)
def test_a_pairing_that_makes_no_sense_is_refused(kind, space, agent, message):
    with pytest.raises(UsageError, match=message):
        make(kind, lambda: Sampled(action_space=space), agent)
