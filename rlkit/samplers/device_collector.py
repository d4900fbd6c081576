"""Batches from a tensor env, with their episodes and their checks."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import private_apis, seeding
from rlkit.adapters import spaces, values
from rlkit.adapters.heartbeat import Heartbeat, Stop
from rlkit.adapters.masks import mask_shapes, mask_spans
from rlkit.adapters.tensor_group import Results, TensorGroup
from rlkit.agents import NetworkAgent
from rlkit.agents.acting import batch_noise
from rlkit.buffers import Batch, EpisodeTable, require_memory, to_device
from rlkit.buffers.arrays import namespace, quickest, to_host, widened
from rlkit.buffers.batch import find_boundaries
from rlkit.samplers import device_layout
from rlkit.samplers.device_checks import checks_of, raise_first_fault
from rlkit.samplers.device_stepper import DeviceStepper
from rlkit.system.resources import torch_threads, usable_cores

# What this and an algo work out for each row: flags, sums, values, advantages, targets and indices.
_WORKING_BYTES_PER_ROW = 160
_ADVICE = "Cut n_envs x horizon to {:.0%} of what it is.".format


class DeviceCollector:
    """Goes on from the group's last reset. `calling_envs` is the context to step an env in.

    With `beside`, each batch is started on that thread as the one before it is handed over.
    """

    def __init__(
        self,
        group: TensorGroup,
        horizon: int,
        seed: int,
        heartbeat: Heartbeat,
        calling_envs: Callable[[], AbstractContextManager[None]],
        greedy: bool = False,
        beside: Executor | None = None,
    ) -> None:
        self.group, self.horizon, self._seed, self._calling_envs = group, horizon, seed, calling_envs
        spec, n_envs, device = group.spec, group.n_envs, group.device
        actions = [
            to_device(each, device)
            for each in map(values.stored_action, spaces.leaf_spaces(spec.action_space))
        ]
        # A same-step env's rows are put in place by way of a copy, and with overlap a copy is handed over.
        copies, cells = 1 + (group.resets_in_same_step or bool(beside)), horizon * n_envs
        needs = {
            "observations and masks": (copies * (horizon + 1) + 2)
            * sum(each.nbytes for each in group.start[0]),
            "actions": 3 * cells * sum(each.nbytes for each in actions),
            "(working arrays)": cells * _WORKING_BYTES_PER_ROW,
        }
        require_memory(f"a batch with n_envs={n_envs}, horizon={horizon}", needs, _ADVICE, device=device)
        self._stepper = DeviceStepper(group, horizon, heartbeat, greedy, beside)
        flag = torch.zeros((), dtype=torch.bool, device=device)
        examples = {("reward",): flag.float(), ("terminated",): flag, ("truncated",): flag}
        for key, each in (examples | {("action", i): each for i, each in enumerate(actions)}).items():
            self._stepper.results[key] = each.new_zeros((horizon, n_envs, *each.shape))
        self._spans = mask_spans(mask_shapes(spec.action_space, spec.mask_source)) if spec.mask_source else []
        self._is_final, self._is_first = flag.repeat(n_envs), ~flag.repeat(n_envs)
        """Of the next batch's row 0."""
        self._final_seen = [each.clone() for each in group.start[0]] if group.resets_in_same_step else []
        self._sums = widened(flag.repeat(2, n_envs))
        self._batches, self._any_is_final = 0, False
        self._noise: list[Tensor] = []
        self._finish: Callable[[], int] | None = None
        """Of the batch under way."""
        self._handed_over = [torch.empty_like(rows) for rows in self._stepper.seen_rows if beside]
        self._learner_cores = max(1, usable_cores() - 1) if beside else None

    def collect(self, agent: NetworkAgent, stop: Stop | None = None) -> Batch:
        """It waits for the device twice, and with same-step resets about log2(horizon) times more."""
        started, lag = time.perf_counter(), int(bool(self._finish))
        threads = agent.useful_threads if self.group.is_pure else torch.get_num_threads()
        with torch_threads(threads), torch.inference_mode(False), torch.no_grad():
            finish, self._finish = self._finish or self._start(agent, stop), None
            count, inference = finish(), self._stepper.inference_seconds
            waiting = lag * (time.perf_counter() - started)
            batch = self._batch(count, lag)
            if self._handed_over and not (stop and stop()):
                self._finish = self._start(agent, None)
        env = time.perf_counter() - started - waiting - inference
        batch.seconds.update(env=max(0.0, env), inference=inference, waiting=waiting)
        return batch

    def _start(self, agent: NetworkAgent, stop: Stop | None) -> Callable[[], int]:
        stepper = self._stepper
        stepper.fit_memory(agent.state_size)
        self._first_state = stepper.memory[0].clone() if stepper.memory else None
        self._draw_noise(agent)
        self._batches += 1
        room = self.horizon - (self.group.resets_in_same_step and self._any_is_final)
        with self._calling_envs():
            return stepper.start(agent, self._noise, room, stop, self._is_final)

    def _drop_batch_under_way(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    @property
    def results(self) -> Results:
        """All that the env gave in the last batch, by row."""
        return self._stepper.results

    def restart(self, seed: int) -> None:
        """Go on from the group's new reset, and drop the episodes that were under way."""
        self._drop_batch_under_way()
        stepper, (seen, state) = self._stepper, self.group.start
        private_apis.copy_all([*stepper.seen, *stepper.state], [*seen, *state])
        private_apis.zero_all([*stepper.memory, self._is_final, self._sums])
        self._is_first.fill_(True)
        self._seed, self._batches, self._any_is_final = seed, 0, False

    def state_dict(self) -> dict[str, Any]:
        """With a pure env, all that it takes to go on exactly."""
        if not self.group.is_pure:
            return {}
        saved = to_host([each.clone() for each in self._carried()])
        return {
            "carried": saved,
            "memory": to_host([x.clone() for x in self._stepper.memory]),
            "batches": self._batches,
            "seed": self._seed,
            "capture": self._stepper.captured.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """False, with nothing changed, unless the state is of envs like these."""
        self._drop_batch_under_way()
        own = self._carried()
        saved = [each.shape for each in state.get("carried", ())]
        if not self.group.is_pure or [tuple(each.shape) for each in own] != saved:
            return False
        for tensor, array in zip(own, state["carried"], strict=True):
            tensor.copy_(to_device(np.array(array), tensor.device))
        self._stepper.memory = [to_device(np.array(each), self.group.device) for each in state["memory"]]
        self._stepper.captured.load_state_dict(state["capture"])
        self._batches, self._seed = state["batches"], state["seed"]
        return True

    def _carried(self) -> list[Tensor]:
        return [*self._stepper.seen, *self._stepper.state, self._is_final, self._is_first, self._sums]

    def _draw_noise(self, agent: NetworkAgent) -> None:
        """The policy's, and a pure env's. It follows from the count of batches, so no generator is saved."""
        group, stream = self.group, seeding.generator(self._seed, seeding.Stream.ACTIONS, self._batches)
        shapes = [(self.horizon, group.n_envs, size) for size in (agent.noise_size, group.noise_size)]
        if [each.shape for each in self._noise] != shapes:
            needs = {"noise": 3 * 4 * sum(map(math.prod, shapes))}
            require_memory("a batch's random numbers", needs, _ADVICE, device=group.device)
            self._noise = [torch.empty(shape, dtype=torch.float32, device=group.device) for shape in shapes]
        generator = seeding.TensorGenerator(stream, group.device)
        self._noise[0].copy_(batch_noise(agent, generator, self.horizon, group.n_envs))
        self._noise[1].copy_(generator.random(shapes[1]))

    def _batch(self, count: int, lag: int) -> Batch:
        """From the results of `count` steps."""
        stepper, spec, results = self._stepper, self.group.spec, self._stepper.results
        is_final, first, valid = self._place_rows(count)
        terminated = results["terminated",] & valid
        truncated = results["truncated",] & valid & ~terminated
        n_leaves = len(stepper.seen) - bool(self._spans)
        mask = stepper.seen_rows[-1] if self._spans else None
        if mask is not None:
            device_layout.fill_final_masks(mask, is_final, self._spans)
            if not self.group.resets_in_same_step:
                stepper.seen[-1].copy_(mask[-1])
        for carried, rows in zip(self._final_seen, stepper.seen_rows, strict=False):
            carried.copy_(rows[-1])
        self._is_final.copy_(is_final[-1])
        duration = None
        if spec.duration_key:
            given = results.get(("info", spec.duration_key), torch.full_like(results["reward",], math.nan))
            duration = torch.where(valid, given, 0).float()
        seen, log_prob = stepper.seen_rows, results.get(("log prob",))
        action = [rows for key, rows in results.items() if key[0] == "action"]
        if self._handed_over:  # since the next batch is written while this one is read
            private_apis.copy_all(seen := self._handed_over, stepper.seen_rows)
            action, log_prob = (
                [rows.clone() for rows in action],
                None if log_prob is None else log_prob.clone(),
            )
        fields: dict[str, Any] = {
            "observation": spaces.tree(spec.observation_space, seen[:n_leaves]),
            "mask": seen[-1] if self._spans else None,
            "action": spaces.tree(spec.action_space, action),
            "reward": torch.where(valid, results["reward",], 0),
            "terminated": terminated,
            "truncated": truncated,
            "valid": valid,
            "first": first,
            "duration": duration,
            "state": self._first_state,
            "log_prob": log_prob,
            "lag": lag,
            "free_cores": self._learner_cores,
        }
        return self._with_episodes(Batch(**fields), count)

    def _place_rows(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Put the steps' results into their rows. Gives which are final and first [T + 1, B], and valid."""
        stepper, results, same_step = self._stepper, self._stepper.results, self.group.resets_in_same_step
        ended = results["terminated",] | results["truncated",]
        if same_step:
            first = torch.cat([self._is_first[None], ended])
        else:
            is_final = torch.cat([self._is_final[None], ended])
            first = torch.cat([self._is_first[None], is_final[:-1]])
        self._is_first.copy_(first[count])
        if not same_step and count == self.horizon:
            return is_final, first, ~is_final[:-1]
        gets_a_row = (results["truncated",] & ~results["terminated",])[:count] & same_step
        where = device_layout.placement(gets_a_row, self._is_final & same_step, self.horizon)
        for key, rows in results.items():
            if key[0] != "seen":
                rows.copy_(where.placed(rows))
        for i, rows in enumerate(stepper.seen_rows):
            # Without a final observation, the one before it stands in, as the one to bootstrap from.
            rows.copy_(where.placed(rows))
            if ("final", i) in results:
                # A final row shows the step that was truncated, as does the row before it.
                has_one = device_layout.spread(where.is_final[1:] & results["has final",], rows)
                torch.where(has_one, results["final", i], rows[1:], out=rows[1:])
            if same_step:
                torch.where(
                    device_layout.spread(where.is_final[0], rows[0]),
                    self._final_seen[i],
                    rows[0],
                    out=rows[0],
                )
        is_final = where.is_final if same_step else where.placed(is_final)
        return is_final, where.placed(first) & ~where.is_final, (~is_final & (where.step < count))[:-1]

    def _with_episodes(self, batch: Batch, count: int) -> Batch:
        """It is checked here too, so that one download serves both."""
        rows, results = batch.numpy() if self._sums.is_cpu else batch, self._stepper.results
        xp, valid, ended = namespace(rows.valid), rows.valid, rows.terminated | rows.truncated
        reward = quickest(results["own reward",]) if ("own reward",) in results else rows.reward
        sums = device_layout.episode_sums(reward, valid, ended, quickest(self._sums))
        checks = checks_of(rows, self._stepper, self.group, self._spans)
        row, env = xp.where(ended)
        keys = [key[1] for key in results if key[0] == "info"]
        are_fine, steps, any_is_final, row, env, totals, *rest = to_host(
            [
                xp.stack([is_fine.all() for _, is_fine in checks]),
                valid.sum(),
                quickest(self._is_final).any(),
                *(row, env, sums[row, :, env]),
                *find_boundaries(xp.asarray(rows.first, copy=True), valid),
                *(quickest(results["info", key])[row, env] for key in keys),
            ]
        )
        if not are_fine.all():
            raise_first_fault(checks, self.group, self.horizon, self._stepper.calls - count)
        self._any_is_final, dtypes = bool(any_is_final), self.group.reader.info_dtypes
        info = {key: _as_given(numbers, dtypes[key]) for key, numbers in zip(keys, rest[4:], strict=True)}
        episodes = EpisodeTable(
            totals[:, 0].astype(np.float64), totals[:, 1].astype(np.int64), info, env, row
        )
        batch = replace(batch, episodes=episodes)
        batch.note_steps(int(steps))
        batch.note_boundaries(rest[:4])
        return batch


def _as_given(numbers: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """An info's values as flags, whole numbers or floats again, and which episodes have one."""
    is_given = ~np.isnan(numbers)
    kind = bool if dtype == torch.bool else np.float64 if dtype.is_floating_point else np.int64
    return np.where(is_given, numbers, 0).astype(kind), is_given
