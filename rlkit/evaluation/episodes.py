"""Playing whole episodes on one env, in this process or as a worker's role."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv

from rlkit import seeding
from rlkit.adapters import EnvSource, values
from rlkit.adapters.group import naming_the_env
from rlkit.adapters.own_rewards import step_for_scoring
from rlkit.adapters.pulse import Phase, Pulse
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.vector import FirstOfVector
from rlkit.buffers import Tree
from rlkit.errors import EnvError, PolicyError, UsageError, describe
from rlkit.evaluation import metrics
from rlkit.evaluation.players import AnyPolicy, player_for
from rlkit.evaluation.step_limits import OnCut, StepLimit
from rlkit.samplers.chooser import Stop
from rlkit.samplers.worker import Role
from rlkit.system.working_folder import WorkingFolder

OnStep = Callable[[Any, dict[str, Any]], object]
"""Gets the env after each step, and a dict: `seed`, `step`, the `observation` and `mask` that were acted on,
`action`, `reward`, `terminated`, `truncated`, `info`, `next_observation` and `next_mask`.

Observations and masks are raw. `next_mask` is None after a termination, and may be empty after a truncation.
"""


class Case(NamedTuple):
    """One episode: the seed and options of its reset."""

    seed: int
    options: Mapping[str, Any] | None = None


class Outcome(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]
    is_cut: bool
    is_stalled: bool


class Hooks(NamedTuple):
    """The caller's functions, as `evaluate` takes them."""

    stop: Stop | None = None
    on_step: OnStep | None = None
    on_cut: OnCut | None = None


@dataclass(frozen=True)
class Match:
    """A policy, and the terms that it plays on."""

    policy: AnyPolicy
    stochastic: bool
    step_limit: StepLimit

    def play(self, source: EnvSource, cases: Sequence[Case], pulse: Pulse, hooks: Hooks) -> list[Outcome]:
        """One outcome for each case, or fewer if `stop` ends it."""
        with (folder := WorkingFolder()).active():
            return self._play(source, cases, pulse, hooks, folder)

    def _play(
        self, source: EnvSource, cases: Sequence[Case], pulse: Pulse, hooks: Hooks, folder: WorkingFolder
    ) -> list[Outcome]:
        with seeding.GlobalStreams(0).active(), naming_the_env(source, pulse):
            pulse.enter(0, Phase.CONSTRUCTOR)
            env = source.make(1, cases[0].seed)
        outcomes = []
        with closing(env):
            limit = self.step_limit.for_env(env)
            if isinstance(env, VectorEnv):
                if env.num_envs != 1:
                    raise UsageError(
                        "To evaluate on a vector env, let its factory take the keyword num_envs."
                    )
                env = FirstOfVector(env)
            for case in cases:
                with seeding.GlobalStreams(case.seed).active():
                    outcome = self._episode(source, env, case, limit, pulse, hooks, folder)
                if outcome is None:
                    break
                if outcome.is_cut and hooks.on_cut:
                    hooks.on_cut(limit)
                outcomes.append(outcome)
            pulse.enter(0, Phase.CLOSE)
        pulse.enter(0, Phase.IDLE)
        return outcomes

    def _episode(
        self,
        source: EnvSource,
        env: Any,
        case: Case,
        limit: int,
        pulse: Pulse,
        hooks: Hooks,
        folder: WorkingFolder,
    ) -> Outcome | None:
        def failed(where: str, error: Exception) -> EnvError:
            return EnvError(
                f"{source.name} failed in {where} of the episode with seed {case.seed}: {describe(error)}"
            )

        pulse.enter(0, Phase.RESET)
        try:
            observation, info = reset_with_seed(env, *case)
        except Exception as error:
            raise failed("the reset", error) from error
        spec = source.spec_of(env, observation, info)
        get_mask = spec.mask_source.getter(env) if spec.mask_source else lambda *_: None
        player = player_for(self.policy, env, spec, case.seed, self.stochastic, folder)
        stop = folder.outside(hooks.stop) if hooks.stop and folder.has_moved() else hooks.stop
        on_step = hooks.on_step and folder.outside(hooks.on_step)
        total = total_at_half = reward = 0.0
        step_env = step_for_scoring(env) if spec.normalizes_rewards else env.step
        half, mask = limit // 2, None
        for step in range(1, limit + 1):
            if stop and stop():
                return None
            pulse.cells[Pulse.ROWS] += 1
            pulse.cells[Pulse.PHASE] = Phase.STEP
            try:
                mask = get_mask(observation, info) if mask is None else mask
                action = player(observation, mask, info, reward)
                # A copy, because the env may write the next observation over this one.
                seen = {"observation": observation, "mask": mask, "action": action}
                seen = values.copy_info(seen) if on_step else seen
                observation, reward, terminated, truncated, info = values.read_step(step_env(action))
                total += reward
                # As in training, an env that has terminated is not asked for a mask.
                mask = get_mask(observation, info) if on_step and not terminated else None
            except PolicyError:
                raise
            except Exception as error:
                raise failed(f"step {step}", error) from error
            if on_step:
                flags = {"terminated": bool(terminated), "truncated": bool(truncated)}
                flags["truncated"] |= step == limit and not terminated
                after = values.copy_info({"next_observation": observation, "next_mask": mask})
                taken = {"seed": case.seed, "step": step, **seen, "reward": reward}
                on_step(folder.lend(env), {**taken, **flags, "info": info, **after})
            if terminated or truncated:
                return Outcome(
                    total, step, metrics.numbers_in(values.copy_info(info)), is_cut=False, is_stalled=False
                )
            if step == half:
                total_at_half = total
        return Outcome(
            total,
            limit,
            metrics.numbers_in(values.copy_info(info)),
            is_cut=True,
            is_stalled=total <= total_at_half,
        )


class EvaluationWorker(Role):
    """Plays every n-th case."""

    def __str__(self) -> str:
        return "an evaluation worker"

    def attach(self, control: Tree) -> None:
        super().attach(control)
        self._source = pickle.loads(control.source.data)

    def load(self, job: Tree) -> None:
        self._match, self._cases, self._n_workers = pickle.loads(job.pickle.data)

    def play(self) -> list[Outcome]:
        cases = self._cases[self.index :: self._n_workers]
        return self._match.play(self._source, cases, self._pulse, Hooks(self._stop))  # type: ignore[no-any-return]

    def close(self) -> None:
        """Its env is closed as `play` ends."""
