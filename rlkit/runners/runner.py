"""The stock training loop."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from rlkit.agents import ActorCriticAgent
from rlkit.algos import Algo
from rlkit.errors import Terminated, UsageError
from rlkit.runners.loggers import CsvLogger, Logger, ProgressBar
from rlkit.runners.run_folder import PathLike, RunFolder, check_unused
from rlkit.runners.stopping import Stopper
from rlkit.runners.tracker import Tracker
from rlkit.samplers import Sampler


class Runner:
    """Collects and learns in turn, logs each batch, and saves a checkpoint however training ends.

    Args:
        run_dir: a folder that holds no run yet. Default: a fresh one under runs/.
        loggers: further objects with a method `log(row)`.
        quiet: print nothing.
    """

    def __init__(
        self,
        sampler: Sampler,
        agent: ActorCriticAgent,
        algo: Algo,
        run_dir: PathLike | None = None,
        *,
        loggers: Sequence[Logger] = (),
        quiet: bool = False,
    ) -> None:
        if algo.agent is not agent:
            raise UsageError("The algo was built for another agent, so this one would never learn.")
        self.sampler, self.agent, self.algo = sampler, agent, algo
        self.run_dir: Path | None = None if run_dir is None else check_unused(run_dir)
        self._loggers = list(loggers)
        self._console = Console(quiet=quiet)
        self._tracker = Tracker()
        self._folder: RunFolder | None = None
        self._saved_at_update = algo.updates

    def train(
        self, steps: int | None = None, *, iterations: int | None = None, max_seconds: float | None = None
    ) -> dict[str, Any]:
        """Train until a limit is reached, and give the run's summary.

        `steps` and `iterations` are totals, so a later call with more goes on from here.
        """
        if steps is None and iterations is None and max_seconds is None:
            raise UsageError("Say how long to train, with steps, iterations or max_seconds.")
        sampler, tracker = self.sampler, self._tracker
        stopper = Stopper(steps, iterations, max_seconds)
        folder = self._folder or self._begin()
        folder.write_config(
            steps=stopper.steps, iterations=stopper.iterations, max_seconds=stopper.max_seconds
        )
        tracker.steps = sampler.steps
        with stopper:
            try:
                with ProgressBar(stopper.steps, self._console) as bar:
                    loggers: list[Logger] = [CsvLogger(folder.progress_csv), bar, *self._loggers]
                    tracker.restart_clock()
                    while not (reason := stopper.reason(sampler.steps, tracker.iterations)):
                        batch = sampler.collect(self.agent, stop=stopper.at_once)
                        started = time.perf_counter()
                        stats = self.algo.update(batch)
                        row = tracker.add(batch, time.perf_counter() - started) | stats
                        for logger in loggers:
                            logger.log(row)
            except BaseException as error:
                # What was learned up to here is still good.
                signalled = isinstance(error, KeyboardInterrupt | Terminated)
                self._end(folder, (signalled and stopper.reason(0, 0)) or "error")
                raise
            return self._end(folder, reason)

    def _begin(self) -> RunFolder:
        sampler, agent = self.sampler, self.agent
        self._folder = RunFolder(sampler, agent, self.algo, self.run_dir)
        self.run_dir = self._folder.path
        workers = f" with {sampler.workers} worker{'s' * (sampler.workers > 1)}" if sampler.workers else ""
        workers += " and an action server" if sampler.inference == "server" else ""
        device = f"{agent.device} (auto: {agent.device_reason})" if agent.device_reason else agent.device
        self._say(
            {
                "env": sampler.source.name,
                **sampler.spec.summary(),
                "sampler": f"{sampler.mode}{workers}, {sampler.n_envs} envs x {sampler.horizon} steps",
                "seed": sampler.seed,
                "agent": f"{sum(p.numel() for p in agent.parameters()):,} weights on {device}",
                "run folder": self.run_dir,
            }
        )
        return self._folder

    def _end(self, folder: RunFolder, reason: str) -> dict[str, Any]:
        has_news = self.algo.updates != self._saved_at_update or reason != "error"
        is_sound = all(parameter.isfinite().all() for parameter in self.agent.parameters())
        checkpoint = folder.save_checkpoint() if has_news and is_sound else None
        self._saved_at_update = self.algo.updates
        figures = {key: None if math.isnan(value) else value for key, value in self._tracker.row().items()}
        summary = figures | {"steps": self.sampler.steps, "updates": self.algo.updates, "stop_reason": reason}
        folder.write_summary(summary)
        times = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self._tracker.spent.items())
        times = f"{self._tracker.seconds:.1f} s: {times}"
        self._say({"stopped by": reason, "time": times} | ({"checkpoint": checkpoint} if checkpoint else {}))
        return summary

    def _say(self, lines: dict[str, Any]) -> None:
        self._console.out("\n".join(f"{name:<13} {text}" for name, text in lines.items()), highlight=False)
