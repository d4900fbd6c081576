"""`rlkit record`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlkit.adapters.padded_spaces import Cap
from rlkit.checkpoints.players import load_player
from rlkit.cli import env_choice, flags
from rlkit.experiments.demonstrations import FIRST_SEED, record
from rlkit.saving.file_format import new_path
from rlkit.settings import Flag, Seed


@dataclass(frozen=True, kw_only=True)
class RecordFlags(env_choice.MatchFlags):
    """Keep a policy's episodes, with their masks, for rlkit clone."""

    policy: Annotated[str, Flag.POSITIONAL]
    """A run or checkpoint, a function as module:function, or the word random."""
    out: Path
    """A new folder."""
    seed: Seed = FIRST_SEED
    episodes: int = 100
    """How many episodes."""
    mask_key: str | None = None
    """The mask's key, for a function. Default: action_mask."""
    duration_key: str | None = None
    """The key of info with each step's duration, if the env's metadata does not name it."""
    max_items: Cap | None = None
    """The most items of a Sequence, or nodes of a Graph. Default: that of the run."""
    max_edges: Cap | None = None
    """The most edges of a Graph. Default: that of the run."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(RecordFlags, args, "record")
    out, (policy, config) = (
        new_path(settings.out).absolute(),
        load_player(settings.policy, settings.trust_code),
    )
    options = settings.options(config) | settings.game_options(config)
    options |= {key: getattr(settings, key) or config.get(key) for key in ("max_items", "max_edges")}
    demonstrations = record(
        policy,
        episodes=settings.episodes,
        mask_key=settings.mask_key,
        duration_key=settings.duration_key,
        step_limit=settings.step_limit,
        **options,
    )
    demonstrations.save(out)
    steps, mean = demonstrations.n_steps, demonstrations.steps.reward.sum() / settings.episodes
    print(f"Wrote {settings.out}: {steps:,} steps of {settings.episodes} episodes, mean return {mean:.2f}")
