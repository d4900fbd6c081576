"""Recurrent DQN: R2D2 (Kapturowski et al., 2019) without its many machines."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import checks
from rlkit.agents import QAgent
from rlkit.algos.dqn import DQN, DQNSettings
from rlkit.algos.schedules import Linear, Schedule
from rlkit.errors import UsageError
from rlkit.replay import Sample

# In a sequence's priority, the share of its largest error. The rest is the mean.
_SHARE_OF_MAX = 0.9


@dataclass(frozen=True)
class R2D1Settings(DQNSettings):
    """R2D1. A sequence is as long as the horizon. A schedule is a number, or linear:START:END:STEPS."""

    burn_in: int = 16
    """Steps that only refresh the stored state, before each sequence."""
    minibatch_size: int = 512
    """Steps in one gradient step, as whole sequences, and at least one."""
    n_step: int = 3
    """Rewards to sum before bootstrapping."""
    prioritized: bool = True
    """Replay what had a large error more often."""
    target_every: int = 50
    """Gradient steps between copies to the target network."""
    epsilon: Schedule = 0.4
    """The first env's chance of a random legal action."""
    epsilon_spread: float = 7.0
    """Give each env its own, from epsilon down to epsilon ** (1 + this)."""
    value_rescaling: bool = True
    """Learn about the square root of the values, which suits rewards of any size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.count_or_zero, "burn_in")


class R2D1(DQN):
    """`R2D1(QAgent(spec, recurrent="lstm"))` takes any field of `R2D1Settings`."""

    name = "r2d1"
    Settings = R2D1Settings

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, Any]:
        schedules = {"lr": Linear(1e-3, 5e-5, steps)} if steps else {}
        return {"horizon": 32, "agent": {"recurrent": "lstm", "dueling": True}, "algo": schedules}

    def _burn_in(self) -> int | None:
        if not self.agent.state_size:
            raise UsageError(
                'R2D1 needs an agent with a memory, as in QAgent(spec, recurrent="lstm"). Or use DQN.'
            )
        return self.settings.burn_in  # type: ignore[no-any-return]

    def _learn(
        self, sample: Sample, lr: float, generator: np.random.Generator
    ) -> tuple[Tensor, dict[str, Any]]:
        errors, figures = super()._learn(sample, lr, generator)
        counts = self._place(sample.weight > 0).view(-1, len(sample.units))
        errors = errors.abs().view_as(counts) * counts
        mean = errors.sum(0) / counts.sum(0).clamp(min=1)
        return torch.lerp(mean, errors.amax(0), _SHARE_OF_MAX), figures

    def _outputs(self, sample: Sample) -> tuple[Tensor, Any, Tensor, Tensor | None]:
        assert sample.history
        (state, taken), n, burn_in = sample.history, len(sample.units), self.settings.burn_in
        first, cut = sample.seen.first.reshape(-1, n), burn_in * n
        hidden, previous, *_ = whole = self.agent.past_along(state, first, taken.action, taken.reward)
        warm_up, steps = self._inputs(sample.seen, slice(cut)), self._inputs(sample.seen, slice(cut, None))

        def unrolled(network: QAgent) -> Tensor:
            start = hidden
            if burn_in:
                with torch.no_grad():
                    past = whole._replace(previous=previous[:cut], first=first[:burn_in], wants_hidden=True)
                    start = network(*warm_up, past)[1]
            past = whole._replace(hidden=start, previous=previous[cut:], first=first[burn_in:])
            return network(*steps, past)[0]  # type: ignore[no-any-return]

        with self._training_layers():
            outputs, successor = unrolled(self.agent), self._place(sample.successor)
        mask = None if steps[1] is None else steps[1][successor]
        return outputs[:-n], outputs.detach()[successor], unrolled(self.target)[successor], mask
