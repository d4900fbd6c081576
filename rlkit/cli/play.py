"""`rlkit play`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import gymnasium

from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.game_env import GameEnv
from rlkit.adapters.source import preprocessing_of
from rlkit.checkpoints.contents import Checkpoint
from rlkit.cli import env_choice, flags
from rlkit.cli.human import Human, Quit
from rlkit.errors import EnvError, UsageError
from rlkit.evaluation import evaluate
from rlkit.experiments.video import Video
from rlkit.settings import Count, Flag


@dataclass(frozen=True)
class PlayFlags(env_choice.MatchFlags):
    """Watch a trained policy in a window, record it, or play against it."""

    run: Annotated[Path, Flag.POSITIONAL]
    """A run folder for its latest checkpoint, RUN/best, or one checkpoint."""
    episodes: int = 1
    """How many episodes."""
    out: Path | None = None
    """A GIF or MP4 file to write, instead of opening a window."""
    human: Annotated[bool, Flag.ON_ONLY] = False
    """Play a game against the policy, in the terminal."""
    max_frames: Count = 2000
    """The most frames to record."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(PlayFlags, args, "play")
    checkpoint = Checkpoint.read(settings.run)
    options = settings.options(checkpoint.meta["config"])
    if settings.human:
        _play_against(checkpoint, settings, options)
        return
    options |= settings.game_options(checkpoint.meta["config"])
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


def _play_against(checkpoint: Checkpoint, settings: PlayFlags, options: dict[str, Any]) -> None:
    if settings.out or settings.opponent:
        raise UsageError(
            "With --human you are the opponent, in the terminal. Leave out --out and --opponent."
        )
    policy = checkpoint.policy(trust_code=settings.trust_code)
    seats = settings.seats or policy.spec.own_seats
    preprocess = preprocessing_of(policy.spec, options["preprocess"])
    source = EnvSource(
        options["env"], EnvSettings(options["env_args"], preprocess, seats=seats), training=False
    )
    with closing(source.make()) as env:
        if not isinstance(env, GameEnv):
            raise UsageError(f"--human needs a game with several agents, and {source.name} has one.")
        game = env.match.game
        human = Human(
            {
                name: game.spaces(i)[1]
                for i, name in enumerate(game.seats)
                if name not in env.game_spec.own_seats
            }
        )
        if "ansi" in env.metadata.get("render_modes", ()):
            options["env_args"]["render_mode"] = "ansi"

    with suppress(Quit):
        for seed in range(options.pop("seed"), settings.seed + settings.episodes):
            result = evaluate(
                policy, episodes=1, seed=seed, opponent=human, seats=seats, on_step=human.show_the_end,
                timeout=math.inf, step_limit=settings.step_limit, **options,
            )  # fmt: skip
            rates = result.results
            print(
                "You lose." if rates.get("win_rate") else "You win." if rates.get("loss_rate") else "A draw."
            )
