"""Collecting batches from a tensor env, checking them and recording their episodes."""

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
from rlkit.buffers import Array, Batch, EpisodeTable, Tree, require_memory, to_device
from rlkit.buffers.arrays import namespace, quickest, to_host, widened
from rlkit.buffers.batch import find_boundaries
from rlkit.samplers import device_layout
from rlkit.samplers.device_checks import checks_of, raise_first_fault
from rlkit.samplers.device_stepper import MEMORY_ADVICE, DeviceStepper
from rlkit.samplers.tensor_turns import TensorTurns
from rlkit.system.resources import torch_threads, usable_cores

# What the collector and an algo compute per env step: flags, sums, values, advantages, targets and indices.
_WORKING_BYTES_PER_STEP = 160


class DeviceCollector:
    """Collects batches, starting from the group's last reset. The env is stepped inside `calling_envs()`.

    With an `executor`, the next batch starts on its thread just before the current batch is returned.
    """

    def __init__(
        self,
        group: TensorGroup,
        horizon: int,
        seed: int,
        heartbeat: Heartbeat,
        calling_envs: Callable[[], AbstractContextManager[None]],
        greedy: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.group, self.horizon, self._seed, self._calling_envs = group, horizon, seed, calling_envs
        spec, n_envs, device = group.spec, group.n_envs, group.device
        actions = [
            to_device(each, device)
            for each in map(values.stored_action, spaces.leaf_spaces(spec.action_space))
        ]
        # A second copy is needed to rearrange a same-step env's rows, or to return a batch under overlap.
        copies, n_steps = 1 + (group.resets_in_same_step or bool(executor)), horizon * n_envs
        copies += bool(spec.game)  # to sort the turns by seat
        needs = {
            "observations and masks": (copies * (horizon + 1) + 2)
            * sum(each.nbytes for each in group.start[0]),
            "actions": 3 * n_steps * sum(each.nbytes for each in actions),
            "(working arrays)": n_steps * _WORKING_BYTES_PER_STEP,
        }
        require_memory(
            f"a batch with n_envs={n_envs}, horizon={horizon}", needs, MEMORY_ADVICE, device=device
        )
        self._stepper = DeviceStepper(group, horizon, heartbeat, greedy, executor)
        flag = torch.zeros((), dtype=torch.bool, device=device)
        examples = {("reward",): flag.float(), ("terminated",): flag, ("truncated",): flag}
        for key, each in (examples | {("action", i): each for i, each in enumerate(actions)}).items():
            self._stepper.results[key] = each.new_zeros((horizon, n_envs, *each.shape))
        self._spans = mask_spans(mask_shapes(spec.action_space, spec.mask_source)) if spec.mask_source else []
        self._is_final, self._is_first = flag.repeat(n_envs), ~flag.repeat(n_envs)
        """The flags [B] of the next batch's row 0."""
        self._final_inputs = [each.clone() for each in group.start[0]] if group.resets_in_same_step else []
        self.turns = TensorTurns(group.first_seat, len(spec.game.seats)) if spec.game else None
        self._sums = widened(flag.repeat(2, n_envs))
        self._batches, self._any_is_final = 0, False
        self._noise: list[Tensor] = []
        self._finish: Callable[[], int] | None = None
        """Waits for the batch in progress, if there is one, and returns its number of steps."""
        self._input_copies = [torch.empty_like(rows) for rows in self._stepper.input_rows if executor]
        self._learner_cores = max(1, usable_cores() - 1) if executor else None

    def collect(self, agent: NetworkAgent, stop: Stop | None = None) -> Batch:
        """Waits for the device twice per batch, plus about log2(horizon) times with same-step resets."""
        started, lag = time.perf_counter(), int(bool(self._finish))
        threads = agent.useful_threads if self.group.is_pure else torch.get_num_threads()
        with torch_threads(threads), torch.inference_mode(False), torch.no_grad():
            finish, self._finish = self._finish or self._start(agent, stop), None
            count, inference = finish(), self._stepper.inference_seconds
            waiting = lag * (time.perf_counter() - started)
            batch = self._batch(count, lag)
            if self._input_copies and not (stop and stop()):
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
        free_rows = self.horizon - (self.group.resets_in_same_step and self._any_is_final)
        with self._calling_envs():
            return stepper.start(agent, self._noise, free_rows, stop, self._is_final)

    def wait(self) -> None:
        """Lets the env be used between batches. Any batch under way is finished, and kept for `collect`."""
        if self._finish:
            count = self._finish()
            self._finish = lambda: count
        self.group.show_state(self._stepper.state)

    def take_changes(self) -> None:
        """After the env was changed between batches: takes its state, and asks any mask method again."""
        self.group.take_state(self._stepper.state)
        if not self.group.spec.has_mask_method:
            return
        # A final observation keeps its mask, because it may have none.
        mask, is_final = self._stepper.inputs[-1], self._is_final & (not self.group.resets_in_same_step)
        mask.copy_(torch.where(is_final[:, None], mask, self.group.reader.current_mask()))

    def _drop_pending_batch(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    @property
    def results(self) -> Results:
        """Everything that the env returned in the last batch, by row."""
        return self._stepper.results

    def restart(self, seed: int) -> None:
        """Continue from the group's latest reset, and drop the unfinished episodes."""
        self._drop_pending_batch()
        stepper, (inputs, state) = self._stepper, self.group.start
        private_apis.copy_all([*stepper.inputs, *stepper.state], [*inputs, *state])
        private_apis.zero_all([*stepper.memory, self._is_final, self._sums])
        self._is_first.fill_(True)
        if self.turns:
            self.turns.restart(self.group.first_seat)
        self._seed, self._batches, self._any_is_final = seed, 0, False

    def state_dict(self) -> dict[str, object]:
        """Returns everything needed to resume exactly. It is empty unless the env is pure."""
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
        """Returns whether `state` was loaded, which needs a pure env whose tensors have the saved shapes."""
        self._drop_pending_batch()
        carried = self._carried()
        saved = [each.shape for each in state.get("carried", ())]
        if not self.group.is_pure or [tuple(each.shape) for each in carried] != saved:
            return False
        for tensor, array in zip(carried, state["carried"], strict=True):
            tensor.copy_(to_device(np.array(array), tensor.device))
        self._stepper.memory = [to_device(np.array(each), self.group.device) for each in state["memory"]]
        self._stepper.captured.load_state_dict(state["capture"])
        self._batches, self._seed = state["batches"], state["seed"]
        return True

    def _carried(self) -> list[Tensor]:
        seats = [self.turns.seat, self.turns.owed] if self.turns else []
        return [
            *self._stepper.inputs,
            *self._stepper.state,
            self._is_final,
            self._is_first,
            self._sums,
            *seats,
        ]

    def _draw_noise(self, agent: NetworkAgent) -> None:
        """Draw the policy's and the env's noise. The batch count seeds it, so no generator is saved."""
        group, stream = self.group, seeding.generator(self._seed, seeding.Stream.ACTIONS, self._batches)
        shapes = [(self.horizon, group.n_envs, size) for size in (agent.noise_size, group.noise_size)]
        if [each.shape for each in self._noise] != shapes:
            needs = {"noise": 3 * 4 * sum(map(math.prod, shapes))}
            require_memory("a batch's random numbers", needs, MEMORY_ADVICE, device=group.device)
            self._noise = [torch.empty(shape, dtype=torch.float32, device=group.device) for shape in shapes]
        generator = seeding.TensorGenerator(stream, group.device)
        self._noise[0].copy_(batch_noise(agent, generator, self.horizon, group.n_envs))
        self._noise[1].copy_(generator.random(shapes[1]))

    def _batch(self, count: int, lag: int) -> Batch:
        """Build a batch from the results of `count` steps."""
        stepper, spec, results = self._stepper, self.group.spec, self._stepper.results
        seat = self.turns.movers(results, count) if self.turns else None
        is_final, first, valid = self._place_rows(count)
        terminated = results["terminated",] & valid
        truncated = results["truncated",] & valid & ~terminated
        n_leaves = len(stepper.inputs) - bool(self._spans)
        mask = stepper.input_rows[-1] if self._spans else None
        if mask is not None:
            device_layout.fill_final_masks(mask, is_final, self._spans)
            if not self.group.resets_in_same_step:
                stepper.inputs[-1].copy_(mask[-1])
        for carried, rows in zip(self._final_inputs, stepper.input_rows, strict=False):
            carried.copy_(rows[-1])
        self._is_final.copy_(is_final[-1])
        duration = None
        if spec.duration_key:
            reported = results.get(("info", spec.duration_key), torch.full_like(results["reward",], math.nan))
            duration = torch.where(valid, reported, 0).float()
        inputs, log_prob = stepper.input_rows, results.get(("log prob",))
        action = [rows for key, rows in results.items() if key[0] == "action"]
        if self._input_copies:  # copy, because the next batch is written while this one is read
            private_apis.copy_all(inputs := self._input_copies, stepper.input_rows)
            action, log_prob = (
                [rows.clone() for rows in action],
                None if log_prob is None else log_prob.clone(),
            )
        fields: dict[str, Any] = {
            "observation": spaces.tree(spec.observation_space, inputs[:n_leaves]),
            "mask": inputs[-1] if self._spans else None,
            "action": spaces.tree(spec.action_space, action),
            "reward": torch.where(valid, results["reward",], 0),
            "terminated": terminated,
            "truncated": truncated,
            "valid": valid,
            "first": first,
            "duration": duration,
            "info": self._step_info(valid),
            "state": self._first_state,
            "log_prob": log_prob,
            "seat": seat,
            "lag": lag,
            "free_cores": self._learner_cores,
        }
        return self._with_episodes(Batch(**fields), count)

    def _step_info(self, valid: Tensor) -> Tree | None:
        info = {}
        for key, shape in self.group.spec.step_info.items():
            if (rows := self.results.get(("step info", key))) is None:
                rows = widened(torch.full((*valid.shape, *shape), math.nan, device=valid.device))
            info[key] = torch.where(device_layout.spread(valid, rows), rows, 0)
        return Tree(info) if info else None

    def _place_rows(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Move each step's results to its row. Returns is_final and first [T + 1, B], and valid [T, B]."""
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
        needs_final_row = (results["truncated",] & ~results["terminated",])[:count] & same_step
        layout = device_layout.placement(needs_final_row, self._is_final & same_step, self.horizon)
        for key, rows in results.items():
            if key[0] != "input":
                rows.copy_(layout.placed(rows))
        for i, rows in enumerate(stepper.input_rows):
            # If the env returns no final observation, the previous observation is used for bootstrapping.
            rows.copy_(layout.placed(rows))
            if ("final", i) in results:
                # A final row and the row before it both hold the results of the truncated step.
                has_final = device_layout.spread(layout.is_final[1:] & results["has final",], rows)
                torch.where(has_final, results["final", i], rows[1:], out=rows[1:])
            if same_step:
                torch.where(
                    device_layout.spread(layout.is_final[0], rows[0]),
                    self._final_inputs[i],
                    rows[0],
                    out=rows[0],
                )
        is_final = layout.is_final if same_step else layout.placed(is_final)
        return is_final, layout.placed(first) & ~layout.is_final, (~is_final & (layout.step < count))[:-1]

    def _with_episodes(self, batch: Batch, count: int) -> Batch:
        """Add the ended episodes to the batch. The checks run here too, to share one copy to the host."""
        data, results = batch.numpy() if self._sums.is_cpu else batch, self._stepper.results
        xp, valid, ended = namespace(data.valid), data.valid, data.terminated | data.truncated
        reward = quickest(results["own reward",]) if ("own reward",) in results else data.reward
        sums = device_layout.episode_sums(reward, valid, ended, quickest(self._sums))
        checks = checks_of(data, self._stepper, self.group, self._spans)
        row, env = xp.where(ended)
        keys = [key[1] for key in results if key[0] == "info"]
        passed, steps, any_is_final, row, env, totals, *rest = to_host(
            [
                xp.stack([passes.all() for _, passes in checks]),
                valid.sum(),
                quickest(self._is_final).any(),
                *(row, env, sums[row, :, env]),
                *find_boundaries(xp.asarray(data.first, copy=True), valid),
                *(quickest(results["info", key])[row, env] for key in keys),
            ]
        )
        if not passed.all():
            raise_first_fault(checks, self.group, self.horizon, self._stepper.calls - count)
        self._any_is_final, dtypes = bool(any_is_final), self.group.reader.info_dtypes
        info = {key: _restore_dtype(array, dtypes[key]) for key, array in zip(keys, rest[4:], strict=True)}
        episodes = EpisodeTable(
            totals[:, 0].astype(np.float64), totals[:, 1].astype(np.int64), info, env, row
        )
        batch = replace(batch, episodes=episodes)
        batch.note_steps(int(steps))
        batch.note_boundaries(rest[:4])
        return batch


def _restore_dtype(numbers: Array, dtype: torch.dtype) -> tuple[Array, Array]:
    """Returns an info key's values as bools, integers or floats again, and which episodes have a value."""
    is_present = ~np.isnan(numbers)
    kind = bool if dtype == torch.bool else np.float64 if dtype.is_floating_point else np.int64
    return np.where(is_present, numbers, 0).astype(kind), is_present
