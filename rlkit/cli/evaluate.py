"""`rlkit eval`."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlkit.checkpoints.contents import Checkpoint
from rlkit.cli import env_choice, flags
from rlkit.cli.tables import stdout_to_stderr
from rlkit.evaluation import evaluate, metrics
from rlkit.settings import Flag


@dataclass(frozen=True)
class EvalFlags(env_choice.MatchFlags):
    """Run a trained policy for whole episodes, with the env's masks."""

    run: Annotated[Path, Flag.POSITIONAL]
    """A run folder for its latest checkpoint, RUN/best, or one checkpoint."""
    episodes: int = 100
    """How many episodes."""
    n_envs: int | None = None
    """Envs that a trained policy plays side by side. Default: up to 64, as it pays."""
    workers: int = 0
    """Processes to share them."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info whose means to give, beside those that the run logged."""
    json: Annotated[bool, Flag.ON_ONLY] = False
    """Print one JSON object."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(EvalFlags, args, "eval")
    checkpoint = Checkpoint.read(settings.run)
    policy, config = checkpoint.policy(trust_code=settings.trust_code), checkpoint.meta["config"]
    options = settings.options(config) | settings.game_options(config)
    options["step_limit"] = settings.step_limit or config.get("eval_step_limit")
    options["n_envs"] = settings.n_envs or config.get("eval_n_envs")
    with stdout_to_stderr() if settings.json else nullcontext():
        result = evaluate(policy, episodes=settings.episodes, workers=settings.workers, **options)
    keys = [*config.get("info_keys", ()), *settings.info_keys]
    metrics.warn_of_unseen(keys, {key for info in result.infos for key in info})
    means = {
        metrics.label(key): mean for key in keys if not math.isnan(mean := metrics.mean(result.metric(key)))
    }
    if settings.json:
        stats = {f"{key}_mean": mean for key, mean in means.items()}
        stats |= result.results | {
            "episodes": settings.episodes,
            "cut_episodes": result.cut_episodes,
            "return_mean": result.return_mean,
            "return_std": result.return_std,
        }
        episodes = {"returns": result.returns, "lengths": result.lengths, "cut": result.cut}
        print(json.dumps({"env": options["env"], "checkpoint": str(checkpoint.path), **stats, **episodes}))
    else:
        cut = f" ({result.cut_episodes} cut)" if result.cut_episodes else ""
        print(
            f"{options['env']}, {settings.episodes} episodes{cut}: mean return {result.return_mean:.2f} "
            f"(std {result.return_std:.2f}, least {min(result.returns):.2f}, most {max(result.returns):.2f})"
            + "".join(f", {key} {mean:.3g}" for key, mean in means.items())
            + "".join(f", {key.replace('_', ' ')} {rate:.1%}" for key, rate in result.results.items())
        )
