"""Recording a run's agent class, algorithm class and custom modules by name, and loading the same ones."""

import ast
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

import torch

from rlkit import checks, user_code
from rlkit.adapters import EnvSpec
from rlkit.agents import AGENTS, NetworkAgent, OwnModule
from rlkit.algos import ALGORITHMS, Algo
from rlkit.config import trust
from rlkit.config.run import AgentCode
from rlkit.errors import UsageError
from rlkit.settings import made_without_unused

AgentClass = Callable[..., NetworkAgent]
"""A class, or a `functools.partial` of one."""

MODULES = "encoder", "model"
"""The keywords through which an agent takes a custom module."""

_BUILT_IN = (*AGENTS.values(), *ALGORITHMS.values())

_Part = TypeVar("_Part", bound=NetworkAgent | Algo)


def own_class(part: object) -> str | None:
    """Returns the module:name of an agent's or algo's class, or None if the class is built in."""
    return None if type(part) in _BUILT_IN else user_code.name_of(type(part))


def can_be_rebuilt(part: object) -> bool:
    """Returns whether another process can rebuild `part` from only its class's name and its settings."""
    if not (isinstance(part, user_code.NotesArguments) and user_code.is_importable(type(part))):
        return False
    takes_settings = own_class(part) is None or inspect.getfullargspec(type(part).__init__).varkw is not None
    return takes_settings and _fit_in_config(part.arguments, part.settings.declared())  # type: ignore[attr-defined]


def _fit_in_config(arguments: Iterable[str], settings: Iterable[str]) -> bool:
    return set(arguments) <= {*settings, "device", *MODULES}


def module_names(agent: NetworkAgent) -> dict[str, str]:
    """Returns the names of the agent's custom encoder or model, if another process can import them."""
    return {role: name for role, name in agent.argument_names.items() if role in MODULES}


def recorded_modules(meta: Mapping[str, Any]) -> dict[str, str]:
    return {role: name for role, name in meta.get("agent_modules", {}).items() if role in MODULES}


def is_instance(part: object, name: str | None) -> bool:
    """Like `isinstance`, for a recorded class name. The module is ignored, because a class may have moved."""
    return _derives_from(type(part), name)


def _derives_from(kind: type, name: str | None) -> bool:
    names = (each.__name__ for each in kind.__mro__ if each not in _BUILT_IN)
    return name is None or name.replace(":", ".").rpartition(".")[2] in names


def algorithm_class(name: str) -> type[Algo]:
    if ":" not in checks.text("algorithm", name):
        checks.known("algorithm", [name], [*ALGORITHMS, "module:Class"])
        return ALGORITHMS[name]
    kind: type[Algo] = user_code.resolve("algorithm", name)
    if not all(hasattr(kind, each) for each in ("Agent", "Settings", "run_defaults")):
        raise UsageError(f"{name} is not an algorithm. Name a subclass of one, such as of rlkit.PPO.")
    return kind


def agent_class(algorithm: type[Algo], name: str | None) -> type[NetworkAgent]:
    """Returns the named agent class, or the algorithm's default if `name` is None."""
    if name is None:
        return algorithm.Agent
    kind = user_code.resolve("agent class", checks.text("agent_class", name))
    if not _is_subclass(kind, algorithm.Agent):
        raise UsageError(
            f"For {algorithm.__name__}, {name} must be a subclass of {algorithm.Agent.__name__}."
        )
    return kind


def made(kind: Callable[..., _Part], first: EnvSpec | NetworkAgent, /, **settings: object) -> _Part:
    """Builds an agent from its spec, or an algo from its agent.

    If the constructor hard-codes a setting, that value is used. Asking for another non-default value raises.
    """
    plain: Any = kind.func if isinstance(kind, functools.partial) else kind
    try:
        return kind(first, **settings)
    except TypeError as error:
        if "argument" not in str(error) or kind in _BUILT_IN:
            raise
        fixed = re.search(r"multiple values for keyword argument '(\w+)'", str(error))
        if not fixed or fixed[1] not in settings.keys() & plain.Settings.declared():
            raise UsageError(
                f"Cannot make {user_code.name_of(plain)} from a run's settings: {error}. Let its constructor "
                "take **settings and pass them on, or make it yourself in Python."
            ) from error
    name = fixed[1]
    requested = settings.pop(name)
    part = made(kind, first, **settings)
    if requested not in (actual := getattr(part.settings, name), getattr(plain.Settings(), name)):
        raise UsageError(
            f"{user_code.name_of(plain)} sets {name} to {actual} itself, so it cannot be {requested}. Give "
            f"that value, or make it a default, as in def __init__(self, ..., {name}={actual}, **settings)."
        )
    return part


def agent_maker(kind: type[NetworkAgent], code: AgentCode) -> Callable[..., Any]:
    """Returns `make(spec, **settings)`, which builds an agent with the encoder or model that `code` names."""
    names = {role: name for role in MODULES if (name := getattr(code, role))}
    if "model" in names and not any("model" in _parameters(each) for each in kind.__mro__):
        raise UsageError(f"A {kind.__name__} takes no whole model of your own. Give an encoder (--encoder).")
    modules = {role: _module(role, name) for role, name in names.items()}

    def make(spec: EnvSpec, **settings: object) -> NetworkAgent:
        agent = made(kind, spec, **modules, **settings)
        # A lambda or a partial does not know its own name.
        agent.argument_names |= {role: name for role, name in names.items() if _may_be_imported(name)}
        return agent

    return make


def _module(role: str, name: str) -> OwnModule:
    module: OwnModule = user_code.resolve(role, name)
    if isinstance(module, torch.nn.Module):
        return copy.deepcopy(module)  # so that the next agent starts from the same weights
    try:
        inspect.signature(module, follow_wrapped=False).bind("spec")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The {role} {name} must be a function or class that takes the env's spec alone: {error}."
        ) from None
    return module


def inherited_code(
    meta: Mapping[str, Any], algorithm: type[Algo], given: AgentCode, trust_code: bool
) -> dict[str, str]:
    """Returns the `AgentCode` fields that a run needs, besides `given`, to load this checkpoint's weights."""
    if meta["agent_kind"] != algorithm.Agent.kind:
        return {}
    names = {} if given.encoder or given.model else recorded_modules(meta)
    name = meta["agent_class"]
    if not (given.agent_class or _derives_from(algorithm.Agent, name)) and (
        _may_be_imported(name) and _fit_in_config(meta["agent_arguments"], meta["agent"])
    ):
        names["agent_class"] = name
    trust.require({**meta["config"], **names}, trust_code, names)
    return names


def _parameters(kind: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters


def own_defaults(kind: type[NetworkAgent | Algo]) -> dict[str, Any]:
    """Returns the defaults for settings in the constructor signatures of `kind` and its bases."""
    names, defaults = kind.Settings.declared(), dict[str, Any]()
    for each in reversed(kind.__mro__):
        parameters = _parameters(each).values()
        defaults |= {p.name: p.default for p in parameters if p.name in names and p.default is not p.empty}
    return defaults


def rebuilt_agent(
    meta: Mapping[str, Any], given: AgentClass | None, module: OwnModule | None, trust_code: bool
) -> NetworkAgent:
    """Builds the agent that a checkpoint's meta describes, with freshly initialised weights."""
    base = AGENTS[meta["agent_kind"]]
    bound = given.keywords if isinstance(given, functools.partial) else {}
    role, arguments = meta["own_module"], meta["agent_arguments"]
    supplied = {*bound, *([] if module is None else [role])}
    names = {each: name for each, name in recorded_modules(meta).items() if each not in supplied}
    recorded = meta["agent_class"]
    make = given or (_defined_here(recorded, base) if recorded else base)
    # Check all names together, so that a refusal lists every one.
    to_import = names | ({"agent_class": recorded} if not make and _may_be_imported(recorded) else {})
    trust.require({**meta["config"], **to_import}, trust_code, to_import)
    make = make or _imported_class(recorded, base)
    kind = make.func if isinstance(make, functools.partial) else make
    if not _is_subclass(kind, base):
        raise UsageError(f"agent_class must be a subclass of {base.__name__}, not {given!r}.")
    # A custom constructor may change the arguments that it passes on, so call it with the original ones.
    has_custom_init = arguments is not None and (
        inspect.getattr_static(kind, "__init__") is not inspect.getattr_static(base, "__init__")
    )
    needs_module = role and role not in bound and (not has_custom_init or role in arguments)
    if needs_module and module is None and role not in names:
        raise UsageError(
            f"This run was trained with a custom {role}, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, {role}=your_{role})."
        )
    if module is not None and not needs_module:
        raise UsageError("This run's agent makes its own model. Leave out model=.")
    settings = meta["agent"]
    if has_custom_init:
        arguments = {name: text for name, text in arguments.items() if name not in (role, *bound, *names)}
        if missing := [name for name, text in arguments.items() if text is None and name != "device"]:
            raise UsageError(
                f"{meta['agent_class']} was given {', '.join(missing)}, which a checkpoint cannot hold. "
                f"Use rlkit.load_policy(path, agent_class=functools.partial(YourAgent, {missing[0]}=...))."
            )
        settings = {
            name: "cpu" if name == "device" else ast.literal_eval(text) for name, text in arguments.items()
        }
    build = functools.partial(made, make, EnvSpec.from_json(meta["spec"]))
    modules = {each: _module(each, name) for each, name in names.items()}
    modules |= {} if module is None else {role: module}
    agent: NetworkAgent = made_without_unused(build, settings | modules)
    agent.argument_names |= names
    agent.settle()
    return agent


def _defined_here(name: str, base: type[NetworkAgent]) -> AgentClass | None:
    """Returns the class if this program has already defined it. Such a class needs no trust check."""
    module, _, path = name.partition(":")
    kind = vars(sys.modules[module]).get(path) if module in sys.modules else None
    return kind if _is_subclass(kind, base) else None


def _may_be_imported(name: str) -> bool:
    return user_code.package_of(name) != "__main__" and "<" not in name


def _imported_class(name: str, base: type[NetworkAgent]) -> AgentClass:
    kind = user_code.resolve("agent class", name) if _may_be_imported(name) else None
    path = name.partition(":")[2]
    if not _is_subclass(kind, base):
        raise UsageError(
            f"This run's agent is a {name}, which cannot be imported, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, agent_class={path.rpartition('.')[2]})."
        )
    return kind


def _is_subclass(kind: object, base: type[NetworkAgent]) -> TypeGuard[type[NetworkAgent]]:
    return isinstance(kind, type) and issubclass(kind, base)
