import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit import Policy, RunFolder, Runner, UsageError, load_policy
from tests.agents.test_actor_critic import Own
from tests.toys import Counter, Sampled, parts, run, script, weights


def test_any_one_checkpoint_reproduces_its_actions_from_raw_observations():
    sampler, agent, algo = parts("Pendulum-v1")
    folder, expected = RunFolder(sampler, agent, algo, "run"), {}
    for _ in range(3):
        algo.update(sampler.collect(agent))
        expected[folder.save_checkpoint()] = Policy(agent).act([0.6, 0.8, 5.0]).item()
    assert len(set(expected.values())) == 3
    for path, action in expected.items():
        moved = path.rename(path.name)  # it needs nothing else from its run
        assert load_policy(moved).act([0.6, 0.8, 5.0]).item() == action


def test_a_second_checkpoint_of_one_step_is_the_latest_and_keeps_the_first():
    sampler, agent, algo = parts(Counter)
    batch, folder = sampler.collect(agent), RunFolder(sampler, agent, algo, "run")
    first, before = folder.save_checkpoint(), weights(agent)
    algo.update(batch)
    folder.save_checkpoint()
    assert torch.equal(weights(load_policy(first).agent), before)
    assert torch.equal(weights(load_policy("run").agent), weights(agent))


@pytest.mark.parametrize(
    ("role", "module"),
    [("model", lambda spec: Own(n_actions=3)), ("encoder", lambda spec: torch.nn.Linear(3, 5))],
)
def test_a_users_module_is_asked_for_and_checked(role, module):
    runner = Runner(*parts(Sampled, agent={role: module}), "run", quiet=True)
    runner.train(steps=1)
    assert torch.equal(weights(load_policy("run", model=module).agent), weights(runner.agent))
    with pytest.raises(UsageError, match=f"{role}=your_{role}"):
        load_policy("run")
    own = module(None)
    before = weights(own)
    load_policy("run", model=own)
    assert torch.equal(weights(own), before)
    wrong = module(None)
    wrong.register_buffer("extra", torch.zeros(1))
    with pytest.raises(UsageError, match="do not fit"):
        load_policy("run", model=wrong)


def test_a_checkpoint_is_strict_json_and_safetensors_only():
    path = RunFolder(*parts("CartPole-v1"), "run").save_checkpoint()
    assert sorted(file.name for file in path.iterdir()) == ["meta.json", "state.safetensors"]
    meta = json.loads((path / "meta.json").read_text(), parse_constant=pytest.fail)
    assert meta["format_version"] == 3
    assert np.isinf(load_policy(path).spec.observation_space.high[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("state.safetensors", lambda data: data[:-1] + b"\x55", "does not match its SHA-256"),
        ("meta.json", lambda data: data[:50], "damaged"),
        ("meta.json", lambda data: data.replace(b'"spec"', b'"spek"'), "does not match its SHA-256"),
        (
            "meta.json",
            lambda data: data.replace(b'"format_version": 3', b'"format_version": 9'),
            "Upgrade rlkit",
        ),
    ],
)
def test_a_bad_checkpoint_is_explained(name, change, message):
    file = RunFolder(*parts(Counter), "run").save_checkpoint() / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UsageError, match=message):
        load_policy("run")


@pytest.mark.parametrize(("path", "message"), [("nowhere", "not a folder"), (".", "holds no checkpoint")])
def test_a_wrong_path_is_explained(path, message):
    with pytest.raises(UsageError, match=message):
        load_policy(path)


@pytest.mark.parametrize(("handler", "code"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_save_that_fails_or_is_killed_halfway_leaves_the_one_before(tmp_path, handler, code):
    source = f"""
        import resource, signal
        from rlkit import RunFolder
        from tests.toys import Counter, parts
        sampler, agent, algo = parts(Counter)
        folder = RunFolder(sampler, agent, algo, "run")
        folder.save_checkpoint()
        algo.update(sampler.collect(agent))
        signal.signal(signal.SIGXFSZ, signal.{handler})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        folder.save_checkpoint()
    """
    assert run(script(tmp_path, source), tmp_path).returncode == code
    assert [path.name for path in Path("run/checkpoints").glob("step*")] == ["step_0000000000"]
    assert torch.equal(weights(load_policy("run").agent), weights(parts(Counter)[1]))
