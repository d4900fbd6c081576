import gymnasium
import numpy as np
import pytest
import torch

from rlkit import ActorCriticAgent, Demonstrations, UsageError, clone, evaluate, load_policy, record
from rlkit.cli.main import main
from tests.toys import Counter, Masked, Orders, Remembers, weights


def last_legal(observation, mask):
    return np.flatnonzero(mask)[-1]


def test_record_clone_and_go_on_from_the_command_line(capsys):
    teacher = "tests.experiments.test_cloning:last_legal"
    assert main(f"record {teacher} --env rlkit_envs:JobShop-v0 --episodes 20 --out demos".split()) == 0
    assert (
        main(["clone", "demos", "--out", "clone", "--epochs", "30", "--lr", "1e-2", "--agent.hidden", "16"])
        == 0
    )
    assert (
        main(
            [
                "train",
                "ppo",
                "--env",
                "rlkit_envs:JobShop-v0",
                "--init",
                "clone",
                "--steps",
                "1",
                "--run-dir",
                "run",
            ]
        )
        == 0
    )
    assert main(["eval", "clone", "--episodes", "1"]) == 0
    steps, policy = Demonstrations.load("demos").steps, load_policy("run")
    chosen = [policy.act(*pair) for pair in zip(steps.observation, steps.mask, strict=True)]
    assert len(chosen) == 20 * 36
    assert np.mean(chosen == steps.action) > 0.95
    for command in ("eval demos", "clone clone --out other", "clone demos --out clone"):
        assert main(command.split()) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("not weights", "holds no demonstrations", "exists already"))


def test_episodes_are_packed_whole_and_values_are_fitted_in_ppos_scale():
    demonstrations = record(lambda _: 0, lambda: Counter(2), 70)
    batch = demonstrations.as_batch()
    assert batch.valid.sum(0).tolist() == [128, 12]
    assert batch.first[0].all()
    agent = ActorCriticAgent(demonstrations.spec, seed=0)
    assert clone(agent, demonstrations, gamma=0.5, epochs=150, lr=1e-2)["value_loss"] < 1e-3
    # Both steps are worth 2, and the returns so far are 1 and 2.5.
    value = agent([torch.tensor([[30.0, 1]])])[1].item()
    assert value == pytest.approx(2 / np.sqrt((1 + 2.5**2) / 2), abs=0.05)


def test_the_commands_seed_decides_the_clone():
    record(last_legal, Masked, 5).save("demos")
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert main(f"clone demos --out {out} --epochs 1 --seed {seed}".split()) == 0
    a, b, c = (weights(load_policy(out).agent).tolist() for out in "abc")
    assert a == b != c


def test_a_recurrent_agent_clones_a_teacher_with_memory():
    def env():
        return gymnasium.make("rlkit_envs:Recall-v0", length=2)

    demonstrations = record(Remembers, env, 100)
    clone(agent := ActorCriticAgent(demonstrations.spec, recurrent="lstm", seed=0), demonstrations, lr=1e-2)
    assert evaluate(agent, env, 20, seed=999).return_mean == 1


def test_structured_actions_and_conditional_masks_are_kept():
    record("random", Orders, 5).save("demos")
    demonstrations = Demonstrations.load("demos")
    assert demonstrations.steps.mask.shape[1] == 3 * 4 + 3
    assert -9 < clone(ActorCriticAgent(demonstrations.spec), demonstrations, epochs=1)["log_prob"] < 0


def test_a_teacher_that_ignores_its_mask_is_refused():
    demonstrations = record(last_legal, Masked, 5)
    demonstrations.steps.action[:] = 0
    with pytest.raises(UsageError, match="actions are illegal"):
        clone(ActorCriticAgent(demonstrations.spec), demonstrations)
