"""Finds the player that a name stands for, on the command line or in a config."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rlkit import user_code
from rlkit.agents.opponents import RANDOM
from rlkit.checkpoints.contents import Checkpoint


def names_a_run(name: object, words: Collection[str] = ()) -> bool:
    """False for "random", for other `words` with a meaning, for module:function, and for any object."""
    if not isinstance(name, str | Path) or name in (RANDOM, *words):
        return False
    return not re.fullmatch(r"[\w.]+:[\w.]+", str(name)) or Path(name).exists()


def load_player(name: Any, trust_code: bool, words: Collection[str] = ()) -> tuple[Any, dict[str, Any]]:
    """Returns a run's policy and config, or a function and no config. Anything else is returned as it is."""
    if names_a_run(name, words):
        checkpoint = Checkpoint.read(name)
        return checkpoint.policy(trust_code=trust_code), checkpoint.meta["config"]
    is_function = isinstance(name, str) and name not in (RANDOM, *words)
    return user_code.resolve("policy", name) if is_function else name, {}
