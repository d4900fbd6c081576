"""Writing an agent's weights, without any training state, as one file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.agents import NetworkAgent
from rlkit.errors import UsageError
from rlkit.saving import file_format
from rlkit.saving.description import describe_agent, note_as_own


def write(
    path: Path,
    agent: NetworkAgent,
    longest_episode: int | None,
    tags: Mapping[str, str],
    origin: Mapping[str, Any] | None,
) -> None:
    """`origin` is the meta of the checkpoint that the agent was loaded from, if any."""
    if path.exists() and not file_format.is_archive(path):
        raise UsageError(f"{path} exists, and is not a saved policy. Choose another path.")
    config = {"algorithm": f"{agent.kind} algorithms", "seed": agent.seed}
    meta: dict[str, Any] = {"steps": 0, "score": None, "tags": {}, "config": config, **describe_agent(agent)}
    if origin:  # its preprocessing is kept by name, even if it was not trusted here
        meta |= {key: origin[key] for key in ("steps", "tags", "config", "preprocess")}
    meta["tags"] = {**meta["tags"], **tags}
    state = {"agent": agent.state_dict(), "sampler": {"longest_episode": longest_episode}}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file_format.write_archive(path, meta, state)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    note_as_own(meta, inherited=origin)
