"""A run's agent, algorithm and own modules: recording them, finding them again, and never taking others."""

import ast
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from rlkit import checks, user_code
from rlkit.adapters import EnvSpec
from rlkit.agents import AGENTS, NetworkAgent, OwnModule
from rlkit.algos import ALGORITHMS
from rlkit.config import trust
from rlkit.config.run import AgentCode
from rlkit.errors import UsageError
from rlkit.settings import (
    made_without_unused,
)

AgentClass = Callable[..., NetworkAgent]
"""A class, or a `functools.partial` of one."""

MODULES = "encoder", "model"
"""The keywords by which an agent takes a module of the user's."""

_BUILT_IN = (*AGENTS.values(), *ALGORITHMS.values())


def own_class(part: Any) -> str | None:
    """The name of an agent's or algo's class. None for one of rlkit's."""
    return None if type(part) in _BUILT_IN else user_code.name_of(type(part))


def can_be_rebuilt(part: Any) -> bool:
    """Whether its class's name and its settings are all that another process needs to make it."""
    if not (isinstance(part, user_code.NotesArguments) and user_code.is_importable(type(part))):
        return False
    takes_settings = own_class(part) is None or inspect.getfullargspec(type(part).__init__).varkw is not None
    return takes_settings and _are_in_a_config(part.arguments, part.settings.declared())  # type: ignore[attr-defined]


def _are_in_a_config(arguments: Iterable[str], settings: Iterable[str]) -> bool:
    return set(arguments) <= {*settings, "device", *MODULES}


def module_names(agent: NetworkAgent) -> dict[str, str]:
    """Of the encoder or model that it was given, if another process can import that."""
    return {role: name for role, name in agent.argument_names.items() if role in MODULES}


def recorded_modules(meta: Mapping[str, Any]) -> dict[str, str]:
    return {role: name for role, name in meta.get("agent_modules", {}).items() if role in MODULES}


def is_instance(part: Any, name: str | None) -> bool:
    """Whether it is of the recorded class, or a subclass. A class may have moved to another module."""
    return _derives_from(type(part), name)


def _derives_from(kind: type, name: str | None) -> bool:
    names = (each.__name__ for each in kind.__mro__ if each not in _BUILT_IN)
    return name is None or name.replace(":", ".").rpartition(".")[2] in names


def algorithm_class(name: str) -> Any:
    if ":" not in checks.text("algorithm", name):
        checks.known("algorithm", [name], [*ALGORITHMS, "module:Class"])
        return ALGORITHMS[name]
    kind = user_code.resolve("algorithm", name)
    if not all(hasattr(kind, each) for each in ("Agent", "Settings", "run_defaults")):
        raise UsageError(f"{name} is not an algorithm. Name a subclass of one, such as of rlkit.PPO.")
    return kind


def agent_class(algorithm: Any, name: str | None) -> Any:
    """The named class, or else the algorithm's own."""
    if name is None:
        return algorithm.Agent
    kind = user_code.resolve("agent class", checks.text("agent_class", name))
    if not _is_subclass(kind, algorithm.Agent):
        raise UsageError(
            f"For {algorithm.__name__}, {name} must be a subclass of {algorithm.Agent.__name__}."
        )
    return kind


def made(kind: Any, first: Any, /, **settings: Any) -> Any:
    """An agent from its spec, or an algo from its agent. A setting that its constructor fixes stands."""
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
    wanted = settings.pop(name)
    part = made(kind, first, **settings)
    if wanted not in (own := getattr(part.settings, name), getattr(plain.Settings(), name)):
        raise UsageError(
            f"{user_code.name_of(plain)} sets {name} to {own} itself, so it cannot be {wanted}. Give that "
            f"value, or make it a default, as in def __init__(self, ..., {name}={own}, **settings)."
        )
    return part


def agent_maker(kind: Any, code: AgentCode) -> Callable[..., Any]:
    """A function of the spec and the settings, for an agent with the encoder or model that `code` names."""
    names = {role: name for role in MODULES if (name := getattr(code, role))}
    if "model" in names and not any("model" in _parameters(each) for each in kind.__mro__):
        raise UsageError(f"A {kind.__name__} takes no whole model of your own. Give an encoder (--encoder).")
    modules = {role: _module(role, name) for role, name in names.items()}

    def make(spec: EnvSpec, **settings: Any) -> NetworkAgent:
        agent: NetworkAgent = made(kind, spec, **modules, **settings)
        agent.argument_names |= names  # a lambda or a partial does not know the name that it has
        return agent

    return make


def _module(role: str, name: str) -> Any:
    if isinstance(found := user_code.resolve(role, name), torch.nn.Module):
        return copy.deepcopy(found)  # since the next agent is to start from the same
    try:
        inspect.signature(found, follow_wrapped=False).bind("spec")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The {role} {name} must be a function or class that takes the env's spec alone: {error}."
        ) from None
    return found


def inherited_code(
    meta: Mapping[str, Any], algorithm: Any, given: AgentCode, trust_code: bool
) -> dict[str, str]:
    """What a run needs beside `given` to take the weights of this checkpoint, as fields of `AgentCode`."""
    if meta["agent_kind"] != algorithm.Agent.kind:
        return {}
    names = {} if given.encoder or given.model else recorded_modules(meta)
    name = meta["agent_class"]
    if not (given.agent_class or _derives_from(algorithm.Agent, name)) and (
        _may_be_imported(name) and _are_in_a_config(meta["agent_arguments"], meta["agent"])
    ):
        names["agent_class"] = name
    trust.require({**meta["config"], **names}, trust_code, names)
    return names


def _parameters(kind: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters


def own_defaults(kind: Any) -> dict[str, Any]:
    """The defaults that the constructors of a subclass and its bases give to settings."""
    names, found = kind.Settings.declared(), dict[str, Any]()
    for each in reversed(kind.__mro__):
        parameters = _parameters(each).values()
        found |= {p.name: p.default for p in parameters if p.name in names and p.default is not p.empty}
    return found


def rebuilt_agent(
    meta: Mapping[str, Any], given: AgentClass | None, module: OwnModule | None, trust_code: bool
) -> NetworkAgent:
    """The agent that a checkpoint's meta describes, with its first weights."""
    base = AGENTS[meta["agent_kind"]]
    bound = given.keywords if isinstance(given, functools.partial) else {}
    role, call = meta["own_module"], meta["agent_arguments"]
    supplied = {*bound, *([] if module is None else [role])}
    names = {each: name for each, name in recorded_modules(meta).items() if each not in supplied}
    recorded = meta["agent_class"]
    make = given or (_defined_here(recorded, base) if recorded else base)
    # All at once, so that a refusal shows every name.
    to_import = names | ({"agent_class": recorded} if not make and _may_be_imported(recorded) else {})
    trust.require({**meta["config"], **to_import}, trust_code, to_import)
    make = make or _imported_class(recorded, base)
    kind = make.func if isinstance(make, functools.partial) else make
    if not _is_subclass(kind, base):
        raise UsageError(f"agent_class must be a subclass of {base.__name__}, not {given!r}.")
    # A constructor of the user's may change what it passes on, so it is called as it was at first.
    as_at_first = call is not None and inspect.getattr_static(kind, "__init__") is not inspect.getattr_static(
        base, "__init__"
    )
    needs_module = role and role not in bound and (not as_at_first or role in call)
    if needs_module and module is None and role not in names:
        raise UsageError(
            f"This run was trained with a custom {role}, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, model=your_{role})."
        )
    if module is not None and not needs_module:
        raise UsageError("This run's agent makes its own model. Leave out model=.")
    settings = meta["agent"]
    if as_at_first:
        call = {name: text for name, text in call.items() if name not in (role, *bound, *names)}
        if lacking := [name for name, text in call.items() if text is None and name != "device"]:
            raise UsageError(
                f"{meta['agent_class']} was given {', '.join(lacking)}, which a checkpoint cannot hold. "
                f"Use rlkit.load_policy(path, agent_class=functools.partial(YourAgent, {lacking[0]}=...))."
            )
        settings = {
            name: "cpu" if name == "device" else ast.literal_eval(text) for name, text in call.items()
        }
    build = functools.partial(made, make, EnvSpec.from_json(meta["spec"]))
    modules = {each: _module(each, name) for each, name in names.items()}
    modules |= {} if module is None else {role: module}
    agent: NetworkAgent = made_without_unused(build, settings | modules)
    agent.argument_names |= names
    agent.settle()
    return agent


def _defined_here(name: str, base: type[NetworkAgent]) -> AgentClass | None:
    """A class that this program has already defined is its own code."""
    module, _, path = name.partition(":")
    found = vars(sys.modules[module]).get(path) if module in sys.modules else None
    return found if _is_subclass(found, base) else None


def _may_be_imported(name: str) -> bool:
    return user_code.package_of(name) != "__main__" and "<" not in name


def _imported_class(name: str, base: type[NetworkAgent]) -> AgentClass:
    found = user_code.resolve("agent class", name) if _may_be_imported(name) else None
    path = name.partition(":")[2]
    if not _is_subclass(found, base):
        raise UsageError(
            f"This run's agent is a {name}, which cannot be imported, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, agent_class={path.rpartition('.')[2]})."
        )
    return found  # type: ignore[return-value]


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
