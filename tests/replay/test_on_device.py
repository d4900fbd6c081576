"""A replay on a GPU holds and gives what one on the host does."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rlkit import DDPG, DQN, R2D1, SAC, TD3, RunFolder, SerialSampler
from rlkit.algos.reward_statistics import ReturnRange
from rlkit.buffers import memory
from rlkit.buffers.arrays import to_host
from rlkit.errors import RlkitWarning
from rlkit.replay import Replay, ReplaySettings, ring
from tests.capture.pairs import parameters
from tests.replay.test_replay import ENVS
from tests.stand_in import counted
from tests.toys import Counter, Masked, Sampled, parts

WHERE = pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(torch.device("cuda", 0), id=name, marks=getattr(pytest.mark, name))
        for name in ("cuda", "stand_in")
    ],
)
GPU = torch.device("cuda", 0)


def boxed():
    return Sampled(Box(-1, 1, (3,), np.float64), Box(-2, 2, (2,)))


ALGOS = {
    "dqn": (DQN, Masked, {}, {}),
    "rainbow": (DQN, Masked, {"categorical": True}, {"n_step": 3, "prioritized": True}),
    "r2d1": (R2D1, Masked, {"recurrent": "lstm", "previous_reward": True}, {"burn_in": 3}),
    "ddpg": (DDPG, boxed, {}, {"normalize_observations": True}),
    "td3": (TD3, boxed, {}, {"target_noise": 0, "n_step": 2}),
    "sac": (SAC, boxed, {}, {}),
}


def make(name, device, **changes):
    kind, env, agent, settings = ALGOS[name]
    sampler = SerialSampler(env, 4, 8, seed=0)
    agent = kind.Agent(sampler.spec, seed=0, hidden=[16], device=str(device), **agent)
    small = {"replay_size": 100, "learning_starts": 16, "minibatch_size": 32, "replay_ratio": 2}
    return sampler, agent, kind(agent, **small | settings | changes)


def fields_of(value):
    if isinstance(value, tuple | list):
        return [field for part in value for field in fields_of(part)]
    return [] if value is None else [value]


def assert_same_samples(ours, theirs, seed=0):
    assert len(ours) == len(theirs)
    samples = [fields_of(each.sample(24, np.random.default_rng(seed))) for each in (ours, theirs)]
    for one, other in zip(*map(to_host, samples), strict=True):
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(one, other)


@WHERE
@pytest.mark.parametrize("burn_in", [None, 2])
@pytest.mark.parametrize("env", ENVS)
def test_samples_are_the_hosts_also_after_wrapping_and_new_envs(env, burn_in, gpu):
    settings = ReplaySettings(replay_size=60, n_step=3, prioritized=env == "masked")
    recurrent = {} if burn_in is None else {"recurrent": "gru"}
    sampler, agent, _ = parts(ENVS[env], 3, 5, agent=recurrent)
    on_host, on_gpu, moved = (Replay(sampler.spec, settings, burn_in) for _ in range(3))
    for number in range(8):
        if number == 5:
            sampler = parts(ENVS[env], 3, 5, seed=1)[0]
        on_host.append(batch := sampler.collect(agent))
        on_gpu.append(batch.to(gpu))
        moved.append(batch.to(gpu) if 2 < number < 7 else batch)
        assert_same_samples(on_gpu, on_host, number)
    assert (on_host.gpu, on_gpu.gpu, moved.gpu) == (None, gpu, gpu)
    assert on_gpu.sample(1, np.random.default_rng(0)).returns.device == gpu
    assert_same_samples(moved, on_host)


@WHERE
def test_the_range_of_returns_is_the_hosts(gpu):
    sampler, agent, _ = parts(Sampled, 3, 9)
    on_host, on_gpu = ReturnRange(), ReturnRange()
    for _ in range(3):
        on_host.add(batch := sampler.collect(agent), batch.reward, 0.9)
        on_gpu.add(far := batch.to(gpu), far.reward, 0.9)
    ours, theirs = on_gpu.state_dict(), on_host.state_dict()
    assert ours["low"] < 0 < ours["high"]
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5)


@WHERE
@pytest.mark.parametrize("name", ALGOS)
def test_learning_is_the_same_as_from_a_replay_on_the_host(name, gpu):
    (sampler, agent, on_host), (_, other, on_gpu) = make(name, gpu), make(name, gpu)
    before = parameters(agent)
    for _ in range(5):
        on_host.update(batch := sampler.collect(agent))
        on_gpu.update(batch.to(gpu))
    assert (on_host.replay.gpu, on_gpu.replay.gpu) == (None, gpu)
    assert on_host.updates == on_gpu.updates > 5
    moved, apart = (parameters(other) - before).norm(), (parameters(other) - parameters(agent)).norm()
    assert apart < (1 if name == "sac" else 0.02) * moved  # SAC's noise is drawn where the replay is


@WHERE
@pytest.mark.parametrize("name", ["r2d1", "td3", "sac"])
def test_the_log_is_the_cpus(name, gpu):
    (sampler, agent, on_cpu), (*_, on_gpu) = (
        make(name, device, prioritized=False) for device in ("cpu", gpu)
    )
    for _ in range(3):
        expected = on_cpu.update(batch := sampler.collect(agent))
        assert on_gpu.update(batch) == pytest.approx(expected, rel=0.01, abs=1e-3)
    assert expected["grad_norm"] > 0


@WHERE
@pytest.mark.parametrize("name", ["rainbow", "r2d1", "sac"])
def test_it_resumes_on_the_gpu_and_on_the_cpu(name, gpu, monkeypatch):
    def go_on(sampler, agent, algo, batches):
        for _ in range(batches):
            algo.update(sampler.collect(agent).to(agent.device))

    monkeypatch.setattr(ring, "SHARD_BYTES", 700)
    first, on_gpu, on_cpu = make(name, gpu), make(name, gpu), make(name, "cpu")
    with RunFolder(*first, "run") as folder:
        go_on(*first, 5)
        folder.save_checkpoint()
    for resumed in (on_gpu, on_cpu):
        with warnings.catch_warnings(action="ignore"), RunFolder(*resumed, "run", resume=True):
            assert_same_samples(resumed[2].replay, first[2].replay)
    for run in (first, on_gpu, on_cpu):
        go_on(*run, 2)
    assert (on_gpu[2].replay.gpu, on_cpu[2].replay.gpu) == (gpu, None)
    assert on_cpu[2].updates == on_gpu[2].updates == first[2].updates
    torch.testing.assert_close(parameters(on_gpu[1]), parameters(first[1]), atol=1e-4, rtol=0)


@WHERE
def test_a_replay_without_room_on_the_gpu_stays_on_the_host_and_says_so_once(gpu, monkeypatch):
    sampler, agent, algo = make("dqn", gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**26, 2**36))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    with pytest.warns(RlkitWarning, match="(?s)stays in host memory.*learning"):
        algo.update(sampler.collect(agent).to(gpu))
    with warnings.catch_warnings(action="error", category=RlkitWarning):
        algo.update(sampler.collect(agent).to(gpu))
    assert (algo.replay.gpu, len(algo.replay)) == (None, 64)


@WHERE
def test_a_replay_too_large_for_the_host_starts_and_resumes_on_the_gpu(gpu, monkeypatch):
    sampler, agent, _ = parts(ENVS["colours"], 2, 4)
    monkeypatch.setattr(memory, "free_memory", lambda _: {"RAM": 2**20})
    first, second = (Replay(sampler.spec, ReplaySettings(1000), gpu=gpu) for _ in range(2))
    first.append(sampler.collect(agent).to(gpu))
    second.load_state_dict(first.state_dict())
    assert second.gpu == gpu
    assert_same_samples(first, second)


@WHERE
@pytest.mark.parametrize("option", [{"compress": True}, {"replay_dir": "disk"}])
def test_compressed_or_on_a_disk_it_stays_on_the_host(option, gpu):
    if "compress" in option:
        pytest.importorskip("lz4")
    sampler, agent, _ = parts(ENVS["stack"], 2, 4)
    ours, theirs = (Replay(sampler.spec, ReplaySettings(50, **option), gpu=gpu) for _ in range(2))
    theirs.append(batch := sampler.collect(agent))
    ours.append(batch.to(gpu))
    assert (ours.gpu, Path("disk").exists()) == (None, "replay_dir" in option)
    assert_same_samples(ours, theirs)


def counts_of_an_update(name, is_on_device, **settings):
    sampler, agent, algo = make(name, GPU, prioritized=False, **settings)
    for _ in range(3):
        batch, before = sampler.collect(agent), algo.updates
        batch = batch.to(GPU) if is_on_device else batch
        assert batch.steps  # which a sampler has counted
        with counted() as counts:
            algo.update(batch)
    return counts, algo.updates - before


@pytest.mark.stand_in
@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize("name", ["dqn", "rainbow", "td3", "sac"])
def test_more_gradient_steps_cost_no_more_syncs_or_uploads(name, is_on_device):
    (few, few_steps), (many, steps) = (
        counts_of_an_update(name, is_on_device, replay_ratio=n) for n in (2, 9)
    )
    assert steps > 4 * few_steps > 0
    assert many.uploads == few.uploads
    # One for the log. On the device, one more for the batch's flags and one for the rewards' size,
    # and one for the range of returns or, in a run's first steps, of actions.
    assert many.syncs == few.syncs == 1 + is_on_device * (2 + (name != "dqn"))


@pytest.mark.stand_in
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_gradient_step_on_sequences_costs_no_sync_and_one_upload_or_two(is_on_device):
    (few, few_steps), (many, steps) = (
        counts_of_an_update("r2d1", is_on_device, replay_ratio=n) for n in (2, 9)
    )
    assert many.pinned_uploads - few.pinned_uploads == (1 + is_on_device) * (steps - few_steps) > 0
    assert (many.syncs, many.pageable_uploads) == (few.syncs, few.pageable_uploads)


def test_a_batch_that_earns_very_many_gradient_steps_is_pointed_out():
    sampler = SerialSampler(Counter, 4, 8)
    algo = DQN(agent := DQN.Agent(sampler.spec), learning_starts=0, replay_size=99, replay_ratio=2**16)
    with warnings.catch_warnings(action="error"), pytest.raises(RlkitWarning, match="32 steps earns 16,384"):
        algo.update(sampler.collect(agent))
