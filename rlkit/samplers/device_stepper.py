"""The loop of device mode: the policy and a tensor env in turn, as one graph where the env is pure."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor

from rlkit import private_apis
from rlkit.adapters import spaces
from rlkit.adapters.heartbeat import Heartbeat, Phase, Stop
from rlkit.adapters.tensor_group import Results, TensorGroup
from rlkit.agents import ActorCriticAgent, NetworkAgent
from rlkit.buffers import require_memory, to_device
from rlkit.capture import Captured, Loop
from rlkit.errors import EnvError, Terminated, describe


class DeviceStepper:
    """Holds what goes from step to step, and the `results` of a batch's steps, each [T, B, ...].

    With `beside`, a captured batch is stepped on that thread, and the actions' log-probabilities are kept.
    """

    def __init__(
        self, group: TensorGroup, horizon: int, heartbeat: Heartbeat, greedy: bool, beside: Executor | None
    ) -> None:
        self._group, self._horizon, self._heartbeat, self._greedy = group, horizon, heartbeat, greedy
        self._beside = beside
        self.captured = Captured("The env's step")
        self.seen, self.state = ([each.clone() for each in part] for part in group.start)
        self.memory: list[Tensor] = []
        """A recurrent agent's state [B, S], and which envs' last step ended an episode."""
        self.seen_rows = [each.new_zeros((horizon + 1, *each.shape)) for each in self.seen]
        self.results: Results = {("seen", i): rows[1:] for i, rows in enumerate(self.seen_rows)}
        self.calls = 0
        """The env's steps so far."""
        self.inference_seconds = 0.0
        self._knows_results = False
        self.index_bounds = {
            i: [to_device(np.array(end), group.device) for end in (start, start + size - 1)]
            for i, leaf in enumerate(spaces.leaf_spaces(group.spec.observation_space))
            if isinstance(leaf, Discrete | MultiDiscrete)
            for size, start in filter(None, [spaces.choices(leaf)])
        }
        """The least and the most values of each discrete leaf of the observation."""

    def fit_memory(self, state_size: int) -> None:
        group = self._group
        if not state_size:
            self.memory = []
        elif not self.memory or self.memory[0].shape[1] != state_size:
            state = torch.zeros((group.n_envs, state_size), dtype=torch.float32, device=group.device)
            self.memory = [state, torch.zeros(group.n_envs, dtype=torch.bool, device=group.device)]

    @torch.no_grad()
    def start(
        self, agent: NetworkAgent, noise: list[Tensor], room: int, stop: Stop | None, shift: Tensor
    ) -> Callable[[], int]:
        """Step until some column has `room` rows, or `stop` is true. The result waits, and counts the steps.

        `noise` is the policy's and the env's, and `shift` [B] the rows that are taken already.
        """
        self.inference_seconds = 0.0
        for rows, now in zip(self.seen_rows, self.seen, strict=True):
            rows[0] = now
        if stop and stop():
            return lambda: 0
        may_scan = self._group.is_pure and agent.is_captured
        if not (finish := may_scan and self._scan(agent, noise)):
            count = self._step_by_step(agent, noise, room, stop, shift)
            return lambda: count
        self.calls += self._horizon
        return lambda: finish() or self._horizon

    def _scan(self, agent: NetworkAgent, noise: list[Tensor]) -> Callable[[], None] | None:
        carry = [*self.seen, *self.state, *self.memory]
        if not self._knows_results:
            # A trial step, for the keys of its info.
            copies = [each.clone() for each in carry]
            self._make_room(self._step(agent, partial(self._choose, agent), copies, [x[0] for x in noise])[1])
            self._knows_results = True
        loop = Loop(carry, noise, list(self.results.values()))
        threads = 1 if self._beside else torch.get_num_threads()
        return self.captured.scan(self._pure_step, agent, loop=loop, threads=threads, on=self._beside)

    def _pure_step(
        self, agent: NetworkAgent, carry: list[Tensor], noise: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        carry, results = self._step(agent, partial(self._choose, agent), carry, noise)
        return carry, [results[key] for key in self.results]

    def _step_by_step(
        self, agent: NetworkAgent, noise: list[Tensor], room: int, stop: Stop | None, shift: Tensor
    ) -> int:
        group, heartbeat = self._group, self._heartbeat
        capture = agent.is_captured and not self._greedy
        call = agent.acting.prepare(
            self._choose, agent, device=group.device, enabled=capture, as_arrays=False
        )

        def choose(*inputs: Tensor) -> Any:
            heartbeat.enter(0, Phase.IDLE)
            started, chosen = time.perf_counter(), call(*inputs)
            self.inference_seconds += time.perf_counter() - started
            heartbeat.cells[Heartbeat.BEATS] += 1
            heartbeat.enter(0, Phase.STEP)
            return chosen

        for key, rows in self.results.items():
            if key[0] in ("info", "has final"):  # which a step may lack
                rows.fill_(_blank(key))
        own = [*self.seen, *self.state, *self.memory]
        carry, done = own, 0
        # After a same-step reset, a truncation's final observation takes a row too. So a step may take two,
        # and the device is asked what is left only when that many could have filled the batch.
        while (safe := (room + 1) // 2 if group.resets_in_same_step else room) > 0:
            for row in range(done, done + safe):
                if row and stop and stop():
                    break
                self.calls += 1
                carry, results = self._naming_the_env(agent, choose, carry, [each[row] for each in noise])
                self._make_room(results)
                private_apis.copy_all([self.results[key][row] for key in results], list(results.values()))
                # Our copy, as the env may write over its own.
                carry[: len(self.seen)] = [rows[row + 1] for rows in self.seen_rows]
                done += 1
            if done == self._horizon or not group.resets_in_same_step or (stop and stop()):
                break
            truncated = self.results["truncated",][:done] & ~self.results["terminated",][:done]
            room = self._horizon - done - int((shift + truncated.sum(0)).max())
        if done:
            private_apis.copy_all(own, [each.clone() for each in carry])
        return done

    def _naming_the_env(self, *args: Any) -> tuple[list[Tensor], Results]:
        try:
            return self._step(*args)
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            if self._heartbeat.phase is not Phase.STEP:
                raise
            envs, name = f"0 to {self._group.n_envs - 1}", self._group.source.name
            raise EnvError(
                f"env {envs} ({name}) failed in step {self.calls} of a vector env: {describe(error)}"
            ) from error
        finally:
            self._heartbeat.enter(0, Phase.IDLE)

    def _step(
        self,
        agent: NetworkAgent,
        choose: Callable[..., Any],
        carry: Sequence[Tensor],
        noise: Sequence[Tensor],
    ) -> tuple[list[Tensor], Results]:
        n_seen, n_state = len(self.seen), len(self.seen) + len(self.state)
        memory = list(carry[n_state:])
        action, hidden, log_prob = choose(noise[0], *carry[:n_seen], *memory[:1])
        state, results = self._group.step(carry[n_seen:n_state], action, noise[-1])
        if memory:
            ended = results["terminated",] | results["truncated",]
            is_first = ended if self._group.resets_in_same_step else memory[1]
            after = agent.next_state(hidden, action, results["reward",])
            memory = [torch.where(is_first[:, None], 0, after), ended]
        if log_prob is not None:
            results["log prob",] = log_prob
        seen = [results["seen", i] for i in range(n_seen)]
        return [*seen, *state, *memory], results | {("action", i): leaf for i, leaf in enumerate(action)}

    def _choose(
        self, agent: NetworkAgent, noise: Tensor, *inputs: Tensor
    ) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
        n_leaves = len(self.seen) - (1 if self._group.spec.mask_source else 0)
        observation = list(inputs[:n_leaves])
        for i, bounds in self.index_bounds.items():
            # A value outside its space is reported after the batch. Looking it up now would crash a GPU.
            observation[i] = observation[i].clamp(*bounds)
        mask = inputs[n_leaves] if self._group.spec.mask_source else None
        past = agent.past_of(inputs[-1] if self.memory else None)
        action, outputs, hidden = agent.act(observation, mask, None if self._greedy else noise, past)
        log_prob = None
        if self._beside is not None and isinstance(agent, ActorCriticAgent):
            log_prob = agent.distribution.score(outputs, mask, action)[0]
        return action if type(action) is list else [action], hidden, log_prob

    def _make_room(self, results: Results) -> None:
        if new := {key: each for key, each in results.items() if key not in self.results}:
            needs = {" ".join(map(str, key)): self._horizon * each.nbytes for key, each in new.items()}
            advice = "Cut n_envs x horizon to {:.0%} of what it is.".format
            require_memory("a batch", needs, advice, device=self._group.device)
            self.results |= {
                key: each.new_full((self._horizon, *each.shape), _blank(key)) for key, each in new.items()
            }


def _blank(key: tuple[Any, ...]) -> float:
    return math.nan if key[0] == "info" else 0
