import sys

import numpy as np
import pytest
import torch
from torch import nn

from rlkit.agents.probes import bytes_per_sample
from rlkit.algos import memory
from rlkit.cli.main import main
from rlkit.saving import file_format
from tests.toys import ROOT, parts, run, script, weights


@pytest.mark.parametrize("agent", [{}, {"recurrent": "lstm"}, {"encoder": lambda _: nn.Embedding(500, 8)}])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_gradient_in_parts_is_the_whole_one(agent, device, monkeypatch):
    def updated():
        options, settings = {"device": device, **agent}, {"compile": device == "cuda"}
        sampler, made, algo = parts("Taxi-v4", 5, 8, options, settings, env_args={"max_episode_steps": 5})
        stats = algo.update(sampler.collect(made))
        return weights(made), stats, len(algo.rollout.minibatches(algo.generator())[0])

    whole, whole_stats, one = updated()
    monkeypatch.setattr(memory, "microbatch_size", lambda agent, wanted, least: 17)
    in_parts, stats, several = updated()
    assert (one, several) == (1, 3)
    torch.testing.assert_close(in_parts, whole, rtol=0, atol=1e-5 if device == "cpu" else 1e-4)
    assert stats == pytest.approx(whole_stats, rel=1e-2, abs=1e-5)


def test_activations_are_counted_by_the_row():
    wide = parts("CartPole-v1", agent={"hidden": [10_000]})[1]
    # Two hidden layers of 40 kB a row are kept, and three more of that size pass on the way back.
    assert bytes_per_sample(wide) == pytest.approx(200_000, rel=0.01)
    assert memory.microbatch_size(wide, 10**6) == pytest.approx(2**28 / 200_000, rel=0.01)
    assert memory.microbatch_size(wide, 256) == 256


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("dqn --algo.n-step 1e9", "n_step=1,000,000,000"),
        ("dqn --algo.minibatch-size 1e11", "activations"),
        ("dqn --agent.categorical --agent.atoms 1e10", "layer 3"),
        ("ppo --agent.recurrent lstm --agent.recurrent-size 1e6", "recurrent_size"),
    ],
)
def test_absurd_sizes_are_refused(words, cause, capsys):
    assert main(["train", *words.split(), "--env", "CartPole-v1", "--steps", "1"]) == 2
    assert cause in capsys.readouterr().err


def test_saving_and_reading_copy_no_large_tensor(tmp_path):
    source = """
        import resource, torch
        from pathlib import Path
        from rlkit.saving import file_format
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        large = torch.ones(2**25)
        state, before = {"a": large, "tied": large, "b": torch.ones(2**25).numpy()}, peak()
        file_format.write(Path("saved"), {}, state)
        file_format.read(Path("saved"))
        print(peak() - before)
    """
    assert int(run(script(tmp_path, source), tmp_path).stdout) < 32  # of 256 MiB


def test_tensors_that_share_memory_come_back_with_their_values(tmp_path):
    grid = torch.arange(6.0).view(2, 3)
    state = {
        "whole": grid,
        "tied": grid.detach(),
        "row": grid[0],
        "turned": grid.t(),
        "bits": grid.view(torch.int32),
    }
    arrays = {
        "reversed": np.arange(3, dtype=np.uint32)[::-1],
        "scalar": np.array(2.0),
        "empty": np.zeros((0, 2)),
    }
    file_format.write(tmp_path / "saved", {}, {"tensors": state, "arrays": arrays})
    _, found = file_format.read(tmp_path / "saved")
    torch.testing.assert_close(found["tensors"], state)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found["arrays"][name], array, strict=True)


@pytest.mark.slow
def test_the_peak_is_what_was_counted(tmp_path):
    result = run([sys.executable, ROOT / "benchmarks/memory.py"], tmp_path)
    rows = [line.replace(",", "").split("|")[3:5] for line in result.stdout.splitlines()[2:]]
    assert len(rows) == 8, result.stderr
    assert all(float(peak) <= float(bar) for peak, bar in rows), result.stdout
