"""A policy's batched actions, probabilities and values, and the same from ONNX."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rlkit import (
    DDPG,
    DQN,
    PPO,
    ActorCriticAgent,
    ActorQAgent,
    Policy,
    QAgent,
    SerialSampler,
    UsageError,
    export_onnx,
    load_policy,
)
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.checkpoints.contents import Checkpoint
from rlkit.distributions import Categorical
from tests.capture.pairs import boxed, make
from tests.toys import NESTED, VECTOR, Counter, Masked, Orders, Sampled, parts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FED = {"recurrent": "lstm", "previous_action": True, "previous_reward": True}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def policy_for(env, kind=ActorCriticAgent, **options):
    agent = kind(SerialSampler(env, 1).spec, seed=0, **options)
    generator = torch.Generator().manual_seed(0)
    for parameter in agent.parameters():  # so that the actions depend on the observations
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return Policy(agent)


def singles(env, n):
    env.observation_space.seed(0)
    observations, infos = zip(*(env.reset(seed=seed) for seed in range(n)), strict=True)
    return list(observations), [info["action_mask"] for info in infos] if infos[0] else None


def with_logits(env, logits):
    policy = policy_for(env, hidden=[])
    layer = policy.agent.model.policy.layers[0]
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(logits, dtype=torch.float32).log()
    return policy


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        (Masked, ActorCriticAgent),
        (Masked, QAgent),
        (boxed, ActorQAgent),
        (Orders, ActorCriticAgent),
        (lambda: Masked("rllib", MultiDiscrete([3, 2, 3], start=[1, 0, 4])), ActorCriticAgent),
        (lambda: Masked("info", MultiBinary(3), lambda mask: mask.reshape(3, 2)), ActorCriticAgent),
        (lambda: Masked("info", MultiDiscrete([2, 3]), lambda mask: (mask[:2], mask[2:])), ActorCriticAgent),
        (lambda: Sampled(NESTED, Tuple([Discrete(3), Box(0, 1, ())])), ActorCriticAgent),
        (lambda: Sampled(Tuple([Discrete(4, start=2), VECTOR])), QAgent),
    ],
)
@pytest.mark.parametrize("n", [0, 1, 7])
def test_a_batch_gives_what_single_calls_give(env, kind, n):
    policy, space = policy_for(env, kind), env().observation_space
    observations, masks = singles(env(), 7)
    stacked = concatenate(space, observations[:n], create_empty_array(space, n)) if n else []
    expected = [policy.act(observations[i], masks and masks[i]) for i in range(n)]
    for given in (observations[:n], stacked):
        actions = policy.act_batch(given, mask=masks and masks[:n])
        batched = gymnasium.vector.utils.batch_space(policy.spec.action_space, 7)
        found = list(iterate(batched, actions))
        assert len(found) == n
        for ours, theirs in zip(found, expected, strict=True):
            flat = [gymnasium.spaces.flatten(policy.spec.action_space, each) for each in (ours, theirs)]
            np.testing.assert_allclose(*flat, atol=1e-5)
        assert policy.values(given, mask=masks and masks[:n]).shape == (n,)


def test_masks_may_come_part_by_part():
    policy, (observations, masks) = policy_for(Orders), singles(Orders(), 9)
    by_part = {key: np.stack([mask[key] for mask in masks]) for key in masks[0]}
    assert (policy.probabilities(observations, by_part) == policy.probabilities(observations, masks)).all()
    by_part["unit"][6], by_part["target"][6, 1] = True, False
    with pytest.raises(UsageError, match=r"In row 6.*no legal action.*after the legal choice"):
        policy.act_batch(observations, by_part)


def test_probabilities_are_flat_and_zero_where_illegal():
    policy = with_logits(lambda: Masked("info", MultiDiscrete([3, 2])), [1, 3, 4, 1, 4])
    found = policy.probabilities(np.zeros((2, 3)), [[1, 1, 0, 1, 1], [1, 1, 1, 1, 0]])
    np.testing.assert_allclose(found, [[0.25, 0.75, 0, 0.2, 0.8], [0.125, 0.375, 0.5, 1, 0]], 1e-6)
    assert policy.probabilities([], []).shape == (0, 5)


def test_a_dependent_part_is_conditional_on_the_greedy_choice():
    policy = with_logits(Orders, [1, 1, 3, 5, 1, 3, 9, 1])  # the targets, the units and the speed
    mask = {"unit": [[1, 1, 0]], "target": [[[1, 0, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0]]]}
    found = policy.probabilities(np.zeros((1, 3)), mask)
    np.testing.assert_allclose(found, [[0, 0.25, 0.75, 0, 0.25, 0.75, 0]], 1e-6)


def test_samples_follow_the_probabilities_and_the_seed():
    policy, n = with_logits(Masked, [1, 1, 3, 1, 1]), 10_000
    inputs = np.broadcast_to(np.float32(0), (n, 3)), np.broadcast_to([0, 1, 1, 0, 0], (n, 5))
    policy.reset(seed=1)
    actions = policy.act_batch(*inputs, stochastic=True)
    assert np.bincount(actions) / n == pytest.approx([0, 0.25, 0.75], abs=0.02)
    policy.reset(seed=1)
    assert (policy.act_batch(*inputs, stochastic=True) == actions).all()


def test_a_large_batch_is_cut_up_and_threads_get_their_own_results():
    policy, sizes = policy_for(Sampled), []
    batches = np.random.default_rng(0).random((6, 5000, 3), np.float32)[:, ::-1]
    policy.agent.register_forward_hook(lambda _, __, outputs: sizes.append(len(outputs[0])))
    expected = [policy.probabilities(batch).copy() for batch in batches]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(policy.probabilities, batches)), expected)
    assert set(sizes) == {4096, 904}
    np.testing.assert_allclose(policy.probabilities(batches[0, -1:]), expected[0][-1:], 1e-4)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [(0, np.nan, "observation holds NaN"), (1, 0, "no legal action"), (1, 2, "must hold only 1")],
)
def test_an_error_names_the_row(field, value, message):
    inputs = np.zeros((4200, 3)), np.ones((4200, 5))
    inputs[field][4100] = value
    with pytest.raises(UsageError, match=f"In row 4100.*{message}"):
        policy_for(Masked).act_batch(*inputs)


def test_bad_calls_are_explained():
    class Tempered(Categorical):
        def score(self, outputs, mask, action):
            return super().score(outputs / 2, mask, action)

    masked, fed, x = policy_for(Masked), policy_for(Sampled, **FED), np.zeros((2, 3))
    tempered = policy_for(Sampled)
    tempered.agent.distribution = Tempered(3)
    for call, message in [
        (lambda: masked.act_batch(x), "trained with masks"),
        (lambda: masked.act_batch(x, np.ones((3, 5))), "observations has 2, mask has 3"),
        (lambda: masked.act_batch(x, np.ones((2, 4))), r"needs shape \(5,\)"),
        (lambda: masked.act_batch(x, [np.ones(5), None]), "In row 1.*missing"),
        (lambda: masked.act_batch(7, np.ones((1, 5))), "must be a batch"),
        (lambda: masked.act_batch(x, np.ones((2, 5)), state=x), "not recurrent"),
        (lambda: masked.act_batch(x, np.ones((2, 5)), deterministic=True), "stochastic"),
        (lambda: masked.initial_state(2), "not recurrent"),
        (lambda: tempered.act_batch(x[0]), r"In row 0 of the batch, observation has shape \(\)"),
        (lambda: tempered.probabilities(x), "no probabilities"),
        (lambda: fed.act_batch(x), "initial_state"),
        (lambda: fed.values(x, state=fed.initial_state(2)), "Pass reward="),
        (lambda: fed.values(x, state=fed.initial_state(3), reward=[0, 0]), "state must be"),
        (lambda: policy_for(boxed).probabilities(x), "no probabilities"),
        (lambda: policy_for(boxed).act_batch(x, x), "Masks do not apply"),
        (lambda: policy_for(Sampled, QAgent).probabilities(x), "no probabilities"),
        (lambda: export_onnx(masked, "a.onnx", outputs=["values"]), "Did you mean 'value'"),
        (lambda: export_onnx(masked, "a.onnx", outputs=["next_state"]), "not recurrent"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_the_callers_state_matches_act_and_onnx():
    policy, (observations, masks) = policy_for(Masked, **FED), singles(Masked(), 6)
    export_onnx(policy, "policy.onnx")
    session, state = import_onnxruntime().InferenceSession("policy.onnx"), policy.initial_state(1)
    for step, (observation, mask) in enumerate(zip(observations, masks, strict=True)):
        inputs = {"mask": mask[None].astype(bool), "state": state, "reward": np.float32([step])}
        before = state.copy()
        action, state = policy.act_batch([observation], **inputs)
        assert (inputs["state"] == before).all()
        assert action[0] == policy.act(observation, mask, reward=step)
        ours = (
            action,
            state,
            policy.probabilities([observation], **inputs),
            policy.values([observation], **inputs),
        )
        theirs = session.run(None, inputs | {"observation": observation[None]})
        for pair in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
        assert not theirs[2][~inputs["mask"]].any()
    assert pickle.loads(pickle.dumps(policy)).values([observation], **inputs) == ours[3]


def test_values_need_the_critics_keys():
    policy = policy_for(lambda: Sampled(Dict(seen=VECTOR, secret=VECTOR)), critic_only=["secret"])
    seen = {"seen": np.zeros((2, 3))}
    assert policy.probabilities(seen).shape == (2, 3)
    with pytest.raises(UsageError, match=r"critic_only.*\['secret'\]"):
        policy.values(seen)
    assert len(set(policy.values(seen | {"secret": np.eye(2, 3)}))) == 2
    names = export_onnx(policy, "policy.onnx", outputs=["value"])
    assert list(names) == ["observation.seen", "observation.secret", "value"]


def pays_1000():
    return Counter(length=1, change=lambda _, result: [result[0], 1000.0, *result[2:]])


@pytest.mark.parametrize(("normalizes", "expected"), [(True, 2000), (False, 2)])
def test_values_undo_ppos_reward_scale(normalizes, expected):
    sampler, agent, algo = parts(pays_1000, algo={"normalize_rewards": normalizes})
    algo.update(sampler.collect(agent))
    agent.model.value.layers[-1].weight.data.zero_()
    agent.model.value.layers[-1].bias.data.fill_(2)
    for policy in (Policy(agent), load_policy(Policy(agent).save("model"))):
        assert policy.values([[1, 0]]) == pytest.approx([expected])

    bare = ActorCriticAgent(sampler.spec)
    bare.load_state_dict(agent.state_dict())
    with pytest.raises(UsageError, match=r"units.*unknown"):
        Policy(bare).values([[1, 0]])
    PPO(bare, normalize_rewards=normalizes).load_state_dict(algo.state_dict())
    assert Policy(bare).values([[1, 0]]) == pytest.approx([expected])


@pytest.mark.parametrize(("rescaling", "expected"), [(False, [1003, 2008]), (True, [3000, 8000])])
def test_a_q_agents_value_is_its_best_legal_one(rescaling, expected):
    sampler, algo = make(DQN, pays_1000, value_rescaling=rescaling)
    algo.update(sampler.collect(algo.agent))
    algo.agent.actions.layers[-1].weight.data.zero_()
    algo.agent.actions.layers[-1].bias.data = torch.tensor([1.003, 2.008])  # sqrt(x + 1) - 1 + x / 1000
    assert Policy(algo.agent).values([[1, 0]] * 2, [[1, 0], [1, 1]]) == pytest.approx(expected, 1e-4)


def test_an_actor_q_agents_value_is_that_of_its_action():
    sampler, algo = make(DDPG)
    algo.update(sampler.collect(agent := algo.agent))
    policy, x = Policy(copy.deepcopy(agent)), torch.eye(3)
    action = agent.bounds.scaled(torch.from_numpy(policy.act_batch(x)))
    expected = agent.q_values(agent([x]), action, 1)[0].detach() * algo.reward_scale
    np.testing.assert_allclose(policy.values(x), expected, 1e-4)


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "replay_format_1"])
def test_old_checkpoints_give_their_scale(name):
    returns = Checkpoint.read(FIXTURES / name).state["algo"].get("reward_scale")
    scale = (returns["sum_of_squares"] / returns["count"]) ** 0.5 if returns else 1
    assert load_policy(FIXTURES / name).agent.value_units.scale == pytest.approx(scale)
