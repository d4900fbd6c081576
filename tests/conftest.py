from functools import partial

import pytest

from rlkit import CpuSampler, SerialSampler


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["linux", "portable"])
def both_platforms(request, monkeypatch):
    """memfd and forkserver; then named shared memory and spawn, as on macOS and Windows."""
    monkeypatch.setenv("RLKIT_PORTABLE", str(int(request.param == "portable")))


@pytest.fixture(params=["serial", "cpu"])
def make_sampler(request):
    """Each mode's sampler, with seed 0."""
    kind = {"serial": SerialSampler, "cpu": partial(CpuSampler, workers=2)}[request.param]
    made = []

    def make(env, n_envs=4, horizon=8, **options):
        made.append(kind(env, n_envs, horizon, **{"seed": 0} | options))
        return made[-1]

    yield make
    for sampler in made:
        sampler.close()
