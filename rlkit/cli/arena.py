"""`rlkit arena`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

from rlkit import checks
from rlkit.adapters.matches import RESULTS
from rlkit.checkpoints.players import load_player
from rlkit.cli import env_choice, flags
from rlkit.cli.tables import print_table, stdout_to_stderr
from rlkit.errors import UsageError
from rlkit.evaluation import arena
from rlkit.settings import Flag


@dataclass(frozen=True, kw_only=True)
class ArenaFlags(env_choice.EnvFlags):
    """Play all pairs of some players from every seat, and give their results and ratings."""

    players: Annotated[tuple[str, ...], Flag.POSITIONAL]
    """Each is a run or checkpoint, a function as module:function, or the word random."""
    games: int = 200
    """How many games each pair plays."""
    stochastic: Annotated[bool, checks.flag] = True
    """Sample a trained policy's actions. Two greedy policies may play the same game every time."""
    workers: int = 0
    """Processes to share the games."""
    json: Annotated[bool, Flag.ON_ONLY] = False
    """Print one JSON object."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(ArenaFlags, args, "arena")
    if len(set(settings.players)) < max(2, len(settings.players)):
        raise UsageError("Name two or more players, each once, as in: rlkit arena runs/a runs/b random")
    loaded = {name: load_player(name, settings.trust_code) for name in settings.players}
    options = settings.shared_options([config for _, config in loaded.values()])
    with stdout_to_stderr() if settings.json else nullcontext():
        results = arena(
            {name: player for name, (player, _) in loaded.items()},
            games=settings.games,
            workers=settings.workers,
            step_limit=settings.step_limit,
            **options,
        )
    if settings.json:
        print(json.dumps({"env": options["env"], **results}))
    else:
        _show(results)


def _show(results: Mapping[str, Any]) -> None:
    lines: list[Sequence[object]] = [["player", "against", "seat", "games", *RESULTS]]
    for pair in results["pairs"]:
        for seat, stats in {"all": pair, **pair["by_seat"]}.items():
            rates = (
                "{:.1%} ({:.1%} to {:.1%})".format(stats[f"{key}_rate"], *stats[f"{key}_interval"])
                for key in RESULTS
            )
            lines.append([pair["first"], pair["second"], seat, stats["games"], *rates])
    print_table(lines, "Results, with 95% intervals")
    lines = [["player", "rating", "95% interval"]]
    for name, stats in results["ratings"].items():
        lines.append([name, f"{stats['rating']:+.0f}", "{:+.0f} to {:+.0f}".format(*stats["interval"])])
    print_table(lines, "Elo ratings")
