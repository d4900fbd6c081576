"""Which env to make, how to wrap it, and how to read its masks and durations."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from rlkit import checks, seeding, user_code
from rlkit.adapters import spaces, values, wrappers
from rlkit.adapters.attributes import Attributes
from rlkit.adapters.env_state import EnvState
from rlkit.adapters.game_env import GameEnv, game_of, state_space
from rlkit.adapters.games import Game, TensorGame, from_pettingzoo, is_pettingzoo, tensor_seats
from rlkit.adapters.masks import find_mask_source, refuse_ambiguous_mask
from rlkit.adapters.matches import Opponents
from rlkit.adapters.old_gym import as_gymnasium
from rlkit.adapters.padded_spaces import Cap, PaddedEdges, PaddedSet
from rlkit.adapters.registry import env_maker, factory_maker, for_device
from rlkit.adapters.sb3 import FromVecEnv, is_vec_env
from rlkit.adapters.simulator import FromSimulator, is_simulator
from rlkit.adapters.sizes import Pick, Sizes
from rlkit.adapters.spaces import Env, Info
from rlkit.adapters.spec import EnvSpec, Unavailable
from rlkit.adapters.vector import FirstOfVector, is_envpool
from rlkit.adapters.vector_info import InfoBatcher
from rlkit.adapters.wrappers import is_a
from rlkit.errors import UsageError
from rlkit.key_values import EnvArgs
from rlkit.settings import OnlyIf, Settings, unused_unless
from rlkit.system.working_folder import WorkingFolder

EnvLike = str | Callable[..., Any]

_PREPROCESSING = {"atari": "rlkit_envs.pixels:atari", "car-racing": "rlkit_envs.pixels:car_racing"}


@dataclass(frozen=True)
class EnvSettings(Settings):
    """How to make an env and read it, in training and in evaluation alike."""

    section = "environment"

    env_args: EnvArgs = field(default_factory=dict)
    """Keywords for making each env."""
    preprocess: EnvLike | None = None
    """What wraps each env: atari, car-racing, or your function as module:function."""
    vectorized: bool = False
    """Use the id's own vector env, as CartPole-v1 and the ALE games have."""
    masks: bool = True
    """Apply the env's action masks."""
    mask_key: Annotated[
        str | None, OnlyIf(lambda settings: settings.masks, "with masks off. Turn them on")
    ] = None
    """The mask's key in the observation or info, if it is not action_mask."""
    duration_key: str | None = None
    """The key of info with each step's duration, if the env's metadata does not name it."""
    step_info_keys: tuple[str, ...] = ()
    """Keys of each step's info to keep in batch.info, for your own callback or loss."""
    max_items: Cap | None = None
    """The most items that a Sequence observation may have, or nodes that a Graph may have. Sets of
    different sizes may each have their own, as in jobs=3,machines=6."""
    max_edges: Cap | None = None
    """The most edges that a Graph observation may have."""
    seats: tuple[str, ...] = ()
    """In a game, the agents that the policy plays. Default: all, or against an opponent one at a time."""
    critic_state: bool = False
    """In a game, let the value function see the env's state(). The policy acts without it."""


class EnvSource:
    """Makes envs from an id or a factory."""

    def __init__(self, env: EnvLike, settings: EnvSettings | None = None, training: bool = True) -> None:
        self.env, self.settings, self._training = env, settings or EnvSettings(), training
        self.attributes = Attributes()
        """What `Sampler.set_attr` has set. Whoever resets a new env for training applies them first."""
        self.pick: Pick | None = None
        """If a padded set's items are picked, as a curriculum tells, its cap follows the action's size."""
        self.opponents = Opponents()
        """In a game, who plays the seats that the policy does not."""
        env_args, preprocess = self.settings.env_args, self.settings.preprocess
        self._wrap: Callable[[object], Any] = (
            _wrapper_for(preprocess, training) if preprocess else lambda env: env
        )
        self._preprocess_name = _name_of(preprocess) if callable(preprocess) else preprocess or None
        if isinstance(env, str):
            self.name, self._make = env, env_maker(env, env_args, self.settings.vectorized)
        elif callable(env):
            self.name = getattr(env, "__name__", "env")
            self._make = factory_maker(env, env_args, self.name)
        else:
            raise UsageError(
                f"env must be an id or a function that makes a new env, like `lambda: MyEnv()`, not {env!r}"
            )
        parameters = inspect.signature(self._make).parameters
        self._parameters = set(parameters) - set(env_args)
        self._needs_device = (
            "device" in parameters and parameters["device"].default is inspect.Parameter.empty
        )

    def with_args(self, env_args: Mapping[str, object]) -> "EnvSource":
        """Returns a new source in which `env_args` override this source's env args."""
        env_args = {**self.settings.env_args, **env_args}
        source = EnvSource(self.env, replace(self.settings, env_args=env_args))
        source.attributes, source.opponents, source.pick = self.attributes, self.opponents, self.pick
        return source

    def probe(self) -> EnvSpec:
        """Makes one env, returns its spec and closes it."""
        with WorkingFolder().active(), seeding.GlobalStreams(0).active(), closing(self.make()) as env:
            single = FirstOfVector(env) if isinstance(env, VectorEnv) else env
            return self.spec_of(single, *reset_with_seed(single, 0))

    def make(self, num_envs: int = 1, seed: int = 0, device: torch.device | None = None) -> Any:
        """Makes an env. A factory that takes `num_envs` receives it, and may also take `seed` and `device`.

        If `device` is None, the factory's default applies, or the CPU if it has no default.
        """
        made = self._env_or_game(num_envs, seed, device)
        if isinstance(made, Game):
            return GameEnv(made, self.settings.seats, self.settings.mask_key, lambda: self.opponents)
        return made

    def all_seats(self) -> tuple[str, ...]:
        """Makes one env, returns the names of its seats and closes it. They are empty unless it is a game."""
        with WorkingFolder().active():
            made = self._env_or_game(1, 0, None)
            with closing(made.env if isinstance(made, Game) else made):
                return made.seats if isinstance(made, Game) else ()

    def _env_or_game(self, num_envs: int, seed: int, device: torch.device | None) -> Any:
        offered: dict[str, object] = (
            {"num_envs": num_envs, "seed": seed} if "num_envs" in self._parameters else {}
        )
        if "device" in self._parameters and (device or self._needs_device):
            offered["device"] = device or torch.device("cpu")
        make = for_device(self._make, num_envs=num_envs, device=device) if device else self._make
        env = make(**{name: value for name, value in offered.items() if name in self._parameters})
        if isinstance(env, VectorEnv) and is_envpool(env) and not {"num_envs", "seed"} <= self._parameters:
            raise UsageError(
                "envpool is seeded only as it is made. Give a factory such as "
                "`lambda num_envs, seed: envpool.make_gymnasium(ID, num_envs=num_envs, seed=seed)`."
            )
        # A VecEnv of several envs is preprocessed before it is adapted, so that its library's wrappers fit.
        # So is a PettingZoo env.
        wraps_first = (is_vec_env(env) and not self._acts_as_single(env)) or is_pettingzoo(env)
        if (wrapped := self._wrap(env if wraps_first else self._adapted(env))) is None:
            raise UsageError(
                f"The preprocessing {self.settings.preprocess} must return the env that it wraps."
            )
        if is_pettingzoo(wrapped):
            return from_pettingzoo(wrapped)
        if tensor_seats(wrapped) and not device:
            if wrapped.num_envs == 1 or num_envs == 1:
                return TensorGame(wrapped)
            wrapped.close()  # outside device mode, each game has an env of its own
            return self._env_or_game(1, seed, None)
        return self._adapted(wrapped) if is_vec_env(wrapped) or isinstance(wrapped, VectorEnv) else wrapped

    def spec_of(self, env: Env, observation: object, info: Info) -> EnvSpec:
        """Returns the spec of `env`, given the observation and info from a reset."""
        normalizer = wrappers.running_observation_normalizer(env)
        if self._training:
            wrappers.refuse_observation_normalizer(normalizer)
        mask_source = (
            find_mask_source(env, observation, info, self.settings.mask_key) if self.settings.masks else None
        )
        if self._training and self.settings.masks and not mask_source:
            refuse_ambiguous_mask(env, observation, info)
        caps = self.settings.max_items, self.settings.max_edges
        spec = EnvSpec.of(
            env,
            mask_source,
            caps if self._training else (caps[0] or 1, caps[1] or 1),  # a policy pads to sizes of its own
            masks=self.settings.masks,
            mask_key=self.settings.mask_key,
            duration_key=self.settings.duration_key or env.metadata.get("duration_key"),
            clipped_to=wrappers.hidden_action_bounds(env, env.action_space),
            normalizer=normalizer,
            normalizes_rewards=wrappers.normalizes_rewards(env),
            game=game_of(env),
            preprocess=self._preprocess_name,
            saves_state=bool(EnvState(env, range(1))),
            step_info={key: values.info_shape(info, key) for key in self.settings.step_info_keys},
        )
        kinds = {type(leaf) for leaf in spaces.leaf_spaces(spec.observation_space)}
        self.settings.refuse_unused(
            unused_unless(PaddedSet in kinds, "without a Sequence or Graph observation. Use one", "max_items")
            | unused_unless(PaddedEdges in kinds, "without a Graph observation. Use one", "max_edges")
            | unused_unless(
                isinstance(env, GameEnv),
                "except in a game outside device mode. Use one",
                "seats",
                "critic_state",
            )
        )
        has_state = isinstance(env, GameEnv) and self.settings.critic_state and self._training
        spec = spec.with_state(state_space(env.match.game)) if has_state else spec  # type: ignore[attr-defined]
        if self.pick and PaddedSet in kinds:
            sizes = Sizes(spec, self.pick)
            return sizes.spec_at(sizes.for_acting_in(spec))
        return spec

    def _adapted(self, env: Any) -> Any:
        """Returns `env` as a gymnasium env or a gymnasium vector env."""
        env = FromVecEnv(env) if is_vec_env(env) else env
        env = FromSimulator(env) if is_simulator(env, "num_envs" in self._parameters) else env
        if isinstance(env, VectorEnv):
            InfoBatcher.install(env)
            return FirstOfVector(env) if self._acts_as_single(env) and not tensor_seats(env) else env
        for attribute in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, attribute, None) is None:
                raise UsageError(f"{self.name} made {env!r}, which is not an env: it has no {attribute}.")
        if is_a(getattr(env, "unwrapped", env), "VectorEnv"):
            raise UsageError(
                f"{self.name} made a vector env of old gym, or one inside a single env's wrapper. Let it "
                "make one single env, a gymnasium VectorEnv or a Stable-Baselines3 VecEnv."
            )
        return as_gymnasium(env)

    def _acts_as_single(self, vector_env: Any) -> bool:
        """Whether to treat it as a single env: it holds one env, and the factory takes no `num_envs`."""
        return vector_env.num_envs == 1 and "num_envs" not in self._parameters


def preprocessing_of(spec: EnvSpec | None, given: EnvLike | None) -> EnvLike | None:
    """Returns the preprocessing for evaluation: as in training, unless `given` is another or "none"."""
    if given is not None or spec is None:
        return None if given == "none" else given
    if isinstance(spec.preprocess, Unavailable):
        raise UsageError(
            f"{spec.preprocess.reason} Or give the preprocessing yourself (preprocess=, --preprocess), or "
            '"none" if the env has it already.'
        )
    return spec.preprocess


def _name_of(function: Callable[..., object]) -> str | Unavailable:
    if user_code.is_named(function):
        return user_code.name_of(function)
    return Unavailable("This policy's envs were preprocessed by a function that has no name to import.")


def _wrapper_for(preprocess: EnvLike, training: bool) -> Callable[[object], object]:
    function = preprocess
    if isinstance(preprocess, str):
        if ":" not in preprocess:
            checks.known("preprocessing", [preprocess], [*_PREPROCESSING, "module:function"])
        function = user_code.resolve("preprocessing", _PREPROCESSING.get(preprocess, preprocess))
    if not callable(function):
        raise UsageError(f"preprocess must be a name, or a function that wraps an env, not {preprocess!r}")
    options = {"training": training} if "training" in inspect.signature(function).parameters else {}

    def wrap(env: object) -> object:
        try:
            return function(env, **options)
        except (ValueError, gymnasium.error.DependencyNotInstalled) as error:
            raise UsageError(f"Cannot preprocess with {preprocess}: {error}") from error

    return wrap


def reset_with_seed(env: Any, seed: int, options: Mapping[str, object] | None = None) -> tuple[object, Info]:
    """Seeds the env's spaces, resets the env with `seed`, and returns the observation and info."""
    spaces.seed_spaces(env, seed)
    result = env.reset(seed=seed, options=copy.deepcopy(options)) if options else env.reset(seed=seed)
    return values.read_reset(result)
