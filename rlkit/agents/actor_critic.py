"""An agent with a stochastic policy and a value function."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

from rlkit import checks
from rlkit.adapters import EnvSpec, spaces
from rlkit.adapters.sizes import Pick
from rlkit.adapters.spec import STATE
from rlkit.agents.actions import CandidateSet, distribution_for
from rlkit.agents.base import ActionTensors
from rlkit.agents.network_agent import NetworkAgent
from rlkit.agents.own_modules import OwnModule
from rlkit.agents.settings import MemorySettings
from rlkit.buffers import Array, Field, Tree, leaves, to_device
from rlkit.capture import map_nested
from rlkit.distributions import Distribution, Mixed
from rlkit.errors import UsageError
from rlkit.models import ActorCriticModel, Input, Past
from rlkit.models.activations import Activation
from rlkit.models.inputs import CandidateInput, SetInput
from rlkit.settings import OnlyIf, unused_unless

_WITH_A_GAUSSIAN = OnlyIf(lambda settings: settings.distribution != "beta", "in a Beta. Choose a Gaussian")


def _sorted_keys(name: str, keys: object) -> tuple[str, ...]:
    return tuple(sorted(set(checks.texts(name, keys))))


@dataclass(frozen=True)
class ActorCriticSettings(MemorySettings):
    activation: Activation = "tanh"
    distribution: Literal["gaussian", "squashed", "beta"] = "gaussian"
    """For Box actions: a clipped Gaussian, the tanh of one, or a Beta."""
    log_std: Annotated[float, partial(checks.number, low=-20, high=20), _WITH_A_GAUSSIAN] = 0.0
    """A Gaussian's initial log standard deviation, in units where the bounds are -1 and 1."""
    candidates: str | None = None
    """The key of a table, Sequence or Graph in the observation, or "observation", whose items the action
    picks from. They are scored with shared weights."""
    critic_only: Annotated[tuple[str, ...], _sorted_keys] = ()
    """Keys of a Dict observation that reach the value function alone. The policy acts without them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidates and self.previous_action:
            raise UsageError(
                "A previous action is a place in a list whose order must not matter. Leave it out."
            )


class ActorCriticAgent(NetworkAgent):
    """For PPO and A2C. See `NetworkAgent` for the arguments.

    `model` replaces the whole network with your own module. It maps observations to the distribution's
    inputs (logits, or a Gaussian's means) [N, size] and values [N].
    """

    kind = "actor-critic"
    Settings = ActorCriticSettings
    default_hidden = (64, 64)
    settings: ActorCriticSettings
    model: nn.Module
    distribution: Distribution

    def __init__(self, spec: EnvSpec, *, model: OwnModule | None = None, **options: Any) -> None:
        if isinstance(spec, EnvSpec) and spec.has_state:
            if set(options.get("critic_only") or ()) - {STATE}:
                raise UsageError(
                    "With critic_state, the critic's extra input is the state. Leave out critic_only."
                )
            options["critic_only"] = (STATE,)
        if model is not None:
            for name in ("encoder", "hidden", "value_hidden", "recurrent", "candidates"):
                if options.get(name) is not None:
                    raise UsageError(
                        f"Your own model is the whole network. Leave out {name}, or pass it as encoder=."
                    )
            if options.get("critic_only"):
                raise UsageError(
                    "Your own model is the whole network, so nothing can keep a key from its policy. "
                    "Leave out critic_only and critic_state, or pass the model as encoder=."
                )
            self.own_module = "model"
        self._pending = [model]  # in a list, because a module cannot be set before Module.__init__
        super().__init__(spec, **options)

    def forward(
        self, observation: Sequence[Tensor], mask: Tensor | None = None, past: Past | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the distribution's inputs [N, size], the values [N] and any hidden state.

        `observation` holds raw leaves. When acting, the `critic_only` leaves are None and the values are NaN.
        """
        with self.autocast():
            if self.own_module == "model":
                (outputs, value), hidden = self.model(self._prepare(observation)), None
            else:
                encoded = self.encode(
                    observation, past, self._candidates.legal(mask) if self._candidates else None
                )
                critic_inputs = [self._for_critic(observation)] if self._critic_leaves else []
                (outputs, value), hidden = self.model(encoded, *critic_inputs), encoded.hidden
        return outputs.float(), value.float().reshape(-1), hidden

    def _for_critic(self, observation: Sequence[Tensor | None]) -> list[Tensor] | None:
        if observation[self._critic_leaves[0]] is None:
            return None
        return [self.inputs[i](observation[i]) for i in self._critic_leaves]

    def score(
        self,
        observation: Sequence[Tensor],
        mask: Tensor | None,
        action: ActionTensors,
        past: Past | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the log-probability of `action`, the entropy and the value, each [N]."""
        outputs, value, _ = self(observation, mask, past)
        return (*self.distribution.score(outputs, mask, action), value)

    def act(
        self, observation: Sequence[Tensor], mask: Tensor | None, noise: Tensor | None, past: Past | None
    ) -> tuple[ActionTensors, Tensor, Tensor | None]:
        policy_view = self.for_policy(observation) if self._critic_leaves else observation
        outputs, _, hidden = self(policy_view, mask, past)
        if noise is None:
            return self.distribution.greedy(outputs, mask), outputs, hidden
        return self.distribution.sample(outputs, mask, noise), outputs, hidden

    def estimate_value(self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None) -> Tensor:
        value: Tensor = self(observation, mask, past)[1]
        return value

    def make_distribution(self) -> Distribution:
        """Override this to use your own distribution. The policy head gets `distribution.size` outputs."""
        return distribution_for(self.spec, self.settings.distribution, self.settings.log_std)

    def learning_outputs(
        self, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
    ) -> Sequence[Tensor]:
        with torch.no_grad():
            action = self.act(observation, mask, None, past)[0]
        return self.score(observation, mask, action, past)

    def unused_settings(self) -> dict[str, str]:
        has_box, has_heads = spaces.boxes(self.spec.action_space), self.own_module != "model"
        return (
            super().unused_settings()
            | unused_unless(has_box, "for discrete actions. Use it for a Box", "distribution", "log_std")
            | unused_unless(has_heads, "with a model of your own. Pass that as encoder=", "activation")
        )

    def noise(self, generator: np.random.Generator, rows: int, column: int = 0) -> Array:
        return self.distribution.noise(generator, rows)

    @property
    def captures_learning(self) -> bool:
        lacks_lgamma = self.settings.distribution == "beta" and self.device.type == "cpu"  # in onnxruntime
        return super().captures_learning and not lacks_lgamma

    @property
    def noise_size(self) -> int:  # type: ignore[override]
        return self.distribution.noise_size

    @torch.no_grad()
    def log_prob(self, outputs: Array, mask: Array | None, action: Field) -> Array:
        inputs = outputs, mask, leaves(action) if isinstance(action, Tree) else action
        placed = map_nested(lambda array: to_device(array, self.device), inputs, np.ndarray)
        return self.distribution.score(*placed)[0].numpy(force=True)

    def _split_leaves(self) -> tuple[list[int], list[int]]:
        space, keys = self.spec.observation_space, self.settings.critic_only
        if not keys:
            return super()._split_leaves()
        if not isinstance(space, Dict):
            raise UsageError(
                f"critic_only names keys of a Dict observation, but this env's is {spaces.outline(space)}."
            )
        checks.known("critic_only key", keys, space.keys())
        owners = [key for key, part in space.items() for _ in spaces.leaf_spaces(part)]
        policy_leaves = [i for i, key in enumerate(owners) if key not in keys]
        if not policy_leaves:
            raise UsageError("critic_only names every key of the observation. Leave some for the policy.")
        return policy_leaves, [i for i, key in enumerate(owners) if key in keys]

    def _may_lack_hidden_layers(self) -> bool:
        return all(self.inputs[i].is_image for i in self._critic_leaves)

    def _make_inputs(self) -> list[Input]:
        inputs, name = super()._make_inputs(), self.settings.candidates
        if name and self.own_module:
            raise UsageError("The head for candidates takes the observation itself. Leave out encoder.")
        self._candidates = CandidateSet(self.spec, name) if name else None
        if self._candidates:
            if self._candidates.leaf in self._critic_leaves:
                raise UsageError(
                    f"The policy must see its candidates, {name!r}. Take them out of critic_only."
                )
            if not isinstance(inputs[self._candidates.leaf], SetInput):
                inputs[self._candidates.leaf] = CandidateInput(inputs[self._candidates.leaf].shape)
        return inputs

    def values_to_observe(self, leaf: Input, raw: Array, mask: Array | None) -> Array:
        if not (self._candidates and isinstance(leaf, CandidateInput)):
            return super().values_to_observe(leaf, raw, mask)
        return raw.reshape(-1, raw.shape[2]) if mask is None else raw[self._candidates.legal(mask)]

    @property
    def pick(self) -> Pick | None:
        return self._candidates.pick if self._candidates else None

    def resize(self, sizes: tuple[int, ...]) -> None:
        before = self.spec
        super().resize(sizes)
        if not self._candidates or self.spec.action_space == before.action_space:
            return
        self._candidates = self._candidates.for_spec(self.spec)
        old, new = self.distribution, self.make_distribution().to(self.device).eval()
        if isinstance(old, Mixed) and isinstance(new, Mixed):
            new.continuous = old.continuous  # the algo holds on to its bounds
        # The very same tensors, which an optimiser may hold. A shape that has changed raises.
        new.load_state_dict(old.state_dict(keep_vars=True), assign=True)
        self.distribution = new

    def _picked_input(self) -> int | None:
        return self._policy_leaves.index(self._candidates.leaf) if self._candidates else None

    def _build(self) -> None:
        self.distribution = self.make_distribution()
        size = self.distribution.size
        if (model := self._pending.pop()) is None:
            super()._build()
            return
        self.model = self._built(model)
        if (shapes := self._probe(self.model).shapes()) not in ([[3, size], [3]], [[3, size], [3, 1]]):
            raise UsageError(
                f"For 3 observations and {self.spec.action_space} the model must give a pair of tensors, "
                f"[3, {size}] for the policy and [3] for the value, but gave {shapes}."
            )

    def _build_heads(self, hidden: Sequence[int]) -> None:
        scored = self._candidates.logits if self._candidates else None
        size, critic_inputs = self.distribution.size, [self.inputs[i] for i in self._critic_leaves]
        for_critic = self._features_of(critic_inputs) if critic_inputs else None
        self.model = ActorCriticModel(
            self.features, size, hidden, self.value_widths, self.settings.activation, scored, for_critic
        )
