import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from rlkit import AsyncSampler, CpuSampler, GpuSampler, SerialSampler

MODES = {
    "serial": SerialSampler,
    "cpu": partial(CpuSampler, workers=2),
    "gpu": partial(GpuSampler, workers=2),
    "async": partial(AsyncSampler, workers=2, inference="workers"),
    "async-server": partial(AsyncSampler, workers=2, inference="server"),
}
WITH_WORKERS = [mode for mode in MODES if mode != "serial"]


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in",
        action="store_true",
        help='make "cuda" a stand-in on the CPU, which is no GPU run: see tests/stand_in',
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Spawning costs seconds a process, so the quick run tries the portable path in cpu mode alone."""
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        if (
            params.get("both_platforms") == "portable"
            and params.get("parallel", params.get("mode", "cpu")) != "cpu"
        ):
            item.add_marker("slow")
    if not config.getoption("--stand-in"):
        items[:] = [
            item
            for item in items
            if item.get_closest_marker("cuda") or not item.get_closest_marker("stand_in")
        ]


def pytest_configure(config):
    # A shell script's background job starts with Ctrl-C ignored, and rlkit would leave it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "stand_in: one ordinary test runs these with --stand-in, as they need")
    if config.getoption("--stand-in"):
        from tests.stand_in import install

        install()


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--stand-in"):
        terminalreporter.write_line('"cuda" was a stand-in on the CPU. Nothing ran on a GPU.')


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(params=WITH_WORKERS)
def parallel(request):
    """Each sampler class that has workers. It gets two, unless the test says otherwise."""
    return MODES[request.param]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    # A later test may write another module of the same name.
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file and Path(file).is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture(autouse=True, scope="session")
def with_a_scratch_record_of_own_runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(params=["linux", "portable"])
def both_platforms(request, monkeypatch):
    """memfd and forkserver; then named shared memory and spawn, as on macOS and Windows."""
    monkeypatch.setenv("RLKIT_PORTABLE", str(int(request.param == "portable")))


@pytest.fixture(params=MODES)
def make_sampler(request):
    """Each mode's sampler, with seed 0."""
    kind = MODES[request.param]
    made = []

    def make(env, n_envs=4, horizon=8, **options):
        made.append(kind(env, n_envs, horizon, **{"seed": 0} | options))
        return made[-1]

    yield make
    for sampler in made:
        sampler.close()


@pytest.fixture
def users_of(monkeypatch, tmp_path):
    """Writes a module, and gives a function that switches to a user whose process has not imported it yet."""
    modules = []

    def switch(user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        for module in modules:
            sys.modules.pop(module, None)
        Path("imported").unlink(missing_ok=True)

    def write(module, text, first):
        Path(f"{module}.py").write_text(text)
        modules.append(module)
        switch(first)
        return switch

    yield write
    switch("nobody")
