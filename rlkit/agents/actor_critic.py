"""An agent with a stochastic policy and a value function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rlkit import checks, unused
from rlkit.adapters import EnvSpec, spaces
from rlkit.agents.actions import BOX_DISTRIBUTIONS, CandidateSet, distribution_for
from rlkit.agents.base import Actor
from rlkit.agents.network_agent import NetworkAgent, OwnModule
from rlkit.agents.numpy_agent import NumpyAgent
from rlkit.agents.settings import MemorySettings
from rlkit.buffers import Array, Tree, leaves, to_device
from rlkit.errors import UsageError
from rlkit.models import ActorCriticModel, Input, Past
from rlkit.models.inputs import CandidateInput
from rlkit.system.cuda_graphs import CudaGraphs


@dataclass(frozen=True)
class ActorCriticSettings(MemorySettings):
    """The agent."""

    activation: Literal["tanh", "relu"] = "tanh"
    """Activation of the hidden layers."""
    distribution: Literal["gaussian", "squashed", "beta"] = "gaussian"
    """For Box actions: a clipped Gaussian, the tanh of one, or a Beta."""
    log_std: float = 0.0
    """A Gaussian's first log spread, in units where the bounds are -1 and 1."""
    candidates: str | None = None
    """The key of a list of candidates in the observation, or "observation", to score with shared weights."""
    cuda_graphs: bool = False
    """On CUDA, replay acting and the gradient as graphs. Not with a memory or a module of your own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("distribution", self.distribution, BOX_DISTRIBUTIONS)
        checks.fields(self, lambda name, value: checks.number(name, value, -20, 20), "log_std")
        checks.fields(self, checks.text, "candidates")
        checks.fields(self, checks.flag, "cuda_graphs")
        if self.candidates and self.previous_action:
            raise UsageError(
                "A previous action is a place in a list whose order must not matter. Leave it out."
            )

    def unused(self) -> dict[str, str]:
        own = unused.unless(self.distribution != "beta", "in a Beta. Choose a Gaussian", "log_std")
        return super().unused() | own


class ActorCriticAgent(NetworkAgent):
    """For PPO and A2C. See `NetworkAgent` for the arguments.

    `model` is a module of your own as the whole network. It maps observations to the distribution's
    inputs (logits, or a Gaussian's means) [N, size] and values [N].
    """

    kind = "actor-critic"
    Settings = ActorCriticSettings
    default_hidden = (64, 64)
    settings: ActorCriticSettings
    model: Any

    def __init__(self, spec: EnvSpec, *, model: OwnModule | None = None, **options: Any) -> None:
        if model is not None:
            for name in ("encoder", "hidden", "recurrent", "candidates"):
                if options.get(name) is not None:
                    raise UsageError(
                        f"Your own model is the whole network. Leave out {name}, or pass it as encoder=."
                    )
            self.own_module = "model"
        self._pending = [model]  # in a list, since a module cannot be set before Module.__init__
        super().__init__(spec, **options)
        self._act_graphs = CudaGraphs()

    @property
    def uses_cuda_graphs(self) -> bool:
        # A user's code may branch on its inputs, and a graph would silently keep one branch for ever.
        is_fixed = self._is_built_in() and not self.state_size
        return self.settings.cuda_graphs and self.device.type == "cuda" and is_fixed

    def forward(
        self, observation: Sequence[Tensor], mask: Tensor | None = None, past: Past | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The distribution's inputs [N, size], the values [N] and any hidden state, from raw leaves."""
        with self.autocast():
            if self.own_module == "model":
                (outputs, value), hidden = self.model(self._prepare(observation)), None
            else:
                encoded = self.encode(
                    observation, past, self._candidates.legal(mask) if self._candidates else None
                )
                (outputs, value), hidden = self.model(encoded), encoded.hidden
        return outputs.float(), value.float().reshape(-1), hidden

    def score(
        self, observation: Sequence[Tensor], mask: Tensor | None, action: Any, past: Past | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability of `action`, the entropy and the value, each [N]."""
        outputs, value, _ = self(observation, mask, past)
        return (*self.distribution.score(outputs, mask, action), value)

    def greedy(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> tuple[Any, Any]:
        outputs, _, hidden = self(observation, mask, past)
        return self.distribution.greedy(outputs, mask), hidden

    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        with torch.no_grad():
            action = self.greedy(observation, mask, past)[0]
        return self.score(observation, mask, action, past)

    def unused_settings(self) -> dict[str, str]:
        has_box, has_heads = spaces.boxes(self.spec.action_space), self.own_module != "model"
        return (
            super().unused_settings()
            | unused.unless(has_box, "for discrete actions. Use it for a Box", "distribution", "log_std")
            | unused.unless(has_heads, "with a model of your own. Pass that as encoder=", "activation")
        )

    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        return self.distribution.noise(generator, rows)

    def actor(self) -> Actor:
        sample, device, twin = self.distribution.sample, self.device, self.in_numpy()
        space, needs_mask = self.spec.action_space, self._candidates is not None
        run = self._act_graphs.wrap(self.__call__, self) if self.uses_cuda_graphs else self

        def act(
            observation: Sequence[Array], mask: Array | None, noise: Array | None, state: Array | None = None
        ) -> tuple[Any, Array, Array | None]:
            if twin:
                outputs, hidden = twin.policy(observation), None
            else:
                with torch.no_grad():
                    legal = to_device(mask, device) if needs_mask and mask is not None else None
                    placed = [to_device(leaf, device) for leaf in observation]
                    result, _, after = run(placed, legal, self.past_of(state))
                outputs, hidden = result.numpy(force=True), None if after is None else after.numpy(force=True)
            action = sample(outputs, mask, noise)
            return spaces.tree(space, action) if type(action) is list else action, outputs, hidden

        return act

    def log_prob(self, outputs: Array, mask: Array | None, action: Any) -> Array:
        action = leaves(action) if isinstance(action, Tree) else action
        return self.distribution.score_in_numpy(outputs, mask, action)[0]

    def in_numpy(self) -> NumpyAgent | None:
        """A faster twin that shares the weights, if this is the built-in perceptron in float32 on the CPU."""
        if not (self._is_built_in() and self.is_plain(ActorCriticAgent)):
            return None
        return NumpyAgent(self.inputs, self.features, self.model, self.distribution)

    def _is_built_in(self) -> bool:
        """Whether all the code that `score` runs is rlkit's own."""
        inherited = all(
            getattr(type(self), name) is getattr(ActorCriticAgent, name) for name in ("forward", "score")
        )
        return inherited and not self.own_module and type(self.model) is ActorCriticModel

    def _make_inputs(self) -> list[Input]:
        inputs, name = super()._make_inputs(), self.settings.candidates
        if name and self.own_module:
            raise UsageError("The head for candidates takes the observation itself. Leave out encoder.")
        self._candidates = CandidateSet(self.spec, name) if name else None
        if self._candidates:
            inputs[self._candidates.leaf] = CandidateInput(inputs[self._candidates.leaf].shape)
        return inputs

    def _counted(self, leaf: Input, raw: Array, mask: Array | None) -> Array:
        if not (self._candidates and isinstance(leaf, CandidateInput)):
            return raw
        return raw.reshape(-1, raw.shape[2]) if mask is None else raw[self._candidates.legal(mask)]

    def _build(self) -> None:
        self.distribution = distribution_for(self.spec, self.settings.distribution, self.settings.log_std)
        self.noise_size, size = self.distribution.noise_size, self.distribution.size
        if (model := self._pending.pop()) is None:
            super()._build()
            return
        self.model = self._built(model)
        if (shapes := self._shapes_from(self.model)) not in ([[3, size], [3]], [[3, size], [3, 1]]):
            raise UsageError(
                f"For 3 observations and {self.spec.action_space} the model must give a pair of tensors, "
                f"[3, {size}] for the policy and [3] for the value, but gave {shapes}."
            )

    def _build_heads(self, hidden: Sequence[int]) -> None:
        scored = self._candidates.logits if self._candidates else None
        size = self.distribution.size
        self.model = ActorCriticModel(self.features, size, hidden, self.settings.activation, scored)
