"""A run from someone else imports nothing until the user says so. Each user has a record of their own."""

import shutil
import sys
from pathlib import Path

import gymnasium
import pytest

import rlkit
from rlkit.cli.main import main
from rlkit.config import trust
from tests.toys import parts, run

MODULE = """
import gymnasium, pathlib, rlkit
pathlib.Path("imported").touch()
if "Sent-v0" not in gymnasium.registry:
    gymnasium.register("Sent-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)

def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

class Agent(rlkit.ActorCriticAgent): ...
class Algo(rlkit.PPO): ...
"""
NAMING = {
    "sent_code:doubled": "ppo --env CartPole-v1 --preprocess sent_code:doubled",
    "sent_code:Sent-v0": "ppo --env sent_code:Sent-v0",
    "sent_code:Agent": "ppo --env CartPole-v1 --agent-class sent_code:Agent",
}


@pytest.fixture
def become(users_of):
    return users_of("sent_code", MODULE, first="sender")


def train(words, folder="sent"):
    assert main(f"train {words} --horizon 4 --iterations 1 --run-dir {folder}".split()) == 0


@pytest.mark.parametrize("name", NAMING)
def test_only_a_run_of_someone_else_needs_the_flag(name, become, capsys):
    commands = (
        "eval sent --episodes 1",
        "compare sent random --episodes 1",
        "record sent --episodes 1 --out demos",
        "train --config sent/config.toml",
        "resume sent --more-steps 1",
    )
    train(NAMING[name])
    become("sender")
    shutil.copytree("sent", "copy")
    assert main(["eval", "copy", "--episodes", "1"]) == 0
    become("receiver")
    for command in (*commands, "play sent --out a.gif"):
        assert main(command.split()) == 2, command
        assert name in capsys.readouterr().err
    assert not Path("imported").exists()
    train(NAMING[name], "mine")  # which says nothing of the other's run
    become("receiver")
    assert main(commands[0].split()) == 2
    for command in commands:
        assert main([*command.split(), "--trust-code"]) == 0, command


def test_an_algorithm_is_needed_only_to_resume(become):
    train("sent_code:Algo --env CartPole-v1")
    become("receiver")
    assert (main(["eval", "sent", "--episodes", "1"]), main(["resume", "sent"])) == (0, 2)
    assert not Path("imported").exists()


def test_evaluate_follows_a_loaded_runs_preprocessing_if_it_may(become):
    def mean(policy, **options):
        return rlkit.evaluate(
            policy, "CartPole-v1", 1, env_args={"max_episode_steps": 3}, **options
        ).return_mean

    train(NAMING["sent_code:doubled"])
    policy = rlkit.load_policy("sent")
    assert (mean(policy), mean(policy.agent), mean(policy, preprocess="none")) == (6, 6, 3)
    both = rlkit.compare({"a": policy, "b": "random"}, "CartPole-v1", 1, env_args={"max_episode_steps": 3})
    assert both["differences"][0]["mean"] == 0
    become("receiver")
    with pytest.raises(rlkit.UsageError, match="sent_code:doubled"):
        mean(rlkit.load_policy("sent"))
    assert not Path("imported").exists()
    assert mean(rlkit.load_policy("sent", trust_code=True)) == 6


def test_a_preprocessing_without_a_name_is_asked_for():
    made = parts("CartPole-v1", preprocess=lambda env: gymnasium.wrappers.TimeLimit(env, 2))
    rlkit.Runner(*made, "run", quiet=True, eval_every_steps=1).train(iterations=1)
    with pytest.raises(rlkit.UsageError, match="no name to import"):
        rlkit.evaluate(rlkit.load_policy("run"), "CartPole-v1")


def test_an_own_run_beside_anothers_module_is_not_trusted_unless_the_project_has_moved(become, monkeypatch):
    train(NAMING["sent_code:doubled"])
    become("sender")
    Path("elsewhere").mkdir()
    shutil.copy("sent_code.py", "elsewhere")
    monkeypatch.chdir("elsewhere")
    assert main(["eval", "../sent", "--episodes", "1"]) == 2
    Path("../sent_code.py").unlink()
    Path("sent_code.py").write_text(MODULE + "# Someone else's, with the same name.")
    assert main(["eval", "../sent", "--episodes", "1"]) == 2
    for text in (MODULE, MODULE + "# Edited after the move."):
        Path("sent_code.py").write_text(text)
        assert main(["eval", "../sent", "--episodes", "1"]) == 0


def test_an_own_run_away_from_its_module_is_told_where_to_start(become, monkeypatch, capsys):
    path = list(sys.path)
    train(NAMING["sent_code:Agent"])
    become("sender")
    monkeypatch.chdir("sent")
    sys.path[:] = path
    assert main(["eval", "."]) == 2
    assert "start in its folder" in capsys.readouterr().err


def test_a_name_without_a_colon_imports_nothing(become):
    train("ppo --env CartPole-v1")
    config = Path("sent/config.toml")
    config.write_text('agent_class = "sent_code.Agent"\n' + config.read_text())
    become("receiver")
    assert main(["resume", "sent"]) == 2
    assert not Path("imported").exists()


def test_what_is_typed_over_a_runs_config_needs_no_trust(become):
    train("ppo --env sent_code:Sent-v0 --preprocess sent_code:doubled")
    become("receiver")
    command = "train --config sent/config.toml --env CartPole-v1"
    assert main(command.split()) == 2
    assert main(f"{command} --preprocess gymnasium.wrappers:FlattenObservation".split()) == 0
    config = Path("sent/config.toml")
    train("ppo --env CartPole-v1", "plain")
    config.write_text('address = "nowhere"\n' + Path("plain/config.toml").read_text())
    shutil.copy(config, "plain")
    assert main(["resume", "plain", "--mode", "serial", "--more-steps", "1"]) == 0
    assert not Path("imported").exists()


def test_a_project_with_a_folder_of_checkpoints_is_no_run(become):
    Path("checkpoints").mkdir()
    Path("config.toml").write_text('env = "sent_code:Sent-v0"')
    train("ppo --config config.toml")


@pytest.mark.parametrize(
    ("key", "name", "is_free"),
    [
        ("env", "rlkit_envs:JobShop-v0", True),
        ("env", "ale_py:ALE/Pong-v5", True),
        ("env", "gymnasium_robotics:Fetch-v0", False),
        ("env", "gymnasium.envs.classic_control:CartPoleEnv", True),
        ("env", "gymnasium:make", False),
        ("env", "gymnasium:make()", False),
        ("env", "rlkit:SerialSampler", False),
        ("env", "rlkit.system.files:os.getcwd", False),
        ("env", "rlkit:not_imported_yet.os.getcwd", False),
        ("encoder", "rlkit.system.files:Path", False),
        ("preprocess", "gymnasium.wrappers:FlattenObservation", True),
        ("preprocess", "rlkit.system.files:os.system", False),
        ("preprocess", "rlkit.system.files:Path", False),
        ("address", "127.0.0.1:1", False),
    ],
)
def test_which_names_need_no_trust(key, name, is_free):
    assert (trust.refusal({key: name}, [key]) is None) == is_free


def test_a_stray_file_does_not_pass_for_a_library(tmp_path):
    train("ppo --env CartPole-v1")
    for name in ("matplotlib", "ale_py", "gymnasium"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    assert run([sys.executable, "-m", "rlkit", "plot", ".", "--y", "entropy"], tmp_path).returncode == 0
    assert not Path("imported").exists()
