"""The base class of the built-in agents: inputs, features, recurrent memory, device and user modules."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces
from rlkit.adapters.mask_forms import part_sizes
from rlkit.adapters.sizes import Pick, Sizes
from rlkit.adapters.spec import OBSERVATION
from rlkit.agents.acting import actor_of
from rlkit.agents.base import ActFunction, Agent
from rlkit.agents.own_modules import ModuleProbe, OwnModule, built, in_float32
from rlkit.agents.settings import MemorySettings, NetworkSettings
from rlkit.buffers import Array, leaves, to_device
from rlkit.buffers.arrays import namespace
from rlkit.buffers.tree import tensors_in
from rlkit.capture import map_nested
from rlkit.errors import UsageError
from rlkit.models import Encoded, Features, Input, Memory, Past, input_for, user_modules
from rlkit.models.inputs import CandidateInput, SetInput
from rlkit.models.layers import require_room_for
from rlkit.models.recurrent import PreviousStep
from rlkit.models.sets import SetLayers
from rlkit.settings import unused_unless
from rlkit.system.devices import auto_device, resolve_device
from rlkit.system.resources import float32_by_default, torch_threads, usable_cores
from rlkit.user_code import NotesArguments

# Below this many weights in its dense layers, a model loses more to threads than it gains.
_SMALL_MODEL = 250_000
_MAX_CAPTURED_WEIGHTS = 2**22
_GAME_HIDDEN = 128, 128
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class ValueUnits(NamedTuple):
    """How the values that an agent has learned relate to the env's returns."""

    scale: float
    """What the rewards were divided by."""
    is_rescaled: bool
    """Whether it learned about the square root of the values, as with DQN's `value_rescaling`."""


class NetworkAgent(NotesArguments, Agent):
    """An agent whose encoders follow from the spaces in `spec`. Takes any field of `Settings` as a keyword.

    `encoder` is your own module that maps observations to features [N, F]. Pass the module, or a function of
    `spec` that builds it. The function is called under the agent's seed.

    The agent applies the action masks itself. It stays in eval mode, except inside `training_layers`.
    """

    kind: ClassVar[str]
    """The name of this kind of agent in checkpoints."""
    Settings: ClassVar[type[NetworkSettings]]
    default_hidden: ClassVar[tuple[int, ...]]
    own_module: str | None = None
    """The keyword ("encoder" or "model") through which the user passed a module, if any."""
    is_untrained = True
    """True until the agent learns or loads weights."""
    features: Features
    value_scale: Tensor
    values_are_rescaled = False
    _has_value_units = False

    def __init__(
        self,
        spec: EnvSpec,
        *,
        encoder: OwnModule | None = None,
        device: str | torch.device = "cpu",
        **settings: object,
    ) -> None:
        super().__init__()
        if not isinstance(spec, EnvSpec):
            raise UsageError(
                f"An agent is built from a sampler's spec, as in Agent(sampler.spec), not {spec!r}"
            )
        requested = self.Settings.from_keywords(settings, also=("encoder", "device"))
        self.spec, self.seed = spec, seeding.resolve_seed(requested.seed)
        self.settings = replace(requested, seed=self.seed)
        if isinstance(settings.get("activation"), type) and "activation" in self.arguments:
            self.arguments["activation"] = repr(requested.activation)  # a checkpoint can hold only the name
        # A buffer, so that an algo can set it without waiting for a GPU. Checkpoints keep it in their meta.
        self.register_buffer("value_scale", torch.ones((), dtype=torch.float32), persistent=False)
        self.own_module = self.own_module or (None if encoder is None else "encoder")
        self._nesting = spaces.nest(spec.observation_space, itertools.count())
        self._policy_leaves, self._critic_leaves = self._split_leaves()
        require_room_for({"the outputs": sum(part_sizes(spec.action_space))})
        # On one thread, so that the initial weights do not depend on the number of cores.
        streams = seeding.GlobalStreams(self.seed, seeding.Stream.WEIGHTS)
        with streams.active(), torch_threads(1), float32_by_default():
            self.inputs: Any = nn.ModuleList(self._make_inputs())
            self.settings.refuse_unused(self.unused_settings())
            self.encoder = None if encoder is None else self._built(encoder)
            self._build()
            self._are_caps_free = (
                not self.own_module or self._probe(self.get_submodule(self.own_module)).takes_any_cap()
            )
        self.eval()
        self.useful_threads = self.settings.threads or (usable_cores() if self.is_large else 1)
        self.place(device)

    def _split_leaves(self) -> tuple[list[int], list[int]]:
        """Returns the indices of the observation leaves that the policy sees, and of the critic-only ones."""
        if self.spec.has_state:
            raise UsageError("critic_state is for PPO and A2C, whose value function is apart. Leave it out.")
        return list(range(len(list(spaces.leaf_spaces(self.spec.observation_space))))), []

    def place(self, device: str | torch.device) -> None:
        """Like `to`, but also accepts "auto", and raises if the device is not available."""
        self.device_reason = None
        """The reason for the device that "auto" chose."""
        if device == "auto":
            device, self.device_reason = auto_device(worth_a_gpu=self.is_large)
        self.to(resolve_device(device))

    def _load_from_state_dict(self, *args: object, **options: object) -> None:
        self.is_untrained = False
        super()._load_from_state_dict(*args, **options)

    def settle(self) -> None:
        """Puts layers that a subclass added after `__init__` in eval mode, in float32 and on the device."""
        self.eval().to(self.device)
        in_float32(self)
        for name, layer in self.named_modules():
            if isinstance(layer, _BATCH_NORMS) and not layer.track_running_stats:
                raise UsageError(
                    f"The batch norm {name} keeps no statistics, so an action would depend on the other "
                    "observations in its batch. Leave out track_running_stats=False, or use LayerNorm."
                )

    def unused_settings(self) -> dict[str, str]:
        """Returns the settings that have no effect on this agent, each with the reason."""
        built_in = [self.inputs[i] for i in self._critic_leaves] if self.own_module else self.inputs
        has_cnn = any(leaf.is_image for leaf in built_in)
        reason = "with a module of your own" if self.own_module else "without an image of 36 x 36 or more"
        unused = unused_unless(has_cnn, f"{reason}. Use it for images and the built-in encoder", "cnn")
        has_grid = any(leaf.is_grid for leaf in built_in)
        unused |= unused_unless(
            has_grid, "without a grid for the built-in encoder. Use it for one", "grid_cnn"
        )
        has_set = any(isinstance(leaf, CandidateInput | SetInput) for leaf in built_in)
        reason = "without candidates, a Sequence or a Graph for the built-in encoder. Use it for those"
        unused |= unused_unless(has_set, reason, "attention", "embedding_size")
        has_graph = any(isinstance(leaf, SetInput) and leaf.holds_edges for leaf in built_in)
        reason = "without a Graph for the built-in encoder. Use it for one"
        unused |= unused_unless(has_graph, reason, "message_passing")
        return self.settings.unused() | unused  # type: ignore[no-any-return]

    @property
    def is_large(self) -> bool:
        dense_weights = sum(p.numel() for name, p in self.named_parameters() if not name.endswith(".table"))
        return dense_weights > _SMALL_MODEL or any(leaf.is_image for leaf in self.inputs)

    @abstractmethod
    def _build_heads(self, hidden: Sequence[int]) -> None: ...

    @abstractmethod
    def act(
        self, observation: Sequence[Tensor], mask: Tensor | None, noise: Tensor | None, past: Past | None
    ) -> tuple[Any, Tensor, Tensor | None]:
        """Returns the actions, the outputs [N, size] that they were chosen from, and any hidden state.

        The actions are a list if they have several leaves. Without `noise` they are greedy.
        """

    def estimate_value(self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None) -> Tensor:
        """Returns each observation's value [N], in the units that it was learned in."""
        raise NotImplementedError(f"{type(self).__name__} has no method estimate_value.")

    @property
    def value_units(self) -> ValueUnits | None:
        """None if the weights were fitted or loaded by something that did not say what the units are."""
        is_known = self.is_untrained or self._has_value_units
        return ValueUnits(float(self.value_scale), self.values_are_rescaled) if is_known else None

    def set_value_units(self, scale: float | Tensor | None, is_rescaled: bool = False) -> None:
        """Takes the fields of `ValueUnits`, or None if unknown. An algo calls this after each update."""
        self.value_scale.fill_(1.0 if scale is None else scale)
        self.values_are_rescaled, self._has_value_units = is_rescaled, scale is not None

    @property
    def value_widths(self) -> Sequence[int]:
        """The widths of the value head's hidden layers."""
        widths: Sequence[int] | None = self.settings.value_hidden
        return self.settings.hidden if widths is None else widths

    def __call__(self, observation: object, *args: object, **options: object) -> Any:
        """Also accepts observations nested like their space. `forward` receives the list of leaves."""
        return super().__call__(_as_leaves(observation), *args, **options)

    def actor(self, capture: bool = False, quiet: bool = False) -> ActFunction:
        return actor_of(self, capture, quiet)

    def for_policy(self, observation: Sequence[Any]) -> list[Any]:
        """Returns all leaves, with None for the critic-only ones. Accepts all leaves or only the policy's."""
        if not self._critic_leaves:
            return list(observation)
        if len(observation) == len(self.inputs):
            observation = [observation[i] for i in self._policy_leaves]
        by_index = dict(zip(self._policy_leaves, observation, strict=True))
        return [by_index.get(i) for i in range(len(self.inputs))]

    @property
    def captures_learning(self) -> bool:
        """False for recurrent agents: sequences are split at episode starts, so their shapes vary."""
        return self.is_captured and not self.state_size

    @property
    def gains_from_capture(self) -> bool:
        """On a CPU, convolutions and very large layers are compute-bound, so eager torch is just as fast."""
        if self.device.type != "cpu":
            return self.device.type == "cuda"
        is_light = sum(p.numel() for p in self.parameters()) <= _MAX_CAPTURED_WEIGHTS
        return is_light and not (self.settings.bfloat16 or any(leaf.is_image for leaf in self.inputs))

    @abstractmethod
    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        """Runs the forward passes of a gradient step, so that `probes` can measure them."""

    def train(self, mode: bool = True) -> Self:
        """Keeps the agent in eval mode, whatever `mode` is. See `training_layers`."""
        user_modules.note_modes(self)
        user_modules.keep_rnns_learning(super().train(False))
        return self

    @property
    def has_convolutions(self) -> bool:
        return any(isinstance(layer, nn.Conv2d) for layer in self.modules())

    @property
    def has_users_layers(self) -> bool:
        return bool(self.own_module) or not type(self).__module__.startswith("rlkit.")

    def layers_that_train(self) -> list[nn.Module]:
        return user_modules.layers_that_train(self) if self.has_users_layers else []

    def training_layers(
        self, seed: int, layers: Sequence[nn.Module] | None = None
    ) -> AbstractContextManager[None]:
        """Returns a context in which the user's dropout (seeded by `seed`) and batch norm are training."""
        return user_modules.training(
            self.layers_that_train() if layers is None else layers, seed, self.device
        )

    @property
    def memory(self) -> Memory:
        assert self.features.memory is not None
        return self.features.memory

    def autocast(self) -> AbstractContextManager[object]:
        # The cache of cast weights would outlive a gradient step inside a CUDA graph.
        if self.settings.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        return nullcontext()

    def encode(
        self, observation: Sequence[Tensor], past: Past | None = None, legal: Tensor | None = None
    ) -> Encoded:
        """Returns the features for the leaves of raw observations."""
        if self.state_size and past is None:
            raise UsageError(
                "A recurrent agent needs its state. Act with rlkit.Policy(agent), which keeps it."
            )
        prepared = self._prepare(observation)
        return self.features.forward(
            prepared if self.encoder is None else [self.encoder(prepared)], legal, past
        )

    def past_of(self, state: Tensor | Array | None) -> Past | None:
        """Returns the `Past` for a single step from `state`."""
        if state is None:
            return None
        state = state if isinstance(state, Tensor) else to_device(state, self.device)
        return Past(state[:, : self.memory.hidden_size], state[:, self.memory.hidden_size :])

    def next_state(self, hidden: Any, action: Any, reward: Any) -> Any:
        parts = action if type(action) is list else leaves(action)
        return namespace(hidden).concatenate([hidden, self.memory.previous.pack(parts, reward)], 1)

    def values_to_observe(self, leaf: Input, raw: Array, mask: Array | None) -> Array:
        """Returns the part of these raw observations that is added to the normaliser's statistics."""
        return leaf.features_in(raw) if isinstance(leaf, SetInput) else raw

    @property
    def pick(self) -> Pick | None:
        """The candidates that are scored with shared weights, if any."""
        return None

    def sizes(self, spec: EnvSpec | None = None) -> Sizes:
        """Returns the sizes that the weights do not depend on, in the agent's own spec or in `spec`."""
        return Sizes(spec or self.spec, self.pick, self._are_caps_free)

    def misfit(self, spec: EnvSpec) -> str | None:
        """Like `EnvSpec.difference`, but allows any size that the weights do not depend on."""
        sizes = self.sizes()
        return sizes.spec_at(sizes.of_spec(spec)).difference(spec)

    def resize(self, sizes: tuple[int, ...]) -> None:
        """Makes the agent take sets and lists of these sizes, in the order of `sizes().free`."""
        self.spec = self.sizes().spec_at(sizes)
        for leaf, space in zip(self.inputs, spaces.leaf_spaces(self.spec.observation_space), strict=True):
            leaf.resize(space.shape)

    def resized(self, sizes: tuple[int, ...]) -> Self:
        """Like `resize`, but returns a new agent that shares this one's weights."""
        shared: dict[int, Any] = {id(each): each for each in (*self.parameters(), *self.buffers())}
        agent = copy.deepcopy(self, shared)
        agent.resize(sizes)
        return agent

    def _make_inputs(self) -> list[Input]:
        leaf_spaces = spaces.leaf_spaces(self.spec.observation_space)
        return [input_for(space, is_built_in=not self.own_module) for space in leaf_spaces]

    def _build(self) -> None:
        inputs = [self.inputs[i] for i in self._policy_leaves]
        if self.encoder is not None:
            inputs = [Input((self._probe(self.encoder).encoder_width(),))]
        recurrent = isinstance(self.settings, MemorySettings) and self.settings.recurrent
        if self.settings.hidden is None:
            only_cnns = all(leaf.is_image for leaf in inputs) and self._may_lack_hidden_layers()
            widths = (
                max(self.default_hidden, _GAME_HIDDEN) if self.spec.is_turn_based else self.default_hidden
            )
            self.settings = replace(self.settings, hidden=() if only_cnns else widths)
        self.features = self._features_of(
            inputs, self._make_memory if recurrent else None, self._picked_input()
        )
        self.state_size = self.memory.hidden_size + self.memory.previous.size if recurrent else 0
        self._build_heads(self.settings.hidden)

    def _features_of(
        self,
        inputs: Sequence[Input],
        memory: Callable[[int, list[int]], Memory] | None = None,
        picked: int | None = None,
    ) -> Features:
        settings = self.settings
        set_layers = SetLayers(settings.embedding_size, settings.attention, settings.message_passing)
        return Features(inputs, settings.cnn, settings.grid_cnn, memory, set_layers, picked)

    def _picked_input(self) -> int | None:
        """Returns the position of the candidates among the policy's inputs."""
        return None

    def _may_lack_hidden_layers(self) -> bool:
        return True

    def _make_memory(self, n_dense: int, categories: list[int]) -> Memory:
        settings, values = self.settings, list[range | None]()
        for leaf in spaces.leaf_spaces(self.spec.action_space) if settings.previous_action else ():
            if choices := spaces.choices(leaf):
                sizes, starts = (np.ravel(part).tolist() for part in choices)
                values += [range(start, start + size) for size, start in zip(sizes, starts, strict=True)]
            else:
                values += [None] * int(np.prod(leaf.shape or ()))
        if settings.previous_reward and self.spec.normalizes_rewards:
            raise UsageError(
                "previous_reward would feed the policy rewards that a wrapper scales by statistics which "
                "are not saved. Remove NormalizeReward or VecNormalize, or leave out previous_reward."
            )
        previous = PreviousStep(values, settings.previous_reward)
        return Memory(n_dense, categories, settings.recurrent, settings.recurrent_size, previous)

    def _prepare(self, observation: Sequence[Tensor]) -> Any:
        """Returns the policy's inputs: a flat list for the built-in model, or nested for a user's module."""
        inputs_and_leaves = zip(self.inputs, self.for_policy(_as_leaves(observation)), strict=True)
        prepared = [None if leaf is None else prepare(leaf) for prepare, leaf in inputs_and_leaves]
        return (
            self._for_own_module(prepared) if self.own_module else [prepared[i] for i in self._policy_leaves]
        )

    def _for_own_module(self, leaves: Sequence[Tensor | None]) -> object:
        nested, hidden_keys = self.nested(leaves), critic_keys(self)
        if self.spec.has_state:
            return nested[OBSERVATION]
        return (
            {key: part for key, part in nested.items() if key not in hidden_keys} if hidden_keys else nested
        )

    def nested(self, leaves: Sequence[object]) -> Any:
        """Nests an observation's leaves in dicts and tuples, as in the observation space."""
        return map_nested(lambda index: leaves[index], self._nesting, int)

    def _built(self, module: OwnModule) -> nn.Module:
        return built(module, self.spec.without(critic_keys(self)), self.own_module)

    def _probe(self, module: nn.Module) -> ModuleProbe:
        return ModuleProbe(module, self.inputs, self._for_own_module)


def critic_keys(agent: Agent) -> tuple[str, ...]:
    """Returns the observation keys that the agent's policy does not see."""
    return getattr(agent.settings, "critic_only", ())


def policy_spec(agent: Agent) -> EnvSpec:
    """The agent's env spec without the observation keys that only the critic uses."""
    return agent.spec.without(critic_keys(agent))


def _as_leaves(observation: object) -> list[Tensor]:
    return observation if type(observation) is list else tensors_in(observation)
