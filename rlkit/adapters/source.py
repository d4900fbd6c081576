"""Which env to make, how to wrap it, and how to take its masks and durations."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium

from rlkit import checks, seeding
from rlkit.adapters.masks import find_mask_source
from rlkit.adapters.old_gym import as_gymnasium
from rlkit.adapters.registry import env_maker
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.vector import FirstOfVector, is_envpool
from rlkit.errors import UsageError
from rlkit.system import user_code

EnvLike = str | Callable[..., Any]

_PREPROCESSING = {"atari": "rlkit_envs.pixels:atari", "car-racing": "rlkit_envs.pixels:car_racing"}


class EnvSource:
    """An id or a factory, the keywords to call it with, and the sampler's options for it."""

    def __init__(
        self,
        env: EnvLike,
        env_args: Mapping[str, Any] | None = None,
        masks: bool = True,
        mask_key: str | None = None,
        vectorized: bool = False,
        preprocess: EnvLike | None = None,
        duration_key: str | None = None,
        training: bool = True,
    ) -> None:
        self.env_args = dict(env_args or {})
        self.masks = checks.flag("masks", masks)
        self.mask_key, self.duration_key, self.preprocess = mask_key, duration_key, preprocess
        self._wrap = _wrapper_for(preprocess, training) if preprocess else lambda env: env
        self.vectorized = checks.flag("vectorized", vectorized)
        self.env = env
        self.id = env if isinstance(env, str) else None
        if isinstance(env, str):
            self.name, self._make = env, env_maker(env, self.env_args, vectorized)
        elif callable(env):
            self.name, self._make = getattr(env, "__name__", "env"), partial(env, **self.env_args)
        else:
            raise UsageError(
                f"env must be an id or a function that makes a new env, like `lambda: MyEnv()`, not {env!r}"
            )
        self._parameters = set(inspect.signature(self._make).parameters) - set(self.env_args)

    def with_args(self, env_args: Mapping[str, Any]) -> "EnvSource":
        """The same, with these keywords over its own."""
        options = self.masks, self.mask_key, self.vectorized, self.preprocess, self.duration_key
        return EnvSource(self.env, self.env_args | dict(env_args), *options)

    def probe(self) -> EnvSpec:
        """The spec, from one env that is made and closed here."""
        with seeding.GlobalStreams(0).active(), closing(self.make()) as env:
            single = FirstOfVector(env) if isinstance(env, gymnasium.vector.VectorEnv) else env
            return self.spec_of(single, *reset_with_seed(single, 0))

    def make(self, num_envs: int = 1, seed: int = 0) -> Any:
        """A new env. A factory that takes `num_envs` gets it, and may then take `seed` too."""
        offered = {"num_envs": num_envs, "seed": seed} if "num_envs" in self._parameters else {}
        env = self._make(**{name: value for name, value in offered.items() if name in self._parameters})
        if isinstance(env, gymnasium.vector.VectorEnv):
            if is_envpool(env) and not {"num_envs", "seed"} <= self._parameters:
                raise UsageError(
                    "envpool is seeded only as it is made. Give a factory such as "
                    "`lambda num_envs, seed: envpool.make_gymnasium(ID, num_envs=num_envs, seed=seed)`."
                )
            return self._wrap(env)
        for attribute in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, attribute, None) is None:
                raise UsageError(f"{self.name} made {env!r}, which is not an env: it has no {attribute}.")
        if (wrapped := self._wrap(as_gymnasium(env))) is None:
            raise UsageError(f"The preprocessing {self.preprocess} must return the env that it wraps.")
        return wrapped

    def spec_of(self, env: Any, observation: Any, info: Any) -> EnvSpec:
        """From what a reset returned."""
        mask_source = find_mask_source(env, observation, info, self.mask_key) if self.masks else None
        duration_key = self.duration_key or env.metadata.get("duration_key")
        return EnvSpec.of(
            env, mask_source, masks=self.masks, mask_key=self.mask_key, duration_key=duration_key
        )


def _wrapper_for(preprocess: EnvLike, training: bool) -> Callable[[Any], Any]:
    function = preprocess
    if isinstance(preprocess, str):
        if ":" not in preprocess:
            checks.known("preprocessing", [preprocess], [*_PREPROCESSING, "module:function"])
        function = user_code.resolve("preprocessing", _PREPROCESSING.get(preprocess, preprocess))
    if not callable(function):
        raise UsageError(f"preprocess must be a name, or a function that wraps an env, not {preprocess!r}")
    options = {"training": training} if "training" in inspect.signature(function).parameters else {}

    def wrap(env: Any) -> Any:
        try:
            return function(env, **options)
        except (ValueError, gymnasium.error.DependencyNotInstalled) as error:
            raise UsageError(f"Cannot preprocess with {preprocess}: {error}") from error

    return wrap


def reset_with_seed(env: Any, seed: int, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """Seed the env's spaces too, since a scripted opponent often samples from them."""
    space_seeds = seeding.derive_seeds(seed, seeding.Stream.SPACES, count=2)
    for space, space_seed in zip((env.observation_space, env.action_space), space_seeds, strict=True):
        space.seed(space_seed)
    result = env.reset(seed=seed, options=copy.deepcopy(options)) if options else env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"reset(seed=...) must return an observation and an info dict, not {result!r:.200}")
    return result
