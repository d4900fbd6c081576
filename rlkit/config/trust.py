"""Deciding whether a run may import the code that it names. Other people's runs need --trust-code.

The user's own runs are recorded in their home folder, so no file in a run can claim to be trusted. There is
one entry per name and seed. It lists each location at which the name's package was found, with a hash of its
module.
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
from rlkit.algos.schedules import is_import_name
from rlkit.errors import UsageError, warn

# A Ray cluster's replies are unpickled, and the other two would receive the run's data.
_SERVICES = "address", "wandb", "mlflow"
OPPONENT_KEYS = "opponent", "eval_opponent"
CODE_KEYS = (
    "algorithm",
    "agent_class",
    "encoder",
    "model",
    "env",
    "eval_env",
    "preprocess",
    *OPPONENT_KEYS,
    *_SERVICES,
)
"""The config keys that name code, or a service to connect to."""
ENV_KEYS = "env", "eval_env"
_ENVS = gymnasium.Env, gymnasium.vector.VectorEnv


class _Fingerprint(NamedTuple):
    location: str
    sha256: str


def note_own(config: Mapping[str, object], keys: Collection[str] = CODE_KEYS) -> None:
    """Record that the user has run the code that `config` names."""
    for key, name in _names(config, keys).items():
        try:
            _record(_entry(config, name), _fingerprint(key, name))
        except (OSError, RuntimeError) as error:
            warn(f"Cannot record that this run is yours ({error}), so opening it will need --trust-code.")


def require(config: Mapping[str, object], trust_code: bool, keys: Collection[str] = CODE_KEYS) -> None:
    """Raise unless the code that these keys of a stored config name is trusted. Call it before importing."""
    if not trust_code and (reason := refusal(config, keys)):
        raise UsageError(reason)


def require_for_training(config: Mapping[str, Any], trust_code: bool, replaced: Collection[str]) -> None:
    """As `require`, for all that training imports, except the keys that the caller has `replaced`."""
    schedules = named_schedules(config)
    require({**config, **schedules}, trust_code, {*CODE_KEYS, *schedules}.difference(replaced))


def named_schedules(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the algo's settings that name code as module:name, by keys such as algo.lr."""
    return {f"algo.{key}": value for key, value in config.get("algo", {}).items() if is_import_name(value)}


def refusal(config: Mapping[str, object], keys: Collection[str]) -> str | None:
    """Returns the error message if these keys name untrusted code, and otherwise None."""
    untrusted = {key: name for key, name in _names(config, keys).items() if not _is_own(config, key, name)}
    if not untrusted:
        return None
    names = ", ".join(f"{key} = {name!r}" for key, name in untrusted.items())
    return (
        f"This run names code that would run on your machine, or a service to connect to: {names}. "
        "There is no record that you trained it here. If you trust it, pass --trust-code "
        "(trust_code=True in Python)."
    )


def _names(config: Mapping[str, object], keys: Collection[str]) -> dict[str, str]:
    named = {key: name for key in keys if isinstance(name := config.get(key), str)}
    return {key: name for key, name in named.items() if key in _SERVICES or not _is_built_in(key, name)}


def _is_built_in(key: str, name: str) -> bool:
    module, colon, attribute = name.rpartition(":")
    if not colon or user_code.package_of(module) not in user_code.OWN_PACKAGES:
        return not colon
    try:
        resolved = pkgutil.resolve_name(name.removesuffix("()"))
    except (ImportError, AttributeError, ValueError):
        # An env may be named as module:id, which only imports the module. A dotted attribute path is not
        # trusted, because it may resolve later.
        return key in ENV_KEYS and ("." not in attribute or "-" in attribute)
    # Factories get the run's env args, and `gymnasium:make` would import any module that those name.
    if key in ENV_KEYS and not (isinstance(resolved, type) and issubclass(resolved, _ENVS)):
        return False
    # Trusted modules import others, so a name such as `rlkit.system.files:os.system` is not built in.
    return (
        "." not in attribute and user_code.package_of(user_code.name_of(resolved)) in user_code.OWN_PACKAGES
    )


def _is_own(config: Mapping[str, object], key: str, name: str) -> bool:
    with suppress(RuntimeError):  # there is no home folder
        recorded, current = _read_fingerprints(entry := _entry(config, name)), _fingerprint(key, name)
        # Allow a package that is not found: its import will fail, with a more helpful error.
        if any(current.location in (each.location, "") for each in recorded):
            return True
        # The project has moved. Compare hashes, because someone else's run may have the same name and seed.
        if any(each.sha256 == current.sha256 and not os.path.exists(each.location) for each in recorded):
            with suppress(OSError):
                _record(entry, current)  # so that the user can edit the code in its new location
            return True
    return False


def _fingerprint(key: str, name: str) -> _Fingerprint:
    if key in _SERVICES:
        return _Fingerprint("", "")
    return _Fingerprint(user_code.location(name), hashlib.sha256(user_code.source_of(name)).hexdigest())


def _record(entry: Path, fingerprint: _Fingerprint) -> None:
    if fingerprint not in _read_fingerprints(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fingerprint) + "\n")


def _entry(config: Mapping[str, object], name: str) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "rlkit", "own_runs")
    return folder / hashlib.sha256(repr((name, config.get("seed"))).encode()).hexdigest()


def _read_fingerprints(entry: Path) -> list[_Fingerprint]:
    fingerprints = []
    with suppress(OSError):
        for line in entry.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a full disk cut short
                fingerprints.append(_Fingerprint(*json.loads(line)))
    return fingerprints
