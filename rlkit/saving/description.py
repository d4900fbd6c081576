"""What a checkpoint or a saved policy records about its agent, besides the weights."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import gymnasium
import numpy
import torch

from rlkit.adapters.spec import Unavailable
from rlkit.agents import NetworkAgent
from rlkit.config import classes, trust
from rlkit.version import __version__


def describe_agent(agent: NetworkAgent) -> dict[str, Any]:
    """Returns the entries of a checkpoint's meta that are needed to rebuild its agent."""
    return {
        "versions": versions(),
        "agent_kind": agent.kind,
        "agent_class": classes.own_class(agent),
        "agent_arguments": agent.arguments if classes.own_class(agent) else None,
        "agent_modules": classes.module_names(agent),
        "agent": asdict(agent.settings),
        "preprocess": asdict(named) if isinstance(named := agent.spec.preprocess, Unavailable) else named,
        "own_module": agent.own_module,
        "spec": agent.spec.to_json(),
        "value_units": units._asdict() if (units := agent.value_units) else None,
    }


def note_as_own(meta: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> None:
    """Record this checkpoint as the user's own, so that it opens without --trust-code.

    Code that the `inherited` meta names too is left out, so that a copy is trusted only if its source is.
    """
    known = _code_names(inherited) if inherited else {}
    names = {key: name for key, name in _code_names(meta).items() if name != known.get(key)}
    trust.note_own(meta["config"] | names, names)


def _code_names(meta: Mapping[str, Any]) -> dict[str, object]:
    names = {key: meta[key] for key in ("agent_class", "preprocess")}
    return names | classes.recorded_modules(meta) | trust.named_schedules(meta["config"])


def versions() -> dict[str, str]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, gymnasium, numpy)}
    return {"rlkit": __version__, "python": platform.python_version(), **libraries}
