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
from rlkit.algos.schedules import Function, Schedule, as_plain, is_function_text, learning_rate
from rlkit.buffers import Batch
from rlkit.capture import Captured
from rlkit.errors import NonFiniteError, UsageError
from rlkit.settings import AUTO, Count, Limit, NonNegative, Seed, Settings
from rlkit.system.resources import float32_by_default, reuse_freed_memory, torch_threads, usable_cores
from rlkit.user_code import NotesArguments

# A run that gets this far is likely to earn back the seconds that graph capture costs.
CAPTURE_AFTER_STEPS, CAPTURE_AFTER_UPDATES = 2**15, 2**9
# The run length that default schedules assume when the real one is unknown.
_UNPLANNED_STEPS = 300_000


@dataclass(frozen=True)
class AlgoSettings(Settings):
    """The settings of every algorithm. Extend it with a frozen dataclass to declare those of your own."""

    section = "algorithm"

    lr: Schedule = 3e-4
    """Adam's learning rate."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW. It spares log_std and SAC's temperature."""
    max_grad_norm: Limit = 0.5
    """Gradients are scaled down to this norm. inf turns that off."""
    compile: bool | None = None
    """Run acting and learning as graphs. Default: after 32,768 steps or 512 gradient steps."""
    seed: Seed = AUTO
    """Seed of the minibatches. Default: the agent's."""
    planned_steps: Count | None = None
    """The run's length, which default schedules are fitted to. The command line gives its --steps."""


class Algo(NotesArguments, ABC):
    """The base class of algorithms. A subclass sets `Agent` and `Settings`, and defines `loss` and `learn`.

    Args:
        optimizer: a function from parameters to a torch optimiser, to use instead of Adam. The optimiser's
            learning rate is kept unless `lr` is given.
        settings: any field of `Settings`.
    """

    name: ClassVar[str] = "algo"
    Settings: ClassVar[type[AlgoSettings]] = AlgoSettings
    Agent: ClassVar[type[NetworkAgent]]
    adam_eps: ClassVar[float] = 1e-8
    takes_tensors: ClassVar[bool] = False
    """Whether `learn` accepts a batch of tensors on the agent's GPU. All other batches arrive as arrays."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "learn" in vars(cls):  # an override may have been written for arrays only
            cls.takes_tensors = vars(cls).get("takes_tensors", False)

    @staticmethod
    def run_defaults(steps: int | None) -> dict[str, object]:
        """Returns the config values for a run of this length that differ from the Python API's defaults."""
        return {}

    def defaults(self) -> dict[str, object]:
        """Returns values for the settings left at None. They may depend on `agent` and on other settings."""
        return {}

    @property
    def planned_steps(self) -> int:
        """The run length that default schedules are fitted to."""
        return self.settings.planned_steps or _UNPLANNED_STEPS

    def __init__(
        self, agent: NetworkAgent, *, optimizer: MakeOptimizer | None = None, **settings: object
    ) -> None:
        title = type(self).__name__
        if not isinstance(agent, self.Agent):
            raise UsageError(
                f"{title} takes an agent made with {self.Agent.__name__}(spec), not {type(agent).__name__}."
            )
        requested = self.Settings.from_keywords(settings, f"{title} setting", also=["optimizer"])
        requested.refuse_unused()
        agent.settle()
        if agent.has_convolutions:
            reuse_freed_memory()
        memory.require_room_to_learn(agent, has_target=False)
        distributed.broadcast_module(agent)
        self.agent = agent
        self.settings = replace(
            requested, seed=distributed.broadcast(agent.seed if requested.seed is None else requested.seed)
        )
        defaults: dict[str, Any] = {
            name: value for name, value in self.defaults().items() if getattr(requested, name) is None
        }
        self.settings, self._defaulted = replace(self.settings, **defaults), set(defaults)
        for schedule in self.settings.as_dict().values():
            if isinstance(schedule, Function):
                schedule.check()
        normalization.prepare(agent, getattr(self.settings, "normalize_observations", False))
        self._action_range = ActionRange.of(agent)
        self.steps = 0
        """The env steps learned from. Inside `learn`, it does not yet include that batch."""
        self.updates = 0
        """The number of gradient steps taken."""
        self._batch_steps, self._is_batch_empty = 0, False
        self.make_optimizer, self._cores = optimizer, usable_cores()
        self.objectives: dict[str, Objective] = {}
        """One objective per loss, keyed by the name of the loss method."""
        self._add_objectives()
        if optimizer and settings.get("lr") is None:
            self._defaulted.discard("lr")
            self.settings = replace(self.settings, lr=next(iter(self.objectives.values())).optimizer.own_lr)
        self._capture_chosen_for: tuple[bool, torch.device] | None = None
        self._choose_capture()

    def loss(self, minibatch: Minibatch) -> LossAndStats:
        """Returns the scalar to minimise, and a dict of statistics whose means are logged."""
        raise NotImplementedError(f"{type(self).__name__} has no method loss(minibatch).")

    @abstractmethod
    def learn(self, batch: Batch) -> dict[str, float]:
        """Takes the gradient steps for a batch. May return statistics to log besides those of the loss."""

    def explore(self) -> dict[str, float]:
        """Sets the agent's exploration for the current `steps`. May return statistics to log."""
        return {}

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a batch, and returns statistics to log."""
        if not self._stays_on_device(batch):
            batch = batch.numpy()
        steps_by_rank = distributed.all_gather(batch.steps)
        self._batch_steps, self._is_batch_empty = sum(steps_by_rank), not all(steps_by_rank)
        self.lr = learning_rate(self.settings.lr, self._clock())
        with self._learning(batch):
            local_stats = self._learn_in_range(batch)
        self.note_value_units()
        for network in self._networks() if self._layers else ():
            distributed.broadcast_module(network)  # each rank's batch norm has seen other minibatches
        for objective in self.objectives.values():
            local_stats = objective.means() | local_stats
        stats = checked_stats(local_stats, self.steps)
        self.steps += self._batch_steps
        self._choose_capture()
        return stats | (self.explore() or {}) | {"lr": self.lr}

    def gradient_step(self, minibatch: Sequence[Microbatch]) -> None:
        """Takes one gradient step on `loss`, with a minibatch from `Rollout.minibatches`."""
        objective = self.objectives["loss"]
        with self.training_layers():
            objective.backward(minibatch)
        objective.step(self.lr)
        self.updates += 1

    def note_value_units(self) -> None:
        """Tells the agent the units of its values, for `Policy.values`. Override it if you scale rewards."""
        self.agent.set_value_units(1.0)

    def generator(self) -> np.random.Generator:
        """Returns this update's generator. It depends only on the seed and `steps`, so it is not saved."""
        return seeding.generator(self.settings.seed, seeding.Stream.MINIBATCHES, self.steps)

    def training_layers(self) -> AbstractContextManager[None]:
        """Returns a context in which the user's dropout and batch norm layers are in training mode."""
        if not self.agent.has_users_layers:
            return nullcontext()
        return self.agent.training_layers(
            hash((self.settings.seed, distributed.rank(), self.updates)), self._layers
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the training state, except the agent's weights, as nested numbers, arrays and tensors."""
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
        restored = {name: value for name, value in state["settings"].items() if name in self._defaulted}
        # A checkpoint never gets to name code to run.
        for name in [name for name, value in restored.items() if is_function_text(value)]:
            if (text := restored.pop(name)) != as_plain(getattr(self.settings, name)):
                raise UsageError(
                    f"This run's {name} was a Python function ({text}). Give {name}= again to resume it."
                )
        self.settings = replace(self.settings, seed=state["seed"], **restored)
        self._apply_settings()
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

    def _apply_settings(self) -> None:
        """Updates whatever was built from the settings, after they have changed."""

    def _reset_experience(self) -> None:
        """Discards what was gathered from the steps so far, after the action range has changed."""

    def _acts_at_random(self) -> bool:
        return False

    def _learn_in_range(self, batch: Batch) -> dict[str, float]:
        """Calls `learn`, unless the search for the action range rejects the batch."""
        if not self._batch_steps:
            return self.learn(batch) or {}
        action_range = self._action_range if getattr(self.settings, "scale_actions", False) else None
        if action_range and not self.steps:
            action_range.start_from(self.agent)  # weights may have been loaded since __init__
        if action_range and action_range.rejects(batch):
            self._reset_experience()
            normalization.forget(self.agent)
            return action_range.figures()
        if not self.updates:
            normalization.begin(self.agent, batch)
        self.agent.is_untrained = False
        stats = self.learn(batch) or {}
        if action_range and not self._acts_at_random():
            action_range.follow_policy(batch)
        return stats | action_range.figures() if action_range else stats

    def _stays_on_device(self, batch: Batch) -> bool:
        """Only on a GPU with one rank: numpy is faster on the CPU, and ranks communicate through the host."""
        device: Any = batch.valid.device
        return (
            self.takes_tensors
            and device == self.agent.device
            and device.type != "cpu"
            and distributed.world_size() == 1
        )

    def _captures(self) -> dict[str, Captured]:
        captures = {name: objective.captured for name, objective in self.objectives.items()}
        captures |= {name: part.captured for name, part in vars(self).items() if isinstance(part, Rollout)}
        return captures | {"acting": self.agent.acting}

    def _add_objectives(self) -> None:
        self._add_objective("loss", self.agent.named_parameters)

    def _add_objective(self, method: str, weights: NamedWeights) -> None:
        settings = self.settings
        optimizer = Optimizer(
            weights, settings.max_grad_norm, self.adam_eps, self.make_optimizer, settings.weight_decay
        )
        self.objectives[method] = Objective(f"{type(self).__name__}.{method}", self.agent, optimizer)

    def _clock(self) -> int:
        """Returns the step count at which this update evaluates its schedules."""
        return self.steps

    def _choose_capture(self) -> None:
        """Decides by counts alone, so that a repeated or resumed run starts capture at the same update."""
        is_due = self.steps >= CAPTURE_AFTER_STEPS or self.updates >= CAPTURE_AFTER_UPDATES
        enabled = is_due if self.settings.compile is None else self.settings.compile
        if (key := (enabled, self.agent.device)) != self._capture_chosen_for:
            self._capture_chosen_for, self.agent.is_captured = key, enabled and self.agent.gains_from_capture

    @contextmanager
    def _learning(self, batch: Batch) -> Iterator[None]:
        """Uses only the cores that sampling leaves free. Silences numpy, because NaNs are reported later."""
        agent, free = self.agent, batch.free_cores or self._cores
        self._layers = agent.layers_that_train()
        with torch_threads(min(agent.useful_threads, free)), float32_by_default(), np.errstate(all="ignore"):
            for method, objective in self.objectives.items():
                objective.begin(getattr(self, method), min(agent.settings.threads or free, free))
            yield


def checked_stats(local_stats: Mapping[str, float], steps: int) -> dict[str, float]:
    """Returns each statistic's mean over the ranks. Raises `NonFiniteError` if any is not finite."""
    stats_by_rank = distributed.all_gather(local_stats)
    values_by_name = {name: [each[name] for each in stats_by_rank if name in each] for name in local_stats}
    stats = {name: sum(values) / len(values) for name, values in values_by_name.items()}
    if broken := [name for name, value in stats.items() if not math.isfinite(value)]:
        raise NonFiniteError(
            f"NaN or infinite {', '.join(broken)} in the update after step {steps}. "
            "No such gradient has reached the weights. Check the model, the rewards' size and lr."
        )
    return stats
