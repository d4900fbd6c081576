"""Recurrent DQN: R2D2 (Kapturowski et al., 2019) without its many machines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.agents import QAgent
from rlkit.agents.history import past_along
from rlkit.algos.dqn import DQN, DQNSettings
from rlkit.algos.minibatch import Microbatch, Minibatch, Source
from rlkit.algos.off_policy import laid_out
from rlkit.algos.schedules import FractionSchedule
from rlkit.buffers import Array, to_device
from rlkit.buffers.arrays import namespace
from rlkit.capture import map_nested
from rlkit.errors import UsageError
from rlkit.models import Past
from rlkit.models.recurrent import find_cuts
from rlkit.replay.ring import placed
from rlkit.settings import Count, CountOrZero, NonNegative

# A sequence's priority mixes its maximum error, with this weight, and its mean error (eta in the paper).
_MAX_ERROR_WEIGHT = 0.9


class Sequences(NamedTuple):
    """A minibatch's `past`. `burn_in` and `steps` hold observations and masks, flattened time first."""

    whole: Past
    burn_in: dict[str, object]
    steps: dict[str, object]
    """Includes one extra row at the end, to bootstrap from."""
    cuts: list[dict[str, object] | None]
    """The results of `find_cuts` for the burn-in and for the steps."""


@dataclass(frozen=True)
class R2D1Settings(DQNSettings):
    burn_in: CountOrZero = 16
    """Steps that only refresh the stored state, before each sequence of `horizon` steps."""
    minibatch_size: Count = 512
    """Steps in one gradient step, as whole sequences, and at least one."""
    n_step: Count = 3
    prioritized: bool = True
    target_every: Count = 50
    epsilon: FractionSchedule = 0.4
    """The first env's chance of a random legal action."""
    epsilon_spread: NonNegative = 7.0
    value_rescaling: bool = True


class R2D1(DQN):
    """Recurrent DQN, which learns from replayed sequences.

    `R2D1(QAgent(spec, recurrent="lstm"))` takes any field of `R2D1Settings`.
    """

    name = "r2d1"
    Settings = R2D1Settings
    settings: R2D1Settings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        return {"horizon": 32, "agent": {"recurrent": "lstm", "dueling": True}}

    def _burn_in(self) -> int | None:
        if not self.agent.state_size:
            raise UsageError(
                'R2D1 needs an agent with a memory, as in QAgent(spec, recurrent="lstm"). Or use DQN.'
            )
        if self.agent.spec.game:
            raise UsageError("R2D1 does not learn games. Use DQN, or for a memory PPO with recurrent.")
        return self.settings.burn_in

    def _item_errors(self, errors: Any, microbatch: Microbatch, n_items: int) -> Any:
        is_valid = (microbatch.arrays[microbatch.source.layout["weight"]] > 0).reshape(-1, n_items)
        errors = abs(errors).reshape(is_valid.shape) * is_valid
        mean = errors.sum(0) / is_valid.sum(0).clip(min=1)
        return (1 - _MAX_ERROR_WEIGHT) * mean + _MAX_ERROR_WEIGHT * namespace(errors).amax(errors, 0)

    def _minibatches(self, count: int, size: int) -> Iterator[tuple[Array, Microbatch]]:
        agent, burn_in = self.agent, self.settings.burn_in
        n_burn_in = burn_in * size
        for sample, _ in self._samples(count, size):
            assert sample.history
            (state, transitions, first), current = sample.history, sample.current
            fields = {
                "weight": sample.weight,
                "action": sample.action,
                "reward": sample.returns / self.reward_scale,
            }
            fields |= {"discount": sample.discount, "source_indices": sample.successor}
            inputs = {"observation": agent.nested(current.observation), "mask": current.mask}
            history = state, current.first.reshape(-1, size), transitions.action, transitions.reward
            cuts = [find_cuts(first[:burn_in], True) if burn_in else None, find_cuts(first[burn_in:], False)]
            nest = self._on_device({"fields": fields, "inputs": inputs, "history": history, "cuts": cuts})
            state, placed_first, action, reward = nest["history"]
            whole = past_along(agent, state, first, action, reward, placed_first)
            inputs = map_nested(lambda array: to_device(array, agent.device), nest["inputs"], np.ndarray)
            steps = map_nested(lambda field: field[n_burn_in:], inputs)
            layout, arrays = laid_out(nest["fields"])
            layout |= map_nested(lambda field: field[:-size], steps)
            successors = {f"next_{name}": field for name, field in steps.items()}
            past = Sequences(whole, map_nested(lambda field: field[:n_burn_in], inputs), steps, nest["cuts"])
            yield sample.indices, Microbatch(Source(layout, successors, past), arrays, len(sample.weight))

    def _on_device(self, nest: dict[str, object]) -> Any:
        """Moves all arrays in `nest` to the agent's GPU, if it has one, in a single upload."""
        layout, arrays = laid_out(nest)
        return map_nested(placed(arrays, self._gpu).__getitem__, layout, int)

    def _outputs(self, minibatch: Minibatch) -> tuple[Tensor, Tensor, Tensor]:
        (whole, burn_in_inputs, steps, cuts), burn_in = minibatch.past, self.settings.burn_in
        n, (hidden, previous, first, *_) = len(whole.hidden), whole

        def unrolled(network: QAgent) -> Tensor:
            start = hidden
            if burn_in:
                with torch.no_grad():
                    past = whole._replace(
                        previous=previous[: burn_in * n],
                        first=first[:burn_in],
                        wants_hidden=True,
                        cuts=cuts[0],
                    )
                    start = network(*burn_in_inputs.values(), past)[1]
            past = whole._replace(
                hidden=start, previous=previous[burn_in * n :], first=first[burn_in:], cuts=cuts[1]
            )
            return network(*steps.values(), past)[0]  # type: ignore[no-any-return]

        outputs, successor = unrolled(self.agent), minibatch.source_indices
        return outputs[:-n], outputs.detach()[successor], unrolled(self.target)[successor]
