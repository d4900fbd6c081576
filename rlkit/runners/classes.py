"""The classes of a run's agent and algorithm: recording them, finding them again, and never taking others."""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rlkit import checks, unused
from rlkit.adapters import EnvSpec
from rlkit.agents import AGENTS, NetworkAgent, OwnModule
from rlkit.algos import ALGORITHMS
from rlkit.errors import UsageError
from rlkit.system import trust, user_code

AgentClass = Callable[..., NetworkAgent]
"""A class, or a `functools.partial` of one."""

_BUILT_IN = (*AGENTS.values(), *ALGORITHMS.values())


def own_class(part: Any) -> str | None:
    """The name of an agent's or algo's class. None for one of rlkit's."""
    return None if type(part) in _BUILT_IN else user_code.name_of(type(part))


def can_be_rebuilt(part: Any) -> bool:
    """Whether its class's name and its settings are all that another process needs to make it."""
    if own_class(part) is None:
        return True
    if not (user_code.is_importable(type(part)) and isinstance(part, user_code.NotesArguments)):
        return False
    known = {*checks.field_names(part.settings), "device", "encoder", "model"}  # type: ignore[attr-defined]
    return inspect.getfullargspec(type(part).__init__).varkw is not None and part.arguments.keys() <= known


def is_instance(part: Any, name: str | None) -> bool:
    """Whether it is of the recorded class, or a subclass. A class may have moved to another module."""
    names = (kind.__name__ for kind in type(part).__mro__ if kind not in _BUILT_IN)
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
    try:
        return kind(first, **settings)
    except TypeError as error:
        if "argument" not in str(error) or kind in _BUILT_IN:
            raise
        fixed = re.search(r"multiple values for keyword argument '(\w+)'", str(error))
        if not fixed or fixed[1] not in settings.keys() & checks.field_names(kind.Settings):
            raise UsageError(
                f"Cannot make {user_code.name_of(kind)} from a run's settings: {error}. Let its constructor "
                "take **settings and pass them on, or make it yourself in Python."
            ) from error
    name = fixed[1]
    wanted = settings.pop(name)
    part = made(kind, first, **settings)
    if wanted not in (own := getattr(part.settings, name), getattr(kind.Settings(), name)):
        raise UsageError(
            f"{user_code.name_of(kind)} sets {name} to {own} itself, so it cannot be {wanted}. Give that "
            f"value, or make it a default, as in def __init__(self, ..., {name}={own}, **settings)."
        )
    return part


def own_defaults(kind: Any) -> dict[str, Any]:
    """The defaults that the constructors of a subclass and its bases give to settings."""
    names, found = checks.field_names(kind.Settings), dict[str, Any]()
    for each in reversed(kind.__mro__):
        parameters = inspect.signature(each.__init__).parameters.values()
        found |= {p.name: p.default for p in parameters if p.name in names and p.default is not p.empty}
    return found


def rebuilt_agent(
    meta: Mapping[str, Any], given: AgentClass | None, module: OwnModule | None, trust_code: bool
) -> NetworkAgent:
    """The agent that a checkpoint's meta describes, with its first weights."""
    base = AGENTS[meta["agent_kind"]]
    make = given or _recorded_class(meta, base, trust_code)
    kind, bound = (make.func, make.keywords) if isinstance(make, functools.partial) else (make, {})
    if not _is_subclass(kind, base):
        raise UsageError(f"agent_class must be a subclass of {base.__name__}, not {given!r}.")
    # A constructor of the user's may change what it passes on, so it is called as it was at first.
    role, call = meta["own_module"], meta["agent_arguments"]
    as_at_first = call is not None and inspect.getattr_static(kind, "__init__") is not inspect.getattr_static(
        base, "__init__"
    )
    needs_module = role and role not in bound and (not as_at_first or role in call)
    if needs_module and module is None:
        raise UsageError(
            f"This run was trained with a custom {role}, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, model=your_{role})."
        )
    if module is not None and not needs_module:
        raise UsageError("This run's agent makes its own model. Leave out model=.")
    settings = meta["agent"]
    if as_at_first:
        call = {name: text for name, text in call.items() if name not in (role, *bound)}
        if lacking := [name for name, text in call.items() if text is None and name != "device"]:
            raise UsageError(
                f"{meta['agent_class']} was given {', '.join(lacking)}, which a checkpoint cannot hold. "
                f"Use rlkit.load_policy(path, agent_class=functools.partial(YourAgent, {lacking[0]}=...))."
            )
        settings = {
            name: "cpu" if name == "device" else ast.literal_eval(text) for name, text in call.items()
        }
    build = functools.partial(made, make, EnvSpec.from_json(meta["spec"]))
    agent: NetworkAgent = unused.made_without(build, settings | ({role: module} if needs_module else {}))
    agent.settle()
    return agent


def _recorded_class(meta: Mapping[str, Any], base: type[NetworkAgent], trust_code: bool) -> AgentClass:
    if (name := meta["agent_class"]) is None:
        return base
    module, _, path = name.partition(":")
    # One that this program has already defined is its own code.
    found = vars(sys.modules[module]).get(path) if module in sys.modules else None
    if not _is_subclass(found, base) and module != "__main__" and "<" not in path:
        trust.require({**meta["config"], "agent_class": name}, trust_code, ["agent_class"])
        found = user_code.resolve("agent class", name)
    if not _is_subclass(found, base):
        raise UsageError(
            f"This run's agent is a {name}, which cannot be imported, and a checkpoint holds no code. "
            f"Load it in Python with rlkit.load_policy(path, agent_class={path.rpartition('.')[2]})."
        )
    return found  # type: ignore[return-value]


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
