"""From an env id to a function that makes the env, with one-line errors that give the fix."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rlkit.adapters.old_gym import as_gymnasium, is_current
from rlkit.errors import UsageError

_ATARI_ID = re.compile(r"ALE/.*|.*(NoFrameskip|Deterministic)-v\d")


def env_maker(env_id: str, env_args: Mapping[str, Any]) -> Callable[[], Any]:
    """The id is looked up here and now, so the result also works where it was never registered."""
    module, _, name = env_id.rpartition(":")
    if module or _ATARI_ID.fullmatch(name):
        _import(module or "ale_py", env_id)
    try:
        namespace, bare_name, version = registration.parse_env_id(name)
        if version is None and name not in gymnasium.registry:
            version = registration.find_highest_version(namespace, bare_name)
        spec = gymnasium.spec(registration.get_env_id(namespace, bare_name, version))
    except gymnasium.error.Error as error:
        # An env that was registered with old gym has imported it by now.
        if (old_gym := sys.modules.get("gym")) and not isinstance(error, gymnasium.error.DeprecatedEnv):
            try:
                return partial(old_gym.spec(name).make, **env_args)
            except old_gym.error.Error:
                pass
        is_unknown = isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound)
        hint = (
            f" If a module of yours registers it, write my_module:{name}."
            if is_unknown and not module
            else ""
        )
        raise UsageError(f"Cannot make {env_id!r}: {error}{hint}") from None
    return partial(_make, spec, env_args)


def _import(module: str, env_id: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        fix = "Run: pip install ale-py" if error.name == "ale_py" else "Install it, or start in its folder."
        raise UsageError(f"Cannot make {env_id!r}: there is no module {error.name!r}. {fix}") from None


def _make(spec: registration.EnvSpec, env_args: Mapping[str, Any]) -> Any:
    try:
        entry = spec.entry_point
        creator: Any = registration.load_env_creator(entry) if isinstance(entry, str) else entry
        if isinstance(creator, type) and not is_current(creator):
            spec = dataclasses.replace(spec, entry_point=lambda **kwargs: as_gymnasium(creator(**kwargs)))
        # rlkit checks every step itself, and names the env and the field when it fails.
        return gymnasium.make(spec, **{"disable_env_checker": True, **env_args})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        newest = registration.find_highest_version(spec.namespace, spec.name)
        newest_id = registration.get_env_id(spec.namespace, spec.name, newest)
        hint = f" The current version is {newest_id}." if newest_id != spec.id else ""
        raise UsageError(f"Cannot make {spec.id!r}: {' '.join(str(error).split())}{hint}") from error
    except Exception as error:
        if env_args or "required positional argument" in str(error):
            reason = f"{type(error).__name__}: {error.__cause__ or error}"
            raise UsageError(
                f"Cannot make {spec.id!r} with the env args {dict(env_args)}: {reason}"
            ) from error
        raise
