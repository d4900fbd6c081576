"""Turns an env's id or name into a function that makes the env. Errors take one line and suggest a fix."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any

import gymnasium
import torch
from gymnasium.envs import registration

from rlkit import user_code
from rlkit.adapters.old_gym import as_gymnasium, is_current
from rlkit.adapters.spaces import Env, VectorEnv
from rlkit.errors import UsageError

_ATARI_ID = re.compile(r"ALE/.*|.*(NoFrameskip|Deterministic)-v\d")


def is_atari(env_id: str) -> bool:
    return bool(_ATARI_ID.fullmatch(env_id.rpartition(":")[2]))


def env_maker(env_id: str, env_args: Mapping[str, object], vectorized: bool) -> Callable[..., object]:
    """Returns a factory. The id is looked up at once, so the factory also works where it is not registered.

    `module:name` is an id if one exists, and otherwise a class or factory. `module:name()` is never an id.
    """
    module, _, name = env_id.rpartition(":")
    if module and (module.endswith(".py") or not all(part.isidentifier() for part in module.split("."))):
        raise UsageError(
            f"Cannot make {env_id!r}. Name the module as `import` would, as in my_module:{name}."
        )
    if module or is_atari(name):
        _import(module or "ale_py", env_id)
    if module and _is_a_factory(module, name):
        if vectorized:
            raise UsageError(
                f"{env_id} is no registered id. Leave out vectorized (--vectorized). A factory that takes "
                "num_envs may return a vector env."
            )
        return factory_maker(user_code.resolve("env", env_id.removesuffix("()")), env_args, env_id)
    try:
        namespace, bare_name, version = registration.parse_env_id(name)
        if version is None and name not in gymnasium.registry:
            version = registration.find_highest_version(namespace, bare_name)
        spec = gymnasium.spec(registration.get_env_id(namespace, bare_name, version))
    except gymnasium.error.Error as error:
        if game := _pettingzoo_maker(name, env_args):
            return game
        # If the env was registered with old gym, then gym has already been imported.
        if (old_gym := sys.modules.get("gym")) and not isinstance(error, gymnasium.error.DeprecatedEnv):
            try:
                return partial(old_gym.spec(name).make, **env_args)
            except old_gym.error.Error:
                pass
        is_unknown = isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound)
        hint = f" If a module of yours registers it, write my_module:{name}."
        if module:
            hint = f" Nor has {module} a class or function of that name."
        raise UsageError(f"Cannot make {env_id!r}: {error}{hint * is_unknown}") from None
    if vectorized and spec.vector_entry_point is None:
        raise UsageError(f"{spec.id} has no vector env of its own. Leave out vectorized (--vectorized).")
    if vectorized or spec.entry_point is None:
        return partial(_make_vector, spec, env_args)
    return partial(_make_single, spec, env_args)


def factory_maker(
    factory: Callable[..., object], env_args: Mapping[str, Any], name: str
) -> Callable[..., object]:
    """Binds `env_args`. If the factory takes no `render_mode`, the mode is set on the env instead."""
    signature, keywords = inspect.signature(factory), dict(env_args)
    takes_render_mode = any(
        p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values()
    )
    render_mode = None if takes_render_mode else keywords.pop("render_mode", None)
    try:
        # The sampler passes these arguments to a factory of vector envs.
        offered = {
            key: 0
            for key in ("num_envs", "seed", "device")
            if {key, "num_envs"} <= signature.parameters.keys()
        }
        # A decorator may supply arguments itself.
        inspect.signature(factory, follow_wrapped=False).bind(**offered | keywords)
    except TypeError as error:
        raise UsageError(f"Cannot make {name} with the env args {keywords}: {error}") from None
    make = partial(factory, **keywords)
    return update_wrapper(partial(_make_with_render_mode, make, render_mode), make) if render_mode else make


def for_device(make: Callable[..., object], **offered: object) -> Callable[..., object]:
    """For a simulator registered as a single env, binds the `offered` keywords that its entry point takes."""
    if not (isinstance(make, partial) and make.func is _make_single):
        return make
    spec, env_args = make.args
    with _explain_errors(spec, env_args):
        parameters = inspect.signature(_creator(spec.entry_point)).parameters
    return partial(
        _make_single, spec, {key: offered[key] for key in offered if key in parameters} | dict(env_args)
    )


def importable_name(factory: Callable[..., object]) -> str | None:
    """Returns the name that `env_maker` takes for `factory`, or None if other processes cannot import it."""
    if not user_code.is_importable(factory):
        return None
    name = user_code.name_of(factory)
    return f"{name}()" if _specs_named(name.partition(":")[2]) else name


def _pettingzoo_maker(name: str, env_args: Mapping[str, Any]) -> Callable[..., object] | None:
    """Looks in PettingZoo's registry, if that has been imported. The parallel form is the faster."""
    zoo = sys.modules.get("pettingzoo")
    for kind in ("parallel", "aec") if zoo else ():
        if spec := getattr(zoo, f"{kind}_registry", {}).get(name):
            return partial(_make_game, kind, spec, env_args)
    return None


def _make_game(kind: str, spec: object, env_args: Mapping[str, Any]) -> object:
    return user_code.import_module("pettingzoo").make(kind, spec, **env_args)


def _is_a_factory(module: str, name: str) -> bool:
    if name.endswith("()"):
        return True
    try:
        attribute = attrgetter(name)(sys.modules[module])
    except AttributeError:
        return False
    # A user's class CartPole is not gymnasium's CartPole-v1.
    return callable(attribute) and all(
        str(spec.entry_point).startswith("gymnasium.") for spec in _specs_named(name)
    )


def _specs_named(name: str) -> list[registration.EnvSpec]:
    return [spec for spec in gymnasium.registry.values() if (spec.namespace, spec.name) == (None, name)]


def _make_with_render_mode(make: Callable[..., Any], render_mode: str, **keywords: object) -> object:
    env = make(**keywords)
    if render_mode not in getattr(env, "metadata", {}).get("render_modes", ()):
        raise UsageError(
            f"This env cannot draw: it has no render mode {render_mode!r}. If it does, let its factory take "
            "render_mode."
        )
    env.unwrapped.render_mode = render_mode
    return env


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


def _creator(entry_point: object) -> Any:
    return registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _make_single(spec: registration.EnvSpec, env_args: Mapping[str, Any]) -> Env:
    with _explain_errors(spec, env_args):
        creator = _creator(spec.entry_point)
        if isinstance(creator, type) and not is_current(creator):
            spec = dataclasses.replace(spec, entry_point=lambda **kwargs: as_gymnasium(creator(**kwargs)))
        # rlkit checks every step itself, and names the env and the field when it fails.
        return gymnasium.make(spec, **{"disable_env_checker": True, **env_args})


def _make_vector(
    spec: registration.EnvSpec, env_args: Mapping[str, Any], num_envs: int, device: torch.device | None = None
) -> VectorEnv:
    # By default ALE clips rewards and fires on reset. Turn both off, to match the atari preprocessing.
    is_ale = str(spec.vector_entry_point).startswith("ale_py.")
    defaults: dict[str, Any] = {"reward_clipping": False, "use_fire_reset": False} if is_ale else {}
    with _explain_errors(spec, env_args):
        if device and "device" in inspect.signature(_creator(spec.vector_entry_point)).parameters:
            defaults["device"] = device
        return gymnasium.make_vec(spec, num_envs, "vector_entry_point", **defaults | dict(env_args))


@contextmanager
def _explain_errors(spec: registration.EnvSpec, env_args: Mapping[str, object]) -> Iterator[None]:
    """Turns a missing dependency or bad env args into a `UsageError`."""
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        newest = registration.find_highest_version(spec.namespace, spec.name)
        newest_id = registration.get_env_id(spec.namespace, spec.name, newest)
        hint = f" The current version is {newest_id}." if newest_id != spec.id else ""
        raise UsageError(f"Cannot make {spec.id!r}: {' '.join(str(error).split())}{hint}") from error
    except Exception as error:
        # Only a wrong keyword or a refused value is a usage error. Bugs need their traceback.
        if re.search("keyword argument|required positional", str(error)) or (
            env_args and isinstance(error, ValueError | AssertionError)
        ):
            reason = f"{type(error).__name__}: {error.__cause__ or error}"
            raise UsageError(
                f"Cannot make {spec.id!r} with the env args {dict(env_args)}: {reason}"
            ) from error
        raise


def name_in_a_config(env: str | Callable[..., object] | None) -> str | None:
    """Returns an id as it is, and a factory's importable name if it has one."""
    return importable_name(env) if callable(env) else env
