"""From an env id to a function that makes the env, with one-line errors that give the fix."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rlkit.adapters.old_gym import as_gymnasium, is_current
from rlkit.errors import UsageError
from rlkit.system import user_code

_ATARI_ID = re.compile(r"ALE/.*|.*(NoFrameskip|Deterministic)-v\d")


def is_atari(env_id: str) -> bool:
    return bool(_ATARI_ID.fullmatch(env_id.rpartition(":")[2]))


def env_maker(env_id: str, env_args: Mapping[str, Any], vectorized: bool) -> Callable[..., Any]:
    """The id is looked up here and now, so the result also works where it was never registered."""
    module, _, name = env_id.rpartition(":")
    if module and (module.endswith(".py") or not all(part.isidentifier() for part in module.split("."))):
        raise UsageError(
            f"Cannot make {env_id!r}. Name the module as `import` would, as in my_module:{name}."
        )
    if module or is_atari(name):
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
    if vectorized and spec.vector_entry_point is None:
        raise UsageError(f"{spec.id} has no vector env of its own. Leave out vectorized (--vectorized).")
    if vectorized or spec.entry_point is None:
        return partial(_make_vector, spec, env_args)
    return partial(_make_single, spec, env_args)


def _import(module: str, env_id: str) -> None:
    try:
        user_code.import_module(module)
    except ModuleNotFoundError as error:
        is_ale = error.name == "ale_py"
        fix = (
            "Run: pip install ale-py opencv-python-headless"
            if is_ale
            else "Install it, or start in its folder."
        )
        raise UsageError(f"Cannot make {env_id!r}: there is no module {error.name!r}. {fix}") from None


def _make_single(spec: registration.EnvSpec, env_args: Mapping[str, Any]) -> Any:
    with _explaining(spec, env_args):
        entry = spec.entry_point
        creator: Any = registration.load_env_creator(entry) if isinstance(entry, str) else entry
        if isinstance(creator, type) and not is_current(creator):
            spec = dataclasses.replace(spec, entry_point=lambda **kwargs: as_gymnasium(creator(**kwargs)))
        # rlkit checks every step itself, and names the env and the field when it fails.
        return gymnasium.make(spec, **{"disable_env_checker": True, **env_args})


def _make_vector(spec: registration.EnvSpec, env_args: Mapping[str, Any], num_envs: int) -> Any:
    # ALE would clip rewards and fire on reset. The game is to be its own, as with the atari preprocessing.
    is_ale = str(spec.vector_entry_point).startswith("ale_py.")
    defaults: dict[str, Any] = {"reward_clipping": False, "use_fire_reset": False} if is_ale else {}
    with _explaining(spec, env_args):
        return gymnasium.make_vec(spec, num_envs, "vector_entry_point", **defaults | dict(env_args))


@contextmanager
def _explaining(spec: registration.EnvSpec, env_args: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        newest = registration.find_highest_version(spec.namespace, spec.name)
        newest_id = registration.get_env_id(spec.namespace, spec.name, newest)
        hint = f" The current version is {newest_id}." if newest_id != spec.id else ""
        raise UsageError(f"Cannot make {spec.id!r}: {' '.join(str(error).split())}{hint}") from error
    except Exception as error:
        # A wrong keyword, or a value that the env refuses. Anything else is a bug, which needs its traceback.
        if re.search("keyword argument|required positional", str(error)) or (
            env_args and isinstance(error, ValueError | AssertionError)
        ):
            reason = f"{type(error).__name__}: {error.__cause__ or error}"
            raise UsageError(
                f"Cannot make {spec.id!r} with the env args {dict(env_args)}: {reason}"
            ) from error
        raise
