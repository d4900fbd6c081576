"""`rlkit play`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import gymnasium

from rlkit.checkpoints.contents import Checkpoint
from rlkit.cli import env_choice, flags
from rlkit.errors import EnvError, UsageError
from rlkit.evaluation import evaluate
from rlkit.experiments.video import Video
from rlkit.settings import Count, Flag


@dataclass(frozen=True)
class PlayFlags(env_choice.MatchFlags):
    """Watch a trained policy in a window, or record it."""

    run: Annotated[Path, Flag.POSITIONAL]
    """A run folder for its latest checkpoint, RUN/best, or one checkpoint."""
    episodes: int = 1
    """How many episodes."""
    out: Path | None = None
    """A GIF or MP4 file to write, instead of opening a window."""
    max_frames: Count = 2000
    """The most frames to record."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(PlayFlags, args, "play")
    checkpoint = Checkpoint.read(settings.run)
    options = settings.options(checkpoint.meta["config"])
    options["env_args"]["render_mode"] = "rgb_array" if settings.out else "human"
    with ExitStack() as stack:
        if settings.out:
            video = stack.enter_context(Video(settings.out.expanduser().absolute()))

            def record(env: Any, _: object) -> None:
                video.add(env.render(), env.metadata.get("render_fps") or 30)

            options |= {"on_step": record, "stop": lambda: video.frames >= settings.max_frames}
        try:
            result = evaluate(
                checkpoint.policy(trust_code=settings.trust_code),
                episodes=settings.episodes,
                step_limit=settings.step_limit,
                **options,
            )
        except (EnvError, UsageError, gymnasium.error.DependencyNotInstalled) as error:
            for reason in (error, error.__cause__):
                lacks_a_mode = isinstance(reason, TypeError) and "render_mode" in str(reason)
                if lacks_a_mode or isinstance(reason, gymnasium.error.DependencyNotInstalled):
                    raise UsageError(f"This env cannot draw: {reason}") from None
            raise
    for i, total in enumerate(result.returns):
        ending = f", cut after {result.lengths[i]:,} steps" if result.cut[i] else ""
        print(f"Episode with seed {settings.seed + i}: return {total:.2f}{ending}")
    if settings.out:
        cut = ", cut at --max-frames" if len(result.returns) < settings.episodes else ""
        print(f"Wrote {settings.out}: {video.frames} frames{cut}")
