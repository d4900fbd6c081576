"""Which env to make, and how to take its masks."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium

from rlkit import checks, seeding
from rlkit.adapters.masks import find_mask_source
from rlkit.adapters.old_gym import as_gymnasium
from rlkit.adapters.registry import env_maker
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.vector import is_envpool
from rlkit.errors import UsageError

EnvLike = str | Callable[..., Any]


class EnvSource:
    """An id or a factory, the keywords to call it with, and the mask settings."""

    def __init__(
        self,
        env: EnvLike,
        env_args: Mapping[str, Any] | None = None,
        masks: bool = True,
        mask_key: str | None = None,
        vectorized: bool = False,
    ) -> None:
        self.env_args = dict(env_args or {})
        self.masks = checks.flag("masks", masks)
        self.mask_key = mask_key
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
            return env
        for attribute in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, attribute, None) is None:
                raise UsageError(f"{self.name} made {env!r}, which is not an env: it has no {attribute}.")
        return as_gymnasium(env)

    def spec_of(self, env: Any, reset_info: Any) -> EnvSpec:
        mask_source = find_mask_source(env, reset_info, self.mask_key) if self.masks else None
        return EnvSpec.of(env, mask_source, self.masks, self.mask_key)


def reset_with_seed(env: Any, seed: int, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """Seed the env's spaces too, since a scripted opponent often samples from them."""
    space_seeds = seeding.derive_seeds(seed, seeding.Stream.SPACES, count=2)
    for space, space_seed in zip((env.observation_space, env.action_space), space_seeds, strict=True):
        space.seed(space_seed)
    result = env.reset(seed=seed, options=copy.deepcopy(options)) if options else env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"reset(seed=...) must return an observation and an info dict, not {result!r:.200}")
    return result
