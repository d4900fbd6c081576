"""The standard training loop."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console

from rlkit import checks
from rlkit.agents import NetworkAgent
from rlkit.algos import Algo
from rlkit.config.run import RunnerSettings
from rlkit.errors import Terminated, UsageError, describe, warn
from rlkit.evaluation import metrics
from rlkit.runners import recording, self_play
from rlkit.runners.callbacks import Callback, Callbacks
from rlkit.runners.checkpointer import Checkpointer
from rlkit.runners.curriculum import Curriculum
from rlkit.runners.evaluator import Evaluator, without_stalled_evaluation
from rlkit.runners.learner import CallbackStates, learner_for
from rlkit.runners.loggers import CsvLogger, Logger, ProgressBar, TensorBoardLogger, is_a_logger
from rlkit.runners.mlflow_logger import MlflowLogger
from rlkit.runners.run_folder import RunFolder, Stateful
from rlkit.runners.run_paths import check_unused, recorded_settings
from rlkit.runners.stopping import Stopper
from rlkit.runners.tracker import Tracker
from rlkit.runners.wandb_logger import WandbLogger
from rlkit.samplers import Sampler
from rlkit.system import signals
from rlkit.system.files import PathLike


class Runner:
    """Alternates between collecting and learning, logs each batch, and saves periodically and on exit.

    In a distributed run, build and call it the same way on every rank. Rank 0 logs, saves and counts the
    steps of all ranks.

    Args:
        run_dir: a folder that holds no run yet. Default: a fresh one under runs/.
        resume: continue the run in `run_dir`. Its recorded settings apply unless they are overridden here.
        tags: your own version labels, such as {"reward_version": 2}, which checkpoints record and check.
        callbacks: functions of `(runner, batch, row)`, called after each update and before the row is logged.
            One may return a dict of new columns, or False to stop. An object with `state_dict` and
            `load_state_dict` is checkpointed.
        loggers: further objects with a method `log(row)`. If they have them, `start(config, run_dir)` is
            called as training starts, and `close()` however it ends.
        quiet: print nothing.
        trust_code: let an opponent's run that you did not train here import the code that it names.
        settings: any field of `RunnerSettings`, such as `eval_every_steps`.
    """

    def __init__(
        self,
        sampler: Sampler,
        agent: NetworkAgent,
        algo: Algo,
        run_dir: PathLike | None = None,
        *,
        resume: bool = False,
        tags: Mapping[str, object] | None = None,
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
        quiet: bool = False,
        trust_code: bool = False,
        **settings: Any,
    ) -> None:
        own_names = "run_dir", "resume", "tags", "callbacks", "loggers", "quiet", "trust_code"
        checks.known("setting", settings, [*RunnerSettings.declared(), *own_names])
        if algo.agent is not agent:
            raise UsageError("The algo was built for another agent, so this one would never learn.")
        self.sampler, self.agent, self.algo = sampler, agent, algo
        self._learner = learner_for(sampler, algo)
        self._learner.callbacks = Callbacks(callbacks, self)
        recorded = recorded_settings(run_dir) if resume and run_dir else {}
        self.settings = recording.resolved_settings(settings, recorded, sampler, self._learner.n_ranks)
        sampler.source.pick = agent.pick  # here for every rank, because only the first has the curriculum
        self._trust_code = checks.flag("trust_code", trust_code)
        self._evaluator = self._make_evaluator()
        self.config_entries: dict[str, object] = {
            key: recorded[key] for key in ("init", "ignore_tags") if key in recorded
        }
        """Entries that add to or override the runner's in config.toml, such as the initial weights' path."""
        if self.settings.tensorboard:
            checks.extra("tensorboard", "tensorboard")
        if not isinstance(loggers, list | tuple) or not all(map(is_a_logger, loggers)):
            raise UsageError(
                f"loggers must be a list of objects with a method log(row), not {loggers!r:.200}"
            )
        self._tags, self._loggers, self._console = tags, list(loggers), Console(quiet=quiet)
        for service, name in ((WandbLogger, self.settings.wandb), (MlflowLogger, self.settings.mlflow)):
            self._loggers += [service(name)] if name else []
        self._tracker = Tracker(info_keys=(*self.settings.info_keys, *self_play.result_keys(self.settings)))
        self._folder: RunFolder | None = None
        self._checkpointer: Checkpointer | None = None
        self._csv_logger: CsvLogger | None = None
        self._run_dir = self._learner.drive(lambda: self._set_up(run_dir, resume))

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, as an absolute path. It changes if the folder is renamed or deleted."""
        return self._folder.path if self._folder else self._run_dir

    @checks.keywords
    def train(
        self,
        steps: int | None = None,
        *,
        iterations: int | None = None,
        max_seconds: float | None = None,
        target_return: float | None = None,
        until: Callable[[Mapping[str, float]], object] | None = None,
    ) -> dict[str, Any]:
        """Train until one of the limits is reached, and return the run's summary.

        `steps` and `iterations` are totals, so a later call with higher limits continues the run. `until` is
        a custom stopping condition, which is called with each row of the log.
        """
        if all(limit is None for limit in (steps, iterations, max_seconds, target_return, until)):
            raise UsageError("Say how long to train: steps, iterations, max_seconds, target_return or until.")
        stopper = Stopper(
            steps, iterations, max_seconds, target_return, until, bool(self.settings.eval_every_steps)
        )
        with stopper:
            summary, self._run_dir = self._learner.drive(
                lambda: (self._train(stopper), self.run_dir), stopper
            )
        return summary

    def stop(self, reason: str = "callback") -> None:
        """Call from a callback to end training after this batch. `reason` goes into the run's summary."""
        self._learner.stop_reason = checks.text("reason", reason) or "callback"

    def _set_up(self, run_dir: PathLike | None, resume: bool) -> Path | None:
        """Returns the run folder, or None if it is not known yet."""
        path = check_unused(run_dir) if run_dir and not resume else None
        self._league = self_play.seat_opponents(self.settings, self._learner, self._trust_code)
        stages = self.settings.stages
        self._curriculum = (
            Curriculum(self.sampler, stages, agent=self.agent, learner=self._learner) if stages else None
        )
        if not resume:
            return path
        with self._open_folder(run_dir, resume=True) as folder:
            if self._tracker.steps != self._learner.steps:
                warn("It was saved in the middle of an update, so this will differ from an unbroken run.")
            return folder.path

    def _train(self, stopper: Stopper) -> dict[str, object]:
        python_only = ["runner"] * (type(self) is not Runner) + ["callbacks"] * bool(self._learner.callbacks)
        config = stopper.limits.as_dict() | recording.config_entries(self.settings, *python_only)
        config |= self.config_entries
        # Loggers close last, because a service that is slow to answer must not delay the checkpoint.
        with (
            ExitStack() as to_close,
            self._folder or self._open_folder(self.run_dir, settings=config) as folder,
        ):
            folder.write_config(config)
            folder.write_summary(None)
            checkpointer = self._checkpointer or self._begin(folder)
            self._tracker.steps = self._learner.steps
            self._row = self._tracker.row()
            try:
                with ProgressBar(stopper.limits.steps, self._console) as bar:
                    loggers = [*self._started_loggers(folder, to_close), bar]
                    reason = self._loop(checkpointer, stopper, loggers)
            except BaseException as error:
                # Save what was learned before the failure.
                signalled = isinstance(error, KeyboardInterrupt | Terminated)
                self._end(folder, checkpointer, (signalled and stopper.signal_name) or "error")
                raise
            return self._end(folder, checkpointer, reason)

    def _judged_row(self) -> Mapping[str, float]:
        """The last row, as used to choose the best checkpoint and to check the target return."""
        row = without_stalled_evaluation(self._row)
        return self._curriculum.judged(row) if self._curriculum else row

    def _loop(self, checkpointer: Checkpointer, stopper: Stopper, loggers: Sequence[Logger]) -> str:
        """Returns the reason for stopping."""
        learner, curriculum, evaluator = self._learner, self._curriculum, self._evaluator
        evaluator.restart_interval()
        self._tracker.restart_clock()
        best = checkpointer.best_evaluation
        reason = stopper.limit_reached({**self._judged_row(), "eval_return_mean": best})
        while not reason:
            batch = learner.collect(stopper.at_once)
            for failure in batch.failures:
                warn(f"Restarted after this: {failure}")
            started = time.perf_counter()
            stats = learner.update(batch)
            self._row = self._tracker.add(batch, time.perf_counter() - started) | stats
            self._row |= curriculum.add(batch) if curriculum else {}
            self._row |= self._league.add(batch) if self._league else {}
            try:
                self._row |= evaluator.figures(stopper.at_once, bool(curriculum and not curriculum.is_over))
                self._row |= learner.run_callbacks(batch, self._row)
            finally:
                for logger in loggers:
                    logger.log(dict(self._row))
            checkpointer.log(self._judged_row())
            reason = stopper.reason(self._judged_row()) or learner.stop_reason
        return reason

    def _make_evaluator(self) -> Evaluator:
        settings = self.settings
        return Evaluator(
            self.sampler,
            self.agent,
            settings.eval_every_steps,
            settings.eval_episodes,
            settings.eval_workers,
            settings.info_keys,
            settings.eval_step_limit,
            settings.eval_n_envs,
            env=settings.eval_env,
            env_args=settings.eval_env_args,
            opponent=self_play.evaluation_opponent(settings, self._trust_code),
            learner=self._learner,
        )

    def _started_loggers(self, folder: RunFolder, to_close: ExitStack) -> list[Logger]:
        self._csv_logger = self._csv_logger or CsvLogger(folder.progress_csv)  # a new one rereads the file
        loggers = [self._csv_logger, *self._loggers]
        if self.settings.tensorboard:
            loggers.append(TensorBoardLogger(folder.path / "tensorboard", self._learner.steps))
        for logger in loggers:
            if hasattr(logger, "close"):
                to_close.callback(logger.close)
            if hasattr(logger, "start"):
                logger.start(folder.config, folder.path)
        return loggers

    def _open_folder(self, path: PathLike | None, **options: Any) -> RunFolder:
        parts: dict[str, Stateful] = {"tracker": self._tracker}
        parts |= {"curriculum": self._curriculum} if self._curriculum else {}
        parts |= {"league": self._league} if self._league else {}
        if self._learner.callbacks.stateful:
            parts["callbacks"] = CallbackStates(self._learner)
        self._folder = RunFolder(
            self.sampler,
            self.agent,
            self.algo,
            path,
            parts=parts,
            tags=self._tags,
            learner=self._learner,
            **options,
        )
        return self._folder

    def _begin(self, folder: RunFolder) -> Checkpointer:
        sampler, agent, settings = self.sampler, self.agent, self.settings
        workers = f" with {sampler.workers} worker{'s' * (sampler.workers > 1)}" if sampler.workers else ""
        workers += " and an action server" if sampler.settings.inference == "server" else ""
        workers += f", on each of {self._learner.n_ranks} ranks" if self._learner.n_ranks > 1 else ""
        device = f"{agent.device} (auto: {agent.device_reason})" if agent.device_reason else agent.device
        self._print_fields(
            {
                "env": sampler.source.name,
                **sampler.spec.summary(),
                **self_play.summary(settings),
                "sampler": f"{sampler.mode}{workers}, {sampler.n_envs} envs x {sampler.n_rows} steps",
                "seed": sampler.seed,
                "agent": f"{sum(p.numel() for p in agent.parameters()):,} weights on {device}",
                "run folder": folder.path,
                "resumed from": folder.resumed_from,
            }
        )
        self._checkpointer = Checkpointer(
            folder,
            settings.checkpoint_every_seconds,
            settings.checkpoint_every_steps,
            settings.checkpoint_every_iterations,
            settings.keep_checkpoints,
        )
        return self._checkpointer

    @signals.held()
    def _end(self, folder: RunFolder, checkpointer: Checkpointer, reason: str) -> dict[str, object]:
        is_finite = all(parameter.isfinite().all() for parameter in self.agent.parameters())
        is_worth_saving = is_finite and (self.algo.updates or reason != "error")
        stats = {key: None if math.isnan(value) else value for key, value in self._tracker.row().items()}
        summary: dict[str, object] = stats | {
            "steps": self._learner.steps,
            "updates": self.algo.updates,
            "stop_reason": reason,
        }
        summary |= {"stage": self._curriculum.stage + 1} if self._curriculum else {}
        # Delete no checkpoints after a failure, because the older ones may be better.
        is_clean = reason != "error" and self._tracker.steps == self._learner.steps
        checkpoint = self._save_last(folder, checkpointer, is_clean) if is_worth_saving else None
        folder.write_summary(summary)
        if self._tracker.episodes:
            metrics.warn_of_unseen(self.settings.info_keys, self._tracker.info_keys_seen)
        is_in_a_stage = self._curriculum and not self._curriculum.is_over
        times = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self._tracker.spent.items())
        self._print_fields(
            {
                "stopped by": reason,
                "stage": f"{summary['stage']}, so its own task is untrained" if is_in_a_stage else None,
                "time": f"{self._tracker.seconds:.1f} s: {times}",
                "checkpoint": checkpoint,
            }
        )
        return summary

    def _save_last(self, folder: RunFolder, checkpointer: Checkpointer, prune: bool) -> Path:
        try:
            return checkpointer.save(self._judged_row(), prune)
        except Exception as error:
            if not (checkpoint := folder.current_checkpoint):
                raise
            # This happens when a scheduler's signal has already ended Ray's workers or another rank.
            warn(f"The checkpoint lacks the episodes that were under way: {describe(error)}")
            return checkpoint

    def _print_fields(self, lines: Mapping[str, object]) -> None:
        text = "\n".join(f"{name:<13} {text}" for name, text in lines.items() if text is not None)
        self._console.out(text, highlight=False)
