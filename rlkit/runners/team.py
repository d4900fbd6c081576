"""Several ranks as one run. The first has the stock loop and the run folder, and the others follow it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from rlkit.agents import Agent
from rlkit.algos import Algo
from rlkit.buffers import Batch
from rlkit.buffers.episodes import side_by_side
from rlkit.errors import WorkerError, describe
from rlkit.samplers import Sampler
from rlkit.samplers.chooser import Stop
from rlkit.system import ranks
from rlkit.system.arrays import placed_like, to_host


def _on_every_rank(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(team: "Team", *args: Any) -> Any:
        team.is_in_step = False
        ranks.from_first((method.__name__, args))
        result = method(team, *args)
        team.is_in_step = True
        return result

    return call


class Team:
    """Gives the first rank a `sampler` and an `algo` whose calls run on every rank.

    The algos keep their weights equal by themselves, so this only carries orders and counts.
    """

    def __init__(self, sampler: Sampler, algo: Algo) -> None:
        self._sampler, self._algo = sampler, algo
        self._stop: Stop | None = None
        self._is_signalled: Callable[[], Any] = bool
        self.is_in_step, self.was_signalled = True, False
        self.sampler: Any = _Proxy(
            sampler,
            steps=sampler.steps,
            collect=self._collect_on_first,
            state_dict=self._sampler_state,
            load_state_dict=self._load_samplers,
            override_env_args=self._override_env_args,
        )
        self.algo: Any = _Proxy(algo, update=lambda _: self._update(), load_state_dict=self._load_algos)

    @contextmanager
    def leading(self, outcome: Callable[[], Any]) -> Iterator[None]:
        """On the first rank. As the block ends, `follow` returns `outcome()` on the others."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = describe(error)
            raise
        finally:
            if self.is_in_step:
                ranks.from_first((None, outcome(), failure))

    def follow(self, stop: Stop | None = None, is_signalled: Callable[[], Any] = bool) -> Any:
        self._stop, self._is_signalled = stop, is_signalled
        while (order := ranks.from_first(None))[0]:
            getattr(Team, order[0]).__wrapped__(self, *order[1])
        _, outcome, failure = order
        if failure:
            raise WorkerError(f"The first rank failed: {failure}")
        return outcome

    def _collect_on_first(self, agent: Agent, stop: Stop | None = None) -> Batch:
        self._stop = stop
        return self._collect()  # type: ignore[no-any-return]

    @_on_every_rank
    def _collect(self) -> Batch:
        """What comes back is only for counting. Each algo gets its own rank's batch."""
        self._batch = batch = self._sampler.collect(self._algo.agent, self._stop)
        own = *to_host([batch.valid]), batch.episodes, batch.failures, bool(self._is_signalled())
        valid, episodes, failures, signalled = zip(*ranks.gathered(own), strict=True)
        whole = replace(
            batch,
            valid=placed_like(np.hstack(valid), batch.valid),
            episodes=side_by_side(episodes, self._sampler.n_envs),
            failures=[failure for each in failures for failure in each],
        )
        whole.note_edges(batch.edges)
        if isinstance(whole.valid, Tensor):
            whole.note_steps(sum(int(np.count_nonzero(each)) for each in valid))
        self.sampler.steps, self.was_signalled = self.sampler.steps + whole.steps, any(signalled)
        return whole

    @_on_every_rank
    def _update(self) -> dict[str, float]:
        return self._algo.update(self._batch)

    @_on_every_rank
    def _override_env_args(self, env_args: Mapping[str, Any]) -> None:
        self._sampler.override_env_args(env_args)

    def _sampler_state(self) -> dict[str, Any]:
        # After a failure the others may be anywhere, and asking them could hang.
        first, *others = self._gather_states() if self.is_in_step else [self._sampler.state_dict()]
        return {**first, "steps": self.sampler.steps, "own_steps": first["steps"], "other_ranks": others}

    @_on_every_rank
    def _gather_states(self) -> list[dict[str, Any]]:
        return ranks.gathered(self._sampler.state_dict())

    @_on_every_rank
    def _load_samplers(self, state: Mapping[str, Any]) -> list[int]:
        self.sampler.steps = state["steps"]
        saved = [{**state, "steps": state.get("own_steps", state["steps"])}, *state.get("other_ranks", ())]
        anew = {key: state[key] for key in ("steps", "seed", "overrides") if key in state}
        own = saved[ranks.own()] if ranks.own() < len(saved) else anew
        begun_anew = ranks.gathered(self._sampler.load_state_dict(own))
        return [rank * self._sampler.n_envs + env for rank, envs in enumerate(begun_anew) for env in envs]

    @_on_every_rank
    def _load_algos(self, state: dict[str, Any]) -> None:
        ranks.copy_from_first(self._algo.agent)
        self._algo.load_state_dict(state)


def behind_proxy(part: Any) -> Any:
    """A sampler or algo itself, also where a team stands in for it."""
    return part._target if isinstance(part, _Proxy) else part


class _Proxy:
    def __init__(self, target: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
