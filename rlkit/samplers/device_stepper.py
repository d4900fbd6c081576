"""Device mode's inner loop, which alternates policy and env steps. With a pure env it runs as one graph."""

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

MEMORY_ADVICE = "Cut n_envs x horizon to {:.0%} of what it is.".format

_Choice = tuple[list[Tensor], Tensor | None, Tensor | None]
"""The action's leaves, a recurrent agent's hidden state, and the action's log-probability."""


class DeviceStepper:
    """Holds the tensors carried from step to step, and the `results` of a batch's steps, each [T, B, ...].

    With an `executor`, a captured batch runs on its thread, and the actions' log-probabilities are stored.
    """

    def __init__(
        self, group: TensorGroup, horizon: int, heartbeat: Heartbeat, greedy: bool, executor: Executor | None
    ) -> None:
        self._group, self._horizon, self._heartbeat, self._greedy = group, horizon, heartbeat, greedy
        self._executor = executor
        self.captured = Captured("The env's step")
        self.inputs, self.state = ([each.clone() for each in part] for part in group.start)
        """The policy's current inputs (the observation's leaves, then any mask), and a pure env's state."""
        self.memory: list[Tensor] = []
        """A recurrent agent's state [B, S], and which envs' last step ended an episode."""
        self.input_rows = [each.new_zeros((horizon + 1, *each.shape)) for each in self.inputs]
        self.results: Results = {("input", i): rows[1:] for i, rows in enumerate(self.input_rows)}
        self.calls = 0
        """The number of times that the env has been stepped."""
        self.inference_seconds = 0.0
        self._has_result_keys = False
        self.index_bounds = {
            i: [to_device(np.array(end), group.device) for end in (start, start + size - 1)]
            for i, leaf in enumerate(spaces.leaf_spaces(group.spec.observation_space))
            if isinstance(leaf, Discrete | MultiDiscrete)
            for size, start in filter(None, [spaces.choices(leaf)])
        }
        """The minimum and maximum values of each discrete leaf of the observation."""

    def fit_memory(self, state_size: int) -> None:
        group = self._group
        if not state_size:
            self.memory = []
        elif not self.memory or self.memory[0].shape[1] != state_size:
            state = torch.zeros((group.n_envs, state_size), dtype=torch.float32, device=group.device)
            self.memory = [state, torch.zeros(group.n_envs, dtype=torch.bool, device=group.device)]

    @torch.no_grad()
    def start(
        self, agent: NetworkAgent, noise: list[Tensor], free_rows: int, stop: Stop | None, shift: Tensor
    ) -> Callable[[], int]:
        """Start a batch, which steps until any column has used `free_rows` rows or `stop()` is true.

        Returns a function that waits for the batch and returns its number of steps. `noise` holds the
        policy's noise and the env's. `shift` [B] is the number of rows that each column has already used.
        """
        self.inference_seconds = 0.0
        for rows, current in zip(self.input_rows, self.inputs, strict=True):
            rows[0] = current
        if stop and stop():
            return lambda: 0
        may_scan = self._group.is_pure and agent.is_captured
        if not (finish := may_scan and self._scan(agent, noise)):
            count = self._step_by_step(agent, noise, free_rows, stop, shift)
            return lambda: count
        self.calls += self._horizon
        return lambda: finish() or self._horizon

    def _scan(self, agent: NetworkAgent, noise: list[Tensor]) -> Callable[[], None] | None:
        carry = [*self.inputs, *self.state, *self.memory]
        if not self._has_result_keys:
            # Take a trial step on copies, to find out which keys the env's info has.
            copies = [each.clone() for each in carry]
            self._allocate_for(
                self._step(agent, partial(self._choose, agent), copies, [x[0] for x in noise])[1]
            )
            self._has_result_keys = True
        loop = Loop(carry, noise, list(self.results.values()))
        threads = 1 if self._executor else torch.get_num_threads()
        return self.captured.scan(self._pure_step, agent, loop=loop, threads=threads, on=self._executor)

    def _pure_step(
        self, agent: NetworkAgent, carry: list[Tensor], noise: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        carry, results = self._step(agent, partial(self._choose, agent), carry, noise)
        return carry, [results[key] for key in self.results]

    def _step_by_step(
        self, agent: NetworkAgent, noise: list[Tensor], free_rows: int, stop: Stop | None, shift: Tensor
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
            if key[0] in ("info", "step info", "has final"):  # a step may omit these keys
                rows.fill_(_blank(key))
        stored = [*self.inputs, *self.state, *self.memory]
        carry, n_steps = stored, 0
        # After a same-step reset, a truncation's final observation takes a row too, so a step may use two.
        # Counting the free rows waits for the device, so it is done only when the batch could be full.
        while (safe_steps := (free_rows + 1) // 2 if group.resets_in_same_step else free_rows) > 0:
            for row in range(n_steps, n_steps + safe_steps):
                if row and stop and stop():
                    break
                self.calls += 1
                carry, results = self._naming_the_env(agent, choose, carry, [each[row] for each in noise])
                self._allocate_for(results)
                private_apis.copy_all([self.results[key][row] for key in results], list(results.values()))
                # Carry the stored copies, because the env may overwrite the tensors that it returned.
                carry[: len(self.inputs)] = [rows[row + 1] for rows in self.input_rows]
                n_steps += 1
            if n_steps == self._horizon or not group.resets_in_same_step or (stop and stop()):
                break
            truncated = self.results["truncated",][:n_steps] & ~self.results["terminated",][:n_steps]
            free_rows = self._horizon - n_steps - int((shift + truncated.sum(0)).max())
        if n_steps:
            private_apis.copy_all(stored, [each.clone() for each in carry])
        return n_steps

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
        choose: Callable[..., _Choice],
        carry: Sequence[Tensor],
        noise: Sequence[Tensor],
    ) -> tuple[list[Tensor], Results]:
        n_inputs, state_end = len(self.inputs), len(self.inputs) + len(self.state)
        memory = list(carry[state_end:])
        action, hidden, log_prob = choose(noise[0], *carry[:n_inputs], *memory[:1])
        state, results = self._group.step(carry[n_inputs:state_end], action, noise[-1])
        if memory:
            ended = results["terminated",] | results["truncated",]
            is_first = ended if self._group.resets_in_same_step else memory[1]
            next_state = agent.next_state(hidden, action, results["reward",])
            memory = [torch.where(is_first[:, None], 0, next_state), ended]
        if log_prob is not None:
            results["log prob",] = log_prob
        inputs = [results["input", i] for i in range(n_inputs)]
        return [*inputs, *state, *memory], results | {("action", i): leaf for i, leaf in enumerate(action)}

    def _choose(self, agent: NetworkAgent, noise: Tensor, *inputs: Tensor) -> _Choice:
        n_leaves = len(self.inputs) - (1 if self._group.spec.mask_source else 0)
        observation = list(inputs[:n_leaves])
        for i, bounds in self.index_bounds.items():
            # Indexing with a value outside its space would crash a GPU. It is reported after the batch.
            observation[i] = observation[i].clamp(*bounds)
        mask = inputs[n_leaves] if self._group.spec.mask_source else None
        past = agent.past_of(inputs[-1] if self.memory else None)
        action, outputs, hidden = agent.act(observation, mask, None if self._greedy else noise, past)
        log_prob = None
        if self._executor is not None and isinstance(agent, ActorCriticAgent):
            log_prob = agent.distribution.score(outputs, mask, action)[0]
        return action if type(action) is list else [action], hidden, log_prob

    def _allocate_for(self, results: Results) -> None:
        if new := {key: each for key, each in results.items() if key not in self.results}:
            needs = {" ".join(map(str, key)): self._horizon * each.nbytes for key, each in new.items()}
            require_memory("a batch", needs, MEMORY_ADVICE, device=self._group.device)
            self.results |= {
                key: each.new_full((self._horizon, *each.shape), _blank(key)) for key, each in new.items()
            }


def _blank(key: tuple[object, ...]) -> float:
    return math.nan if key[0] in ("info", "step info") else 0
