"""The base of every algorithm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from rlkit import distributed, seeding
from rlkit.agents import NetworkAgent
from rlkit.algos import memory, normalization
from rlkit.algos.action_range import ActionRange
from rlkit.algos.minibatch import Microbatch, Minibatch
from rlkit.algos.objective import LossAndStats, Objective
from rlkit.algos.optimizer import MakeOptimizer, NamedWeights, Optimizer
from rlkit.algos.rollout import Rollout
from rlkit.algos.schedules import Schedule, as_plain, learning_rate
from rlkit.buffers import Batch
from rlkit.capture import Captured
from rlkit.distributions.box import Bounds
from rlkit.errors import NonFiniteError, UsageError
from rlkit.settings import (
    AUTO,
    Count,
    Limit,
    Seed,
    Settings,
)
from rlkit.system.resources import float32_by_default, reuse_freed_memory, torch_threads, usable_cores
from rlkit.user_code import NotesArguments

# A run that has come this far is likely to earn back the seconds that capture takes.
CAPTURE_AFTER_STEPS, CAPTURE_AFTER_UPDATES = 2**15, 2**9
# What default schedules are fitted to if the run's length is not known.
_UNPLANNED_STEPS = 300_000


@dataclass(frozen=True)
class AlgoSettings(Settings):
    section = "algorithm"

    lr: Schedule = 3e-4
    """Adam's learning rate."""
    max_grad_norm: Limit = 0.5
    """Gradients are scaled down to this norm. inf turns that off."""
    compile: bool | None = None
    """Run acting and learning as graphs. Default: after 32,768 steps or 512 gradient steps."""
    seed: Seed = AUTO
    """Seed of the minibatches. Default: the agent's."""
    planned_steps: Count | None = None
    """The run's length, which default schedules are fitted to. The command line gives its --steps."""


class Algo(NotesArguments, ABC):
    """A subclass names its `Agent` and `Settings`, and writes `loss` and `learn`.

    Args:
        optimizer: a function from parameters to a torch optimiser, instead of Adam. Its own learning rate
            stands unless `lr` is given.
        settings: any field of `Settings`.
    """

    name: ClassVar[str] = "algo"
    Settings: ClassVar[type[AlgoSettings]] = AlgoSettings
    Agent: ClassVar[type[NetworkAgent]]
    adam_eps: ClassVar[float] = 1e-8
    takes_tensors: ClassVar[bool] = False
    """Whether `learn` takes a batch that lies on the agent's GPU as it is. Others come as numpy arrays."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "learn" in vars(cls):  # which may have been written for arrays
            cls.takes_tensors = vars(cls).get("takes_tensors", False)

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        """The config of a run of this length, where it differs from the defaults in Python."""
        return {}

    def defaults(self) -> dict[str, object]:
        """For the settings that are left at None. They may depend on `agent` and on the other settings."""
        return {}

    @property
    def planned_steps(self) -> int:
        """The length to fit default schedules to."""
        return self.settings.planned_steps or _UNPLANNED_STEPS

    def __init__(
        self, agent: NetworkAgent, *, optimizer: MakeOptimizer | None = None, **settings: Any
    ) -> None:
        title = type(self).__name__
        if not isinstance(agent, self.Agent):
            raise UsageError(
                f"{title} takes an agent made with {self.Agent.__name__}(spec), not {type(agent).__name__}."
            )
        given = self.Settings.from_keywords(settings, f"{title} setting", also=["optimizer"])
        given.refuse_unused()
        agent.settle()
        if agent.has_convolutions:
            reuse_freed_memory()
        memory.require_room_to_learn(agent, has_target=False)
        distributed.broadcast_module(agent)
        self.agent = agent
        self.settings = replace(
            given, seed=distributed.broadcast(agent.seed if given.seed is None else given.seed)
        )
        chosen: dict[str, Any] = {
            name: value for name, value in self.defaults().items() if getattr(given, name) is None
        }
        self.settings, self._left_open = replace(self.settings, **chosen), set(chosen)
        normalization.prepare(agent, getattr(self.settings, "normalize_observations", False))
        bounds = [layer for layer in agent.modules() if isinstance(layer, Bounds)]
        self._action_range = ActionRange(agent, bounds[0]) if bounds else None
        self.steps = 0
        """The env steps learned from, which is the clock of the schedules."""
        self.updates = 0
        """The gradient steps taken."""
        self.make_optimizer, self._cores = optimizer, usable_cores()
        self.objectives: dict[str, Objective] = {}
        """By the name of the method that gives the loss."""
        self._add_objectives()
        if optimizer and settings.get("lr") is None:
            self._left_open.discard("lr")
            self.settings = replace(self.settings, lr=next(iter(self.objectives.values())).optimizer.own_lr)
        self._capture_chosen_for: tuple[bool, torch.device] | None = None
        self._choose_capture()

    def loss(self, minibatch: Minibatch) -> LossAndStats:
        """A scalar to descend, and a dict of scalars whose means reach the log. Plain torch."""
        raise NotImplementedError(f"{type(self).__name__} has no method loss(minibatch).")

    @abstractmethod
    def learn(self, batch: Batch) -> dict[str, float]:
        """Take the gradient steps for a batch. May give figures for the log, beside those of the loss."""

    def explore(self) -> dict[str, float]:
        """Tell the agent how to explore from `steps` on, which reaches any sampler with its weights."""
        return {}

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch, and give figures for the log."""
        if not self._stays_on_device(batch):
            batch = batch.numpy()
        steps_by_rank = distributed.all_gather(batch.steps)
        self._batch_steps, self._is_batch_empty = sum(steps_by_rank), not all(steps_by_rank)
        self.lr = learning_rate(self.settings.lr, self._clock())
        with self._learning(batch):
            own = self._learn_in_range(batch)
        for network in self._networks() if self._layers else ():
            distributed.broadcast_module(network)  # each rank's batch norm has seen other minibatches
        for objective in self.objectives.values():
            own = objective.means() | own
        stats = checked_stats(own, self.steps)
        self.steps += self._batch_steps
        self._choose_capture()
        return stats | self.explore() | {"lr": self.lr}

    def gradient_step(self, minibatch: Sequence[Microbatch]) -> None:
        """Descend `loss` on one of a `Rollout`'s minibatches."""
        objective = self.objectives["loss"]
        with self.training_layers():
            objective.backward(minibatch)
        objective.step(self.lr)
        self.updates += 1

    def generator(self) -> np.random.Generator:
        """For this update's draws. It follows from the seed and the step count, so it needs no saving."""
        return seeding.generator(self.settings.seed, seeding.Stream.MINIBATCHES, self.steps)

    def training_layers(self) -> AbstractContextManager[None]:
        """In this block the user's dropout is on and their batch norm learns."""
        if not self.agent.has_users_layers:
            return nullcontext()
        return self.agent.training_layers(
            hash((self.settings.seed, distributed.rank(), self.updates)), self._layers
        )

    def state_dict(self) -> dict[str, Any]:
        """All that it has gathered beside the agent's weights: numbers, arrays and tensors, nested."""
        objectives = self.objectives.items()
        return {
            "steps": self.steps,
            "updates": self.updates,
            "seed": self.settings.seed,
            "settings": {name: as_plain(getattr(self.settings, name)) for name in self.defaults()},
            "optimizers": {name: each.optimizer.state_dict() for name, each in objectives},
            "capture": {name: each.state_dict() for name, each in self._captures().items()},
            "action_range": self._action_range and self._action_range.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Settings that were left to `defaults` take the values that the run was trained with."""
        kept = {name: value for name, value in state["settings"].items() if name in self._left_open}
        self.settings = replace(self.settings, seed=state["seed"], **kept)
        self._follow_settings()
        for name, objective in self.objectives.items():
            objective.optimizer.load_state_dict(state["optimizers"][name])
        for name, captured in self._captures().items():
            if name in state["capture"]:
                captured.load_state_dict(state["capture"][name])
        if self._action_range and state["action_range"]:
            self._action_range.load_state_dict(state["action_range"])
        self.steps, self.updates = state["steps"], state["updates"]
        self._choose_capture()

    def _networks(self) -> list[NetworkAgent]:
        return [self.agent]

    def _follow_settings(self) -> None:
        """Bring whatever was built from the settings in line with them."""

    def _start_again(self) -> None:
        """Forget the steps so far."""

    def _acts_at_random(self) -> bool:
        return False

    def _learn_in_range(self, batch: Batch) -> dict[str, float]:
        """`learn`, unless the batch shows that the actions' bounds are far too loose."""
        if not self._batch_steps:
            return self.learn(batch) or {}
        scope = self._action_range if getattr(self.settings, "scale_actions", False) else None
        if scope and not self.steps:
            scope.start_from(self.agent)  # which may have been given weights since the algo was made
        if scope and scope.rejects(batch):
            self._start_again()
            normalization.forget(self.agent)
            return scope.figures()
        if not self.updates:
            normalization.begin(self.agent, batch)
        self.agent.is_untrained = False
        stats = self.learn(batch) or {}
        if scope and not self._acts_at_random():
            scope.follow_policy(batch)
        return stats | scope.figures() if scope else stats

    def _stays_on_device(self, batch: Batch) -> bool:
        """On the CPU numpy is quicker, and several ranks exchange their figures through the host."""
        device: Any = batch.valid.device
        return (
            self.takes_tensors
            and device == self.agent.device
            and device.type != "cpu"
            and distributed.world_size() == 1
        )

    def _captures(self) -> dict[str, Captured]:
        found = {name: objective.captured for name, objective in self.objectives.items()}
        found |= {name: part.captured for name, part in vars(self).items() if isinstance(part, Rollout)}
        return found | {"acting": self.agent.acting}

    def _add_objectives(self) -> None:
        self._add_objective("loss", self.agent.named_parameters)

    def _add_objective(self, method: str, weights: NamedWeights) -> None:
        optimizer = Optimizer(weights, self.settings.max_grad_norm, self.adam_eps, self.make_optimizer)
        self.objectives[method] = Objective(f"{type(self).__name__}.{method}", self.agent, optimizer)

    def _clock(self) -> int:
        """The step count that this update's schedules go by."""
        return self.steps

    def _choose_capture(self) -> None:
        """By counts alone, so that a seed or a resumed run switches at the same update."""
        is_due = self.steps >= CAPTURE_AFTER_STEPS or self.updates >= CAPTURE_AFTER_UPDATES
        wanted = is_due if self.settings.compile is None else self.settings.compile
        if (key := (wanted, self.agent.device)) != self._capture_chosen_for:
            self._capture_chosen_for, self.agent.is_captured = key, wanted and self.agent.gains_from_capture

    @contextmanager
    def _learning(self, batch: Batch) -> Iterator[None]:
        """Takes only the cores that sampling leaves. numpy keeps quiet, as any NaN is reported later."""
        agent, free = self.agent, batch.free_cores or self._cores
        self._layers = agent.layers_that_train()
        with torch_threads(min(agent.useful_threads, free)), float32_by_default(), np.errstate(all="ignore"):
            for method, objective in self.objectives.items():
                objective.begin(getattr(self, method), min(agent.settings.threads or free, free))
            yield


def checked_stats(own: Mapping[str, float], steps: int) -> dict[str, float]:
    """The means over the ranks, which must be finite."""
    every = distributed.all_gather(own)
    found = {name: [each[name] for each in every if name in each] for name in own}
    stats = {name: sum(values) / len(values) for name, values in found.items()}
    if broken := [name for name, value in stats.items() if not math.isfinite(value)]:
        raise NonFiniteError(
            f"NaN or infinite {', '.join(broken)} in the update after step {steps}. "
            "No such gradient has reached the weights. Check the model, the rewards' size and lr."
        )
    return stats
