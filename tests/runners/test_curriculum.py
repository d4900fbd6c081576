import csv
from pathlib import Path

import gymnasium
import pytest
import torch

from rlkit import PPO, ActorCriticAgent, Runner, UsageError
from rlkit.checkpoints.contents import Checkpoint
from rlkit.cli.main import main
from tests.toys import Masked, parts, weights

STAGES = [{"env_args": {"length": 1}, "steps": 128}, {"env_args": {"length": 2}, "steps": 192}]


def column(run, name):
    return [float(row[name]) for row in csv.DictReader(Path(run, "progress.csv").read_text().splitlines())]


def test_stages_change_the_envs_and_end_with_the_runs_own(make_sampler):
    sampler = make_sampler(Masked, 4, 16, env_args={"length": 4})
    agent = ActorCriticAgent(sampler.spec)
    Runner(sampler, agent, PPO(agent), "run", stages=STAGES, quiet=True).train(iterations=6)
    assert column("run", "stage") == [1, 1, 2, 2, 2, 3]
    assert column("run", "episodes") == [64, 128, 160, 192, 224, 240]


@pytest.mark.parametrize("broken_at", [1, 2, 3, 6])
def test_resume_is_exact_in_and_between_stages(broken_at):
    def train(folder, iterations, **options):
        made = parts(Masked, env_args={"length": 7})
        Runner(*made, folder, quiet=True, **options).train(iterations=iterations)
        return weights(made[1])

    train("broken", broken_at, stages=STAGES)
    assert torch.equal(train("broken", 7, resume=True), train("whole", 7, stages=STAGES))


def test_success_moves_on_and_an_easy_stage_meets_no_target():
    Path("c.toml").write_text(
        """
        algorithm = "ppo"
        env = "rlkit_envs:Recall-v0"
        env_args = {length = 3}
        target_return = 0.1
        [[stages]]
        env_args = {length = 1}
        success_rate = 0.2
        [[stages]]
        env_args = {length = 2}
        success_rate = 0.9
        steps = 3000
        """
    )
    command = "train --config c.toml --seed 0 --checkpoint-every-iterations 1 --run-dir a"
    assert main(command.split()) == 0
    assert column("a", "stage") == [1, 2, 2, 2, 3]
    assert Checkpoint.read("a/best").meta["steps"] == 5 * 1024


class QuickToSucceed(gymnasium.Env):
    """Half of the episodes succeed after a step, and the others fail after 20."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=0):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.success = bool(self.np_random.integers(2))
        self.left = 1 if self.success else 20
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 0.0, not self.left, False, {"success": self.success}


@pytest.mark.parametrize(("rate", "stage"), [(0.8, 1), (0.3, 2)])
def test_the_rate_is_not_that_of_the_episodes_that_end_first(rate, stage, capsys):
    stages = [{"env_args": {"level": 1}, "success_rate": rate}]
    assert Runner(*parts(QuickToSucceed, 128, 8), stages=stages).train(iterations=5)["stage"] == stage
    assert ("its own task is untrained" in capsys.readouterr().out) == (stage == 1)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"env_args": {"n_jobs": 3}, "steps": 9}, "in stage 1 observations are"),
        ({"env_args": {"jobs": 3}, "steps": 9}, "unexpected keyword"),
        ({"env_args": {}}, "needs env_args, and steps or success_rate"),
        ({"env_args": {}, "step": 9}, "Did you mean 'steps'"),
        ({"env_args": {}, "success_rate": 90}, "from 0 to 1"),
    ],
)
def test_a_stage_that_cannot_work_is_refused_at_the_start(stage, message):
    with pytest.raises(UsageError, match=message):
        Runner(*parts("rlkit_envs:JobShop-v0"), "run", stages=[stage])
    assert not Path("run").exists()
