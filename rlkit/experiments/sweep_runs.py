"""Runs each of a sweep's runs in a separate process, with its own cores and a GPU if there is one."""

import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch

from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.matches import SELF
from rlkit.checkpoints import store
from rlkit.checkpoints.contents import Checkpoint
from rlkit.checkpoints.players import load_player
from rlkit.config.run import RunConfig
from rlkit.evaluation import Evaluation, evaluate
from rlkit.runners.assembly import train_config
from rlkit.runners.evaluator import evaluation_source
from rlkit.runners.run_paths import CONFIG
from rlkit.runners.runner import Runner
from rlkit.samplers import DeviceSampler
from rlkit.system import files
from rlkit.system.processes import is_running, kill_tree, start_process
from rlkit.system.resources import usable_cores

RESULT, OUTPUT = "result.json", "output.txt"
_SAVING_SECONDS = 20
# The maximum fraction of time spent in `watch`, which slows as the log grows and competes with the runs.
_MAX_WATCH_FRACTION = 0.02


class RunFailed(Exception):
    pass


class RunPool:
    """Divides the cores into equal shares, one per concurrent run, and assigns the GPUs round-robin."""

    def __init__(self, cores_per_run: int) -> None:
        cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(usable_cores()))
        size, n_gpus = min(cores_per_run, usable_cores()), torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:n_gpus] if visible else [str(i) for i in range(n_gpus)]
        self.count = usable_cores() // size
        self._free_shares: queue.Queue[tuple[list[int], str]] = queue.Queue()
        for i in range(self.count):
            self._free_shares.put((cores[i * size : (i + 1) * size], gpus[i % n_gpus] if n_gpus else ""))
        self.is_stopping, self._start_lock = threading.Event(), threading.Lock()

    def run(
        self,
        algorithm: str,
        config: RunConfig,
        folder: Path,
        episodes: int,
        watch: Callable[[], object] = bool,
    ) -> float:
        """Train or resume a run unless it has finished, and return its mean evaluation return.

        `watch` is called periodically during training, and may end the run by raising.
        """
        if not (folder / RESULT).exists():
            if self.is_stopping.is_set():
                raise KeyboardInterrupt
            share = self._free_shares.get()
            try:
                with self._start_lock:  # starting a process briefly changes os.environ
                    process = start_process("rlkit-run", _run, algorithm, config, folder, episodes, *share)
                try:
                    self._wait(process, watch)
                finally:
                    process.terminate()  # SIGTERM lets the run save first
                    process.join(_SAVING_SECONDS)
                    if is_running(process):
                        kill_tree(process)
            finally:
                self._free_shares.put(share)
            if self.is_stopping.is_set():
                raise KeyboardInterrupt
            if not (folder / RESULT).exists():
                raise RunFailed(f"{_failure_reason(folder, process.exitcode)}; see {folder / OUTPUT}")
        return float(json.loads((folder / RESULT).read_bytes())["return_mean"])

    def _wait(self, process: BaseProcess, watch: Callable[[], object]) -> None:
        due = 0.0
        while is_running(process) and not self.is_stopping.wait(0.2):
            if (started := time.monotonic()) >= due:
                watch()
                due = started + (time.monotonic() - started) / _MAX_WATCH_FRACTION


def _failure_reason(folder: Path, exit_code: int | None) -> str:
    if exit_code != 1 or not (folder / OUTPUT).exists():
        return f"exit code {exit_code}"
    return (folder / OUTPUT).read_text(errors="replace").strip().rpartition("\n")[2][:300]


def _run(
    algorithm: str, config: RunConfig, folder: Path, episodes: int, cores: Sequence[int], gpu: str
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    folder = folder.absolute()  # an env may change the working folder
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / OUTPUT).open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    if sys.platform != "darwin":  # macOS has no CPU affinity
        psutil.Process().cpu_affinity(list(cores))
    torch.set_num_threads(len(cores))
    limits: dict[str, float] = {}
    if config.max_seconds and store.listed(folder / store.FOLDER):
        spent = Checkpoint.read(folder).state["parts"]["tracker"]["seconds"]
        limits["max_seconds"] = config.max_seconds - spent  # resuming must not add extra time
    results: list[Evaluation] = []

    def evaluate_on_sampler(runner: Runner) -> None:
        """Reuse the sampler's env, because a simulator may allow only one. A stage's env may be easier."""
        is_another_task = config.stages or config.eval_env or config.eval_env_args
        if isinstance(runner.sampler, DeviceSampler) and not (is_another_task or runner.sampler.spec.game):
            results.append(
                evaluate(runner.agent, runner.sampler, episodes, step_limit=config.eval_step_limit)
            )

    if limits.get("max_seconds", 1) > 0:
        resume = (folder / CONFIG).exists()
        train_config(
            algorithm, config, folder, resume=resume, afterwards=evaluate_on_sampler, limits_for_now=limits
        )
    result = results[0] if results else _evaluate_checkpoint(config, folder, episodes)
    files.replace_file(
        folder / RESULT, json.dumps({"return_mean": result.return_mean, "returns": result.returns}).encode()
    )


def _evaluate_checkpoint(config: RunConfig, folder: Path, episodes: int) -> Evaluation:
    assert config.env
    training = EnvSource(config.env, EnvSettings(config.env_args, vectorized=config.vectorized))
    source = evaluation_source(training, config.eval_env, config.eval_env_args)
    options = {name: getattr(config, name) for name in ("preprocess", "timeout")}
    options |= {name: getattr(source.settings, name) for name in ("env_args", "vectorized")}
    options |= {"n_envs": config.eval_n_envs, "step_limit": config.eval_step_limit}
    # Not training's opponent, which may differ between the runs that are ranked together.
    options["opponent"] = load_player(config.eval_opponent, False, [SELF])[0]
    return evaluate(Checkpoint.read(folder).policy(), source.env, episodes, **options)
