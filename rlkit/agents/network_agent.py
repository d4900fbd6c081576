"""What the built-in agents share: their inputs, features, memory and device."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from rlkit import seeding
from rlkit.adapters import EnvSpec, spaces
from rlkit.adapters.mask_forms import part_sizes
from rlkit.agents.acting import actor_of
from rlkit.agents.base import ActFunction, Agent
from rlkit.agents.settings import MemorySettings, NetworkSettings
from rlkit.buffers import Array, leaves, to_device
from rlkit.buffers.arrays import namespace, placed_like, to_host
from rlkit.buffers.tree import tensors_in
from rlkit.capture import map_nested, uploaded
from rlkit.errors import UsageError
from rlkit.models import Encoded, Features, Input, Memory, Past, input_for, user_modules
from rlkit.models.inputs import IndexInput, NormalizedInput
from rlkit.models.layers import require_room_for
from rlkit.models.recurrent import PreviousStep
from rlkit.settings import (
    unused_unless,
)
from rlkit.system.devices import auto_device, resolve_device
from rlkit.system.resources import float32_by_default, torch_threads, usable_cores
from rlkit.user_code import NotesArguments

# Below this many weights in its dense layers, a model loses more to threads than it gains.
_SMALL_MODEL = 250_000
_MAX_CAPTURED_WEIGHTS = 2**22
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
OwnModule = nn.Module | Callable[[EnvSpec], nn.Module]


class NetworkAgent(NotesArguments, Agent):
    """Picks its encoders from the spaces in `spec`. Takes any field of its `Settings` as a keyword.

    `encoder` is a module of your own that maps observations to features [N, F]. Give it as it is, or as
    a function of `spec`, which is then called under the agent's seed.

    The agent applies the masks itself. It acts in eval mode, and only `training_layers` leaves that.
    """

    kind: ClassVar[str]
    """Its name in checkpoints."""
    Settings: ClassVar[type[NetworkSettings]]
    default_hidden: ClassVar[tuple[int, ...]]
    own_module: str | None = None
    """The keyword by which it got a module of the user's."""
    is_untrained = True
    """Until it learns, or takes other weights."""
    features: Features

    def __init__(
        self,
        spec: EnvSpec,
        *,
        encoder: OwnModule | None = None,
        device: str | torch.device = "cpu",
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(spec, EnvSpec):
            raise UsageError(
                f"An agent is built from a sampler's spec, as in Agent(sampler.spec), not {spec!r}"
            )
        given = self.Settings.from_keywords(settings, also=("encoder", "device"))
        self.spec, self.seed = spec, seeding.resolve_seed(given.seed)
        self.settings = replace(given, seed=self.seed)
        self.own_module = self.own_module or (None if encoder is None else "encoder")
        self._nesting = spaces.nest(spec.observation_space, itertools.count())
        self._policy_leaves, self._critic_leaves = self._split_leaves()
        require_room_for({"the outputs": sum(part_sizes(spec.action_space))})
        # On one thread, so that the first weights do not depend on the number of cores.
        streams = seeding.GlobalStreams(self.seed, seeding.Stream.WEIGHTS)
        with streams.active(), torch_threads(1), float32_by_default():
            self.inputs: Any = nn.ModuleList(self._make_inputs())
            self.settings.refuse_unused(self.unused_settings())
            self.encoder = None if encoder is None else self._built(encoder)
            self._build()
        self.eval()
        self.useful_threads = self.settings.threads or (usable_cores() if self.is_large else 1)
        self.place(device)

    def _split_leaves(self) -> tuple[list[int], list[int]]:
        """The places of the observation's leaves that the policy sees, and of those that it does not."""
        return list(range(len(list(spaces.leaf_spaces(self.spec.observation_space))))), []

    def place(self, device: str | torch.device) -> None:
        """As `to`, but it takes "auto" too, and refuses a device that is not there."""
        self.device_reason = None
        """Why "auto" chose as it did."""
        if device == "auto":
            device, self.device_reason = auto_device(worth_a_gpu=self.is_large)
        self.to(resolve_device(device))

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        self.is_untrained = False
        super()._load_from_state_dict(*args, **options)

    def settle(self) -> None:
        """Bring the layers that a subclass added after this constructor in line with the rest."""
        self.eval().to(self.device)
        in_float32(self)
        for name, layer in self.named_modules():
            if isinstance(layer, _BATCH_NORMS) and not layer.track_running_stats:
                raise UsageError(
                    f"The batch norm {name} keeps no statistics, so an action would depend on the other "
                    "observations in its batch. Leave out track_running_stats=False, or use LayerNorm."
                )

    def unused_settings(self) -> dict[str, str]:
        """Those that do nothing in this agent, each with the reason."""
        built_in = [self.inputs[i] for i in self._critic_leaves] if self.own_module else self.inputs
        has_cnn = any(leaf.is_image for leaf in built_in)
        reason = "with a module of your own" if self.own_module else "without an image of 36 x 36 or more"
        own = unused_unless(has_cnn, f"{reason}. Use it for images and the built-in encoder", "cnn")
        has_grid = any(leaf.is_grid for leaf in built_in)
        own |= unused_unless(has_grid, "without a grid for the built-in encoder. Use it for one", "grid_cnn")
        return self.settings.unused() | own  # type: ignore[no-any-return]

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
        """The actions (a list, if they have several leaves), the outputs [N, size] that they were chosen by,
        and any hidden state. Without `noise` the actions are greedy."""

    def __call__(self, observation: Any, *args: Any, **options: Any) -> Any:
        """Takes observations nested as the space is, too. `forward` gets the list of their leaves."""
        return super().__call__(_as_leaves(observation), *args, **options)

    def actor(self, capture: bool = False, quiet: bool = False) -> ActFunction:
        return actor_of(self, capture, quiet)

    def for_policy(self, observation: Sequence[Any]) -> list[Any]:
        """From all leaves, or the policy's alone: all, with None for each that only the critic sees."""
        if not self._critic_leaves:
            return list(observation)
        if len(observation) == len(self.inputs):
            observation = [observation[i] for i in self._policy_leaves]
        seen = dict(zip(self._policy_leaves, observation, strict=True))
        return [seen.get(i) for i in range(len(self.inputs))]

    @property
    def captures_learning(self) -> bool:
        """Sequences are cut up wherever episodes start, so their shapes keep changing."""
        return self.is_captured and not self.state_size

    @property
    def gains_from_capture(self) -> bool:
        """On a CPU, convolutions and very large layers are arithmetic, at which torch is as fast."""
        if self.device.type != "cpu":
            return self.device.type == "cuda"
        is_light = sum(p.numel() for p in self.parameters()) <= _MAX_CAPTURED_WEIGHTS
        return is_light and not (self.settings.bfloat16 or any(leaf.is_image for leaf in self.inputs))

    @abstractmethod
    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        """Run all that a gradient step runs, for `probes` to watch."""

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode."""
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
        """In this block the user's dropout is on, drawing from `seed`, and their batch norm learns."""
        return user_modules.training(
            self.layers_that_train() if layers is None else layers, seed, self.device
        )

    @property
    def memory(self) -> Memory:
        assert self.features.memory is not None
        return self.features.memory

    def autocast(self) -> AbstractContextManager[Any]:
        # The cache of cast weights would outlive a gradient step inside a CUDA graph.
        if self.settings.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        return nullcontext()

    def encode(
        self, observation: Sequence[Tensor], past: Past | None = None, legal: Tensor | None = None
    ) -> Encoded:
        """The features of the leaves of raw observations."""
        if self.state_size and past is None:
            raise UsageError(
                "A recurrent agent needs its state. Act with rlkit.Policy(agent), which keeps it."
            )
        prepared = self._prepare(observation)
        return self.features.forward(
            prepared if self.encoder is None else [self.encoder(prepared)], legal, past
        )

    def past_of(self, state: Tensor | Array | None) -> Past | None:
        """For a single step from `state`."""
        if state is None:
            return None
        state = state if isinstance(state, Tensor) else to_device(state, self.device)
        return Past(state[:, : self.memory.hidden_size], state[:, self.memory.hidden_size :])

    def past_along(self, state: Any, first: Any, action: Any, reward: Any, placed_first: Any = None) -> Past:
        """For L rows [L, n] that start from `state`, given the actions and rewards of all but the last.

        `placed_first` is `first` where `state` lies, from a caller that has it there already.
        """
        xp, size, (first,) = namespace(state), self.memory.hidden_size, to_host([first])
        previous = xp.concatenate([state[None, :, size:], self.memory.previous.pack(leaves(action), reward)])
        placed_first = placed_like(first, previous) if placed_first is None else placed_first
        previous = xp.where(placed_first[..., None], 0, previous)
        hidden, flat = uploaded(
            [state[:, :size], previous.reshape(first.size, previous.shape[2])], self.device
        )
        return Past(hidden, flat, first)

    def next_state(self, hidden: Any, action: Any, reward: Any) -> Any:
        parts = action if type(action) is list else leaves(action)
        return namespace(hidden).concatenate([hidden, self.memory.previous.pack(parts, reward)], 1)

    def normalizers(self) -> list[NormalizedInput]:
        remembered = [self.memory.previous.normalizer] if self.state_size else []
        return [leaf for leaf in (*self.inputs, *remembered) if isinstance(leaf, NormalizedInput)]

    @property
    def takes_raw_values(self) -> bool:
        """Whether its weights were trained on observations that were not normalised."""
        is_raw = [] if self.is_untrained else [normalizer.is_raw for normalizer in self.normalizers()]
        return bool(is_raw) and all(is_raw)

    @property
    def normalizes_by_default(self) -> bool:
        """A user's module may count on raw values, such as the zeros that mark padding."""
        return not (self.own_module or self.takes_raw_values)

    def values_to_observe(self, leaf: Input, raw: Array, mask: Array | None) -> Array:
        """The part of these rows that the statistics take."""
        return raw

    def _make_inputs(self) -> list[Input]:
        leaf_spaces = spaces.leaf_spaces(self.spec.observation_space)
        return [input_for(space, is_built_in=not self.own_module) for space in leaf_spaces]

    def _build(self) -> None:
        inputs = [self.inputs[i] for i in self._policy_leaves]
        if self.encoder is not None:
            inputs = [Input((self._encoder_width(self.encoder),))]
        recurrent = isinstance(self.settings, MemorySettings) and self.settings.recurrent
        if self.settings.hidden is None:
            only_cnns = all(leaf.is_image for leaf in inputs) and self._may_lack_hidden_layers()
            self.settings = replace(self.settings, hidden=() if only_cnns else self.default_hidden)
        self.features = Features(
            inputs, self.settings.cnn, self.settings.grid_cnn, self._make_memory if recurrent else None
        )
        self.state_size = self.memory.hidden_size + self.memory.previous.size if recurrent else 0
        self._build_heads(self.settings.hidden)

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
        """What the policy sees: a flat list for the built-in model; nested for a user's module."""
        pairs = zip(self.inputs, self.for_policy(_as_leaves(observation)), strict=True)
        prepared = [None if leaf is None else prepare(leaf) for prepare, leaf in pairs]
        return (
            self._for_own_module(prepared) if self.own_module else [prepared[i] for i in self._policy_leaves]
        )

    def _for_own_module(self, leaves: Sequence[Any]) -> Any:
        nested, unseen = self.nested(leaves), critic_keys(self)
        return {key: part for key, part in nested.items() if key not in unseen} if unseen else nested

    def nested(self, leaves: Sequence[Any]) -> Any:
        """An observation's leaves, in dicts and tuples as its space nests them."""
        return map_nested(lambda place: leaves[place], self._nesting, int)

    def _built(self, module: OwnModule) -> nn.Module:
        return built(module, self.spec.without(critic_keys(self)), self.own_module)

    @torch.no_grad()
    def _shapes_from(self, module: nn.Module) -> Any:
        """The shapes of what a user's module makes of three blank observations."""
        blank = [
            torch.zeros(
                (3, *leaf.shape), dtype=torch.int64 if isinstance(leaf, IndexInput) else torch.float32
            )
            for leaf in self.inputs
        ]
        return shapes_of(module.cpu().eval()(self._for_own_module(blank)))

    def _encoder_width(self, encoder: nn.Module) -> int:
        match self._shapes_from(encoder):
            case [3, int(width)]:
                return width
            case shapes:
                raise UsageError(f"For 3 observations the encoder must give [3, F], but gave {shapes}.")


def critic_keys(agent: Agent) -> tuple[str, ...]:
    """The keys of the observation that its policy does not see."""
    return getattr(agent.settings, "critic_only", ())


def _as_leaves(observation: Any) -> list[Tensor]:
    return observation if type(observation) is list else tensors_in(observation)


def built(module: OwnModule, spec: EnvSpec, role: str | None) -> nn.Module:
    """`role` is the keyword by which it was given."""
    made = module(spec) if callable(module) and not isinstance(module, nn.Module) else module
    if not isinstance(made, nn.Module):
        raise UsageError(f"{role} must be an nn.Module, or a function of the spec for one, not {made!r}")
    if not all(isinstance(value, Tensor) for value in made.state_dict().values()):
        raise UsageError(f"The {role}'s state_dict must hold only tensors, or it cannot be saved.")
    user_modules.note_modes(made)
    return in_float32(made)


def in_float32(module: nn.Module) -> nn.Module:
    """Layers that were made while float64 was torch's default dtype."""
    return module.float() if any(p.dtype == torch.float64 for p in module.parameters()) else module


def shapes_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [shapes_of(part) for part in value]
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
