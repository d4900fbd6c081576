import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlkit import PPO, ActorCriticAgent, Policy, Rollout, Runner, UsageError, evaluate
from rlkit.models.recurrent import _like_lengths
from tests.toys import NESTED, Counter, Masked, Orders, Sampled, parts, weights

FED = {"previous_action": True, "previous_reward": True, "recurrent_size": 8}


def opinionated(spec, kind="lstm"):
    """An agent whose actions depend strongly on its memory."""
    agent = ActorCriticAgent(spec, recurrent=kind, seed=0, **FED)
    agent.model.policy.layers[-1].weight.data *= 200
    return agent


def scored(agent, batch):
    """The log-probabilities [T, B] and the values [T + 1, B]."""
    (rollout := Rollout(agent, 40)).load(batch)
    log_prob, _, value = rollout.map(
        lambda each: agent.score(each.observation, each.mask, each.action, each.past)
    )
    return log_prob[:-1], value


def step_by_step(agent, batch):
    """The valid rows' log-probabilities and the last state, by the plainest of loops."""
    state, log_probs = batch.state.copy(), []
    for row, valid in enumerate(batch.valid):
        state[batch.first[row]] = 0
        mask = None if batch.mask is None else batch.mask[row]
        _, outputs, hidden = agent.actor()([batch.observation[row]], mask, None, state)
        if valid.any():
            legal = None if mask is None else mask[valid]
            log_probs += list(agent.log_prob(outputs[valid], legal, batch.action[row][valid]))
        state[valid] = agent.next_state(hidden, batch.action[row], batch.reward[row])[valid]
    return log_probs, state


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("env", [Orders, lambda: Sampled(action_space=MultiDiscrete([2, 3], start=[4, -1]))])
def test_whole_sequences_equal_single_steps_and_the_state_carries_over(env, kind):
    sampler = parts(env, 5, 20)[0]
    agent, state, calls = opinionated(sampler.spec, kind), None, itertools.count()
    for stop in (None, lambda: next(calls) == 11, None):  # which is true only once
        batch = sampler.collect(agent, stop)
        assert batch.truncated.any()
        if state is not None:
            np.testing.assert_allclose(batch.state, state * ~batch.first[0, :, None], atol=1e-5)
        log_probs, state = step_by_step(agent, batch)
        np.testing.assert_allclose(scored(agent, batch)[0][batch.valid], log_probs, atol=1e-4)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_vector_env_resets_and_carries_the_state(mode):
    sampler = parts(lambda num_envs: SyncVectorEnv([Orders] * num_envs, autoreset_mode=mode), 3, 7)[0]
    agent, state = opinionated(sampler.spec), None
    for _ in range(12):
        batch = sampler.collect(agent)
        goes_on = batch.valid[0] & ~batch.first[0]
        if state is not None:
            np.testing.assert_allclose(batch.state[goes_on], state[goes_on], atol=1e-5)
        state = step_by_step(agent, batch)[1]
        assert not batch.first[1:][batch.valid & ~batch.terminated].any()


def test_first_marks_exactly_the_starts_of_episodes(make_sampler):
    sampler = make_sampler(lambda: Counter(3, truncate=True), 2, 6)
    agent = opinionated(sampler.spec)
    for _ in range(3):
        batch = sampler.collect(agent)
        assert (batch.first == (batch.observation[..., 1] == 0)).all()


def test_every_mode_gives_the_same_states_and_structured_actions(make_sampler):
    samplers = parts(Orders, 4, 8)[0], make_sampler(Orders)
    agent = opinionated(samplers[0].spec)
    for _ in range(3):
        serial, other = (sampler.collect(agent) for sampler in samplers)
        np.testing.assert_allclose(other.state, serial.state, atol=1e-4)
        assert (other.action["target"] == serial.action["target"]).all()
    if other.log_prob is not None:  # from the weights and the state that acted
        np.testing.assert_allclose(
            scored(agent, other)[0][other.valid], other.log_prob[other.valid], atol=1e-4
        )


def test_the_first_ratio_is_1_with_masks_normalisers_and_resets():
    sampler = parts(Orders, 4, 32)[0]
    algo = PPO(agent := opinionated(sampler.spec), epochs=1, minibatch_size=128)
    for _ in range(3):
        assert algo.update(sampler.collect(agent))["approx_kl"] < 1e-9


def test_one_episodes_data_does_not_reach_the_next():
    sampler = parts(lambda: Masked(length=5), 1, 10)[0]
    batch = sampler.collect(agent := opinionated(sampler.spec))
    before = scored(agent, batch)[1]
    batch.observation[1] += 1
    batch.reward[4] += 1
    assert (scored(agent, batch)[1] != before)[:, 0].tolist() == [False] + [True] * 4 + [False] * 6


def test_a_truncated_episode_is_valued_with_its_own_memory():
    values = []
    for length in (3, 9):
        sampler, agent, _ = parts(
            lambda length=length: Counter(length, True), 1, 5, agent={"recurrent": "gru"}
        )
        values.append(scored(agent, sampler.collect(agent))[1][3, 0])
    assert values[0] == pytest.approx(values[1], abs=1e-6)


def test_no_reset_means_one_call_of_the_rnn():
    sampler, agent, algo = parts(lambda: Counter(99), 2, 32, agent={"recurrent": "lstm"}, algo={"epochs": 1})
    batch, calls = sampler.collect(agent), []
    agent.memory.rnn.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[:2]))
    algo.update(batch)
    assert calls == [(33, 2), (32, 2)]


def test_padding_is_bounded():
    lengths = np.array([1] * 3000 + [2000, 1500, 40])
    groups = _like_lengths(lengths, exact=False)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert sum(len(group) * lengths[group].max() for group in groups) < 2.2 * lengths.sum()
    assert len(groups) <= 3


def test_a_policy_remembers_until_it_is_reset_and_asks_for_the_reward():
    spec = parts(lambda: Sampled(NESTED, Box(-9, 9, (2,))))[0].spec
    NESTED.seed(0)  # some samples drive both actions to their bounds
    policy, seen = Policy(opinionated(spec)), NESTED.sample()
    first, second = policy.act(seen), policy.act(seen, reward=1.0)
    assert not np.allclose(first, second)
    with pytest.raises(UsageError, match="reward=reward"):
        policy.act(seen)
    policy.reset()
    assert (policy.act(seen) == first).all()
    assert not np.allclose(policy.act(seen, reward=-5.0), second)


def test_resume_is_exact():
    def train(folder, steps, resume=False):
        sampler, agent, algo = parts(Orders, agent={"recurrent": "lstm", **FED})
        Runner(sampler, agent, algo, folder, resume=resume, quiet=True).train(iterations=steps)
        return weights(agent)

    train("broken", 2)
    assert torch.equal(train("broken", 4, resume=True), train("whole", 4))


def test_memory_solves_a_masked_task_that_needs_it():
    def env():
        return gymnasium.make("rlkit_envs:Recall-v0", length=2)

    sampler, agent, algo = parts(env, 16, 32, agent={"recurrent": "lstm"}, algo={"lr": 3e-3})
    Runner(sampler, agent, algo, quiet=True).train(8_000)
    assert evaluate(agent, env, 40).return_mean == 1
