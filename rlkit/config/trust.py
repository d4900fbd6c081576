"""Which runs may import the code that they name: the user's own, and any other once they say so.

What is the user's own is recorded in their home folder, so nothing inside a run can claim it. An entry is
for one name in a run with one seed, and lists where that name's package was at the time, with a hash of
its module.
"""

import hashlib
import json
import os
import pkgutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from rlkit import user_code
from rlkit.errors import UsageError, warn

CODE_KEYS = ("algorithm", "agent_class", "encoder", "model", "env", "preprocess", "address")
"""Of a config. A Ray cluster's address is among them, since what a cluster sends back is unpickled."""
_ENVS = gymnasium.Env, gymnasium.vector.VectorEnv


class _Sighting(NamedTuple):
    place: str
    sha256: str


def note_own(config: Mapping[str, Any], keys: Collection[str] = CODE_KEYS) -> None:
    """Record that the user has run what `config` names."""
    for key, name in _names(config, keys).items():
        try:
            _note(_entry(config, name), _sighting(key, name))
        except (OSError, RuntimeError) as error:
            warn(f"Cannot record that this run is yours ({error}), so opening it will need --trust-code.")


def require(config: Mapping[str, Any], trust_code: bool, keys: Collection[str] = CODE_KEYS) -> None:
    """Call before importing what these keys of a stored config name."""
    if not trust_code and (reason := refusal(config, keys)):
        raise UsageError(reason)


def refusal(config: Mapping[str, Any], keys: Collection[str]) -> str | None:
    foreign = {key: name for key, name in _names(config, keys).items() if not _is_own(config, key, name)}
    if not foreign:
        return None
    names = ", ".join(f"{key} = {name!r}" for key, name in foreign.items())
    return (
        f"This run names code that would run on your machine: {names}. There is no record that you trained "
        "it here. If you trust it, pass --trust-code (trust_code=True in Python)."
    )


def _names(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, str]:
    named = {key: name for key in keys if isinstance(name := config.get(key), str)}
    return {key: name for key, name in named.items() if key == "address" or not _is_built_in(key, name)}


def _is_built_in(key: str, name: str) -> bool:
    module, colon, attribute = name.rpartition(":")
    if not colon or user_code.package_of(module) not in user_code.OWN_PACKAGES:
        return not colon
    try:
        found = pkgutil.resolve_name(name.removesuffix("()"))
    except (ImportError, AttributeError, ValueError):
        # A module that is only imported, and then an id. A dotted path may lead somewhere later.
        return key == "env" and ("." not in attribute or "-" in attribute)
    # A factory is called with the run's env args, and `gymnasium:make` would import what those name.
    if key == "env" and not (isinstance(found, type) and issubclass(found, _ENVS)):
        return False
    # Its modules import others, and `rlkit.system.files:os.system` is not its own.
    return "." not in attribute and user_code.package_of(user_code.name_of(found)) in user_code.OWN_PACKAGES


def _is_own(config: Mapping[str, Any], key: str, name: str) -> bool:
    with suppress(RuntimeError):  # there is no home folder
        earlier, now = _sightings(entry := _entry(config, name)), _sighting(key, name)
        # One that is nowhere cannot be imported, and that error is the more helpful.
        if any(now.place in (each.place, "") for each in earlier):
            return True
        # The user has moved their project. A name and a seed alone may well be someone else's too.
        if any(each.sha256 == now.sha256 and not os.path.exists(each.place) for each in earlier):
            with suppress(OSError):
                _note(entry, now)  # so that they may edit it there
            return True
    return False


def _sighting(key: str, name: str) -> _Sighting:
    if key == "address":
        return _Sighting("", "")
    return _Sighting(user_code.location(name), hashlib.sha256(user_code.source_of(name)).hexdigest())


def _note(entry: Path, sighting: _Sighting) -> None:
    if sighting not in _sightings(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.open("a", encoding="utf-8") as file:
            file.write(json.dumps(sighting) + "\n")


def _entry(config: Mapping[str, Any], name: str) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "rlkit", "own_runs")
    return folder / hashlib.sha256(repr((name, config.get("seed"))).encode()).hexdigest()


def _sightings(entry: Path) -> list[_Sighting]:
    found = []
    with suppress(OSError):
        for line in entry.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a full disk cut short
                found.append(_Sighting(*json.loads(line)))
    return found
