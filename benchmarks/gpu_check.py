"""The CUDA tests and then the benchmark, from a bare checkout, with no network and no virtual environment.

Each result is written to --out as it comes. Other flags go to gpu.py, such as --works pong --modes async.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS_VARIABLE = "RLKIT_TEST_RESULTS"
MARKS_CUDA = re.compile(r"mark\.cuda|\"cuda\"")
# Each has a CUDA context of its own.
MAX_TEST_PROCESSES = 12
DESCRIBE_MACHINE = """
import os, platform, sys, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no CUDA device"
print(f"{gpu}, {os.cpu_count()} cores, torch {torch.__version__}, Python {platform.python_version()}")
sys.exit(not torch.cuda.is_available())
"""


def parsed() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of the packages that are missing")
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("-k", metavar="EXPRESSION", default="", help="which tests to run, as for pytest")
    parser.add_argument("--minutes", type=float, default=7.5, help="when to stop, whatever is left")
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark where there is no GPU")
    arguments, for_benchmark = parser.parse_known_args()
    if arguments.only == "tests" and for_benchmark:
        parser.error(f"unrecognized arguments: {' '.join(for_benchmark)}")
    if arguments.only != "benchmark" and not arguments.device.startswith("cuda"):
        parser.error("the tests need CUDA, so add --only benchmark")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {arguments.wheels}")
    return arguments, for_benchmark


def is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def unpack_missing(wheels: Path, target: Path) -> None:
    """What the machine has stays as it is. A wheel is a zip file, so this needs no pip."""
    for wheel in sorted(wheels.glob("*.whl")):
        if not is_installed(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
    sys.path.append(str(target))


def missing_among(requirements: Iterable[str]) -> list[str]:
    """With what they require in turn, on every platform."""
    waiting, found = list(requirements), {}
    for requirement in waiting:
        name = re.match(r"[\w.-]+", requirement)[0]
        if ";" not in requirement and name not in found:
            found[name] = is_installed(name)
            # torch's own list names the CUDA libraries, which a system may have by other means.
            waiting += (metadata.requires(name) or []) if found[name] and name != "torch" else []
    return sorted(name for name, is_there in found.items() if not is_there)


def test_command(expression: str) -> list[str]:
    # Other files may import packages that a GPU machine lacks.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if MARKS_CUDA.search(path.read_text())]
    processes = min(MAX_TEST_PROCESSES, os.cpu_count() or 1)
    return [
        *("-m", "pytest", "-m", "cuda", "-k", expression, "-q", "--tb=short", "--show-capture=stderr"),
        *("--continue-on-collection-errors", "--durations=5"),
        *("-p", "gpu_check", "-p", "no:benchmark", "-p", "no:cacheprovider"),
        *(("-n", str(processes)) if util.find_spec("xdist") else ()),
        *map(str, files),
    ]


def pytest_runtest_logreport(report) -> None:
    """This file is also pytest's plugin, since pytest itself tells of failures only at its end."""
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        with open(os.environ[RESULTS_VARIABLE], "a") as file:
            print(report.outcome, report.nodeid, f"({report.duration:.1f} s)", file=file)
            if report.failed:
                print(report.longreprtext, file=file)


def run(words: list[str], log: Path, deadline: float, **variables: str) -> bool:
    """Python with these words. Gives whether it ended well, and in time."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *words],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        with log.open(errors="replace") as file:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                print(file.read(), end="", flush=True)
                if process.returncode is not None:
                    return process.returncode == 0
                if time.monotonic() > deadline:
                    print(f"\nOut of time. What was done by now is in {log.parent}.")
                    return False
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    arguments, for_benchmark = parsed()
    deadline, out = time.monotonic() + 60 * arguments.minutes, arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as unpacked:
        if arguments.wheels:
            unpack_missing(arguments.wheels, Path(unpacked))
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        if missing := missing_among(needed + ["pytest"] * (arguments.only != "benchmark")):
            sys.exit(f"These packages are missing: {' '.join(missing)}. Give their wheels with --wheels DIR.")
        folders = ROOT, ROOT / "envs", ROOT / "benchmarks", unpacked, os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the source again

        has_cuda = run(["-c", DESCRIBE_MACHINE], out / "machine.txt", deadline)
        if arguments.device.startswith("cuda") and not has_cuda:
            sys.exit("torch finds no CUDA device. `rlkit doctor` gives the likely cause.")
        is_well = True
        if arguments.only != "benchmark":
            (results := out / "tests.txt").write_text("")
            variables = {RESULTS_VARIABLE: str(results), "OMP_NUM_THREADS": "1"}
            is_well = run(test_command(arguments.k), out / "tests.log", deadline, **variables)
        if arguments.only != "tests":
            words = ["benchmarks/gpu.py", "--device", arguments.device, "--out", str(out), *for_benchmark]
            is_well &= run(words, out / "benchmark.log", deadline)
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
