"""An agent with a stochastic policy and a value function."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlkit import checks, seeding
from rlkit.adapters import EnvSpec, spaces
from rlkit.agents.base import Actor, Agent
from rlkit.agents.numpy_agent import NumpyAgent
from rlkit.buffers import Array, to_device
from rlkit.distributions import Categorical, Distribution, Gaussian
from rlkit.errors import UsageError
from rlkit.models import ActorCriticModel, Input, input_for
from rlkit.models.inputs import IndexInput, NormalizedInput
from rlkit.models.mlp import ACTIVATIONS
from rlkit.system.cuda_graphs import CudaGraphs
from rlkit.system.devices import auto_device, resolve_device
from rlkit.system.resources import torch_threads, usable_cores

OwnModule = nn.Module | Callable[[EnvSpec], nn.Module]

# Below this many weights in its dense layers, a model loses more to threads than it gains.
_SMALL_MODEL = 250_000


@dataclass(frozen=True)
class AgentSettings:
    """The agent."""

    hidden: tuple[int, ...] | None = None
    """Widths of the hidden layers, for policy and value alike. Default: 64 64, or none after a lone CNN."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Activation of the hidden layers."""
    bfloat16: bool = False
    """Run the layers before the outputs in bfloat16. The weights stay float32."""
    cuda_graphs: bool = False
    """On CUDA, replay acting and the gradient as graphs. Not with a module of your own."""
    seed: int | None = None
    """Seed of the first weights. Default: the run's."""

    def __post_init__(self) -> None:
        checks.choice("activation", self.activation, ACTIVATIONS)
        checks.fields(self, checks.seed, "seed")
        checks.fields(self, checks.flag, "bfloat16", "cuda_graphs")
        if self.hidden is not None:
            if not isinstance(self.hidden, list | tuple):
                raise UsageError(f"hidden must be a list of widths, such as (64, 64), not {self.hidden!r}")
            object.__setattr__(
                self, "hidden", tuple(checks.count("each hidden width", n) for n in self.hidden)
            )


class ActorCriticAgent(Agent):
    """Picks its encoders and its distribution from the spaces in `spec`.

    A module of your own fits in either of two places. Give it as it is, or as a function of
    `spec`, which is then called under the agent's seed.

    - `encoder` maps observations to features [N, F], for the built-in policy and value heads.
    - `model` maps observations to logits (or a Gaussian's means) [N, size] and values [N].

    The agent applies the masks itself. It stays in eval mode, because a policy that dropout changes
    between acting and learning would bias PPO's ratio.
    """

    settings: AgentSettings

    @checks.keywords
    def __init__(
        self,
        spec: EnvSpec,
        *,
        hidden: Sequence[int] | None = None,
        activation: Literal["tanh", "relu"] = "tanh",
        encoder: OwnModule | None = None,
        model: OwnModule | None = None,
        device: str | torch.device = "cpu",
        bfloat16: bool = False,
        cuda_graphs: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(spec, EnvSpec):
            raise UsageError(
                f"An agent is built from a sampler's spec, as in Agent(sampler.spec), not {spec!r}"
            )
        if model is not None and (encoder is not None or hidden is not None):
            raise UsageError("A model of your own is the whole network. Leave out encoder and hidden.")
        self.spec, self.seed = spec, seeding.resolve_seed(seed)
        settings = AgentSettings(hidden, activation, bfloat16, cuda_graphs, self.seed)  # type: ignore[arg-type]
        self.own_module = "model" if model is not None else "encoder" if encoder is not None else None
        inputs = [
            input_for(space, channels_last=not self.own_module)
            for space in spaces.leaf_spaces(spec.observation_space)
        ]
        self.inputs: Any = nn.ModuleList(inputs)
        self.distribution = _distribution_for(spec)
        self.noise_size = self.distribution.size
        if hidden is None and model is None:
            only_cnns = encoder is None and all(leaf.is_image for leaf in inputs)
            settings = replace(settings, hidden=() if only_cnns else (64, 64))
        self.settings = settings

        # On one thread, so that the first weights do not depend on the number of cores.
        with seeding.GlobalStreams(self.seed, seeding.Stream.WEIGHTS).active(), torch_threads(1):
            self.encoder = None if encoder is None else _built("encoder", encoder, spec)
            if self.encoder is not None:
                inputs = [Input((self._encoder_width(self.encoder),))]
            self.model: nn.Module = (
                ActorCriticModel(inputs, self.distribution.size, settings.hidden or (), activation)
                if model is None
                else _built("model", model, spec)
            )
            self.eval()
            if model is not None:
                self._check_own_model()

        dense_weights = sum(p.numel() for name, p in self.named_parameters() if not name.endswith(".table"))
        is_large = dense_weights > _SMALL_MODEL or any(leaf.is_image for leaf in self.inputs)
        self.useful_threads = usable_cores() if is_large else 1
        self.device_reason = None
        """Why "auto" chose as it did."""
        if device == "auto":
            device, self.device_reason = auto_device(worth_a_gpu=is_large)
        self.to(resolve_device(device))
        self._act_graphs = CudaGraphs()

    @property
    def uses_cuda_graphs(self) -> bool:
        # A user's code may branch on its inputs, and a graph would silently keep one branch for ever.
        return self.settings.cuda_graphs and self.device.type == "cuda" and self._is_built_in()

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode."""
        return super().train(False)

    def forward(self, observation: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The distribution's inputs [N, size] and the values [N], from the leaves of raw observations."""
        prepared = self._prepare(observation)
        # The cache of cast weights would outlive a gradient step inside a CUDA graph.
        autocast = partial(torch.autocast, observation[0].device.type, torch.bfloat16, cache_enabled=False)
        with autocast() if self.settings.bfloat16 else nullcontext():
            outputs, value = self.model(prepared if self.encoder is None else [self.encoder(prepared)])
        return outputs.float(), value.float().reshape(-1)

    def score(
        self, observation: Sequence[Tensor], mask: Tensor | None, action: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability of `action`, the entropy and the value, each [N]."""
        outputs, value = self(observation)
        return (*self.distribution.score(outputs, mask, action), value)

    def noise(self, generator: np.random.Generator, rows: int) -> Array:
        return self.distribution.noise(generator, rows)

    def actor(self) -> Actor:
        sample, device, twin = self.distribution.sample, self.device, self.in_numpy()

        def forward(*observation: Tensor) -> Tensor:
            return self(observation)[0]  # type: ignore[no-any-return]

        run = self._act_graphs.wrap(forward, self) if self.uses_cuda_graphs else forward

        @torch.no_grad()
        def in_torch(observation: Sequence[Array]) -> Array:
            return run(*(to_device(leaf, device) for leaf in observation)).numpy(force=True)

        policy = twin.policy if twin else in_torch

        def act(observation: Sequence[Array], mask: Array | None, noise: Array | None) -> tuple[Array, Array]:
            outputs = policy(observation)
            return sample(outputs, mask, noise), outputs

        return act

    def log_prob(self, outputs: Array, mask: Array | None, action: Array) -> Array:
        return self.distribution.score_in_numpy(outputs, mask, action)[0]

    def in_numpy(self) -> NumpyAgent | None:
        """A faster twin that shares the weights, if this is the built-in perceptron in float32 on the CPU."""
        model: Any = self.model
        if not self._is_built_in() or self.settings.bfloat16 or model.cnns or not model.offsets.is_cpu:
            return None
        return NumpyAgent(self.inputs, model, self.distribution)

    def observe(self, observation: Sequence[Array], rows: Array) -> None:
        """Add these `rows` of raw observations to the statistics that normalise Box vectors."""
        for leaf, raw in zip(self.inputs, observation, strict=True):
            if isinstance(leaf, NormalizedInput):
                # In pieces, which bounds the float64 copy.
                piece = max(1, 2**20 // max(1, leaf.size))
                for start in range(0, len(rows), piece):
                    leaf.observe(raw[rows[start : start + piece]])

    def _is_built_in(self) -> bool:
        """Whether all the code that `score` runs is rlkit's own."""
        inherited = all(
            getattr(type(self), name) is getattr(ActorCriticAgent, name) for name in ("forward", "score")
        )
        return inherited and not self.own_module and type(self.model) is ActorCriticModel

    def _prepare(self, observation: Sequence[Tensor]) -> Any:
        """A flat list for the built-in model; nested as the space is for a user's module."""
        leaves = [prepare(leaf) for prepare, leaf in zip(self.inputs, observation, strict=True)]
        return spaces.nest(self.spec.observation_space, iter(leaves)) if self.own_module else leaves

    @torch.no_grad()
    def _try(self, module: nn.Module) -> Any:
        """What a user's module makes of three blank observations."""
        if not all(isinstance(value, Tensor) for value in module.state_dict().values()):
            raise UsageError(
                f"The {self.own_module}'s state_dict must hold only tensors, or it cannot be saved."
            )
        blank = [
            torch.zeros(
                (3, *leaf.shape), dtype=torch.int64 if isinstance(leaf, IndexInput) else torch.float32
            )
            for leaf in self.inputs
        ]
        return module.cpu().eval()(spaces.nest(self.spec.observation_space, iter(blank)))

    def _encoder_width(self, encoder: nn.Module) -> int:
        features = self._try(encoder)
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 3:
            raise UsageError(
                f"For 3 observations the encoder must give [3, F], but gave {_shapes(features)}."
            )
        return features.shape[1]

    def _check_own_model(self) -> None:
        shapes, size = _shapes(self._try(self.model)), self.distribution.size
        if shapes not in ([[3, size], [3]], [[3, size], [3, 1]]):
            raise UsageError(
                f"For 3 observations and {self.spec.action_space} the model must give a pair of tensors, "
                f"[3, {size}] for the policy and [3] for the value, but gave {shapes}."
            )


def _distribution_for(spec: EnvSpec) -> Distribution:
    if isinstance(spec.action_space, Box):
        return Gaussian(spec.action_space.low, spec.action_space.high)
    choices = spaces.choices(spec.action_space)
    assert choices is not None
    return Categorical(*choices)


def _built(role: str, module: OwnModule, spec: EnvSpec) -> nn.Module:
    built = module(spec) if callable(module) and not isinstance(module, nn.Module) else module
    if not isinstance(built, nn.Module):
        raise UsageError(
            f"{role} must be an nn.Module, or a function of the spec that makes one, not {built!r}"
        )
    return built


def _shapes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_shapes(part) for part in value]
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
