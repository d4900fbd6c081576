"""Matches between all pairs of some players, with their rates of winning and their ratings."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlkit import checks
from rlkit.adapters import EnvSettings, EnvSource
from rlkit.adapters.matches import RESULTS
from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.agents.opponents import as_opponent
from rlkit.errors import RlkitError, UsageError
from rlkit.evaluation import ratings
from rlkit.evaluation.evaluation import episode_count, evaluate
from rlkit.evaluation.players import AnyPolicy, spec_of


class _Lineup(NamedTuple):
    player: str
    seats: tuple[str, ...]
    opponent: str
    """Plays all the other seats."""


def arena(
    players: Mapping[str, AnyPolicy],
    env: EnvLike,
    games: int = 200,
    *,
    seed: int = 0,
    stochastic: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Plays `games` games between each pair of the named players, split evenly among the seats.

    Trained policies sample their actions unless `stochastic` is false, because two greedy ones may repeat
    one game. `options` are passed to `evaluate`.

    Returns plain data: `pairs`, with the first player's results and their 95% intervals, in all and by seat;
    and `ratings` on the Elo scale, whose mean is 0.
    """
    if len(players) < 2:
        raise UsageError("An arena needs at least two players, as in: rlkit arena runs/a runs/b random")
    games, seed = episode_count("games", games), checks.seed("seed", seed)
    specs = {name: spec for name, player in players.items() if (spec := spec_of(player))}
    wrappers = {preprocessing_of(spec, options.get("preprocess")) for spec in specs.values()}
    if len(wrappers) > 1:
        raise UsageError("The players trained with different preprocessing. Choose one (--preprocess).")
    options["preprocess"] = (wrappers.pop() if wrappers else options.get("preprocess")) or "none"
    own_seats = {name: spec.own_seats for name, spec in specs.items() if spec.own_seats}
    seats = _seats_of(env, options)

    pairs = []
    for first, second in itertools.combinations(players, 2):
        lineups, by_seat, played = _lineups(first, second, seats, own_seats), {}, 0
        if games < len(lineups):
            raise UsageError(f"A game from each seat takes {len(lineups)} games. Raise games (--games).")
        for lineup, count in zip(lineups, map(len, np.array_split(range(games), len(lineups))), strict=True):
            rival = as_opponent(players[lineup.opponent], stochastic)
            try:
                result = evaluate(
                    players[lineup.player], env, count, seed=seed + played, opponent=rival,  # type: ignore[arg-type]
                    seats=lineup.seats, stochastic=stochastic, **options,
                )  # fmt: skip
            except RlkitError as error:
                error.args = (f"With {lineup.player} against {lineup.opponent}: {error}",)
                raise
            counts = [round(sum(result.metric(key))) for key in RESULTS]
            label = (
                ", ".join(lineup.seats) if lineup.player == first else f"all but {', '.join(lineup.seats)}"
            )
            by_seat[label], played = counts if lineup.player == first else counts[::-1], played + count
        totals = np.sum(list(by_seat.values()), 0).tolist()
        seat_stats = {label: _stats(counts) for label, counts in by_seat.items()}
        pairs.append({"first": first, "second": second, **_stats(totals), "by_seat": seat_stats})
    counts_by_pair = {(pair["first"], pair["second"]): [pair[key] for key in _COUNTS] for pair in pairs}
    return {"games": games, "pairs": pairs, "ratings": ratings.rate(list(players), counts_by_pair)}


_COUNTS = "wins", "draws", "losses"


def _seats_of(env: EnvLike, options: Mapping[str, Any]) -> tuple[str, ...]:
    preprocess = preprocessing_of(None, options["preprocess"])
    settings = EnvSettings(options.get("env_args") or {}, preprocess, options.get("vectorized", False))
    if len(seats := EnvSource(env, settings, training=False).all_seats()) < 2:
        raise UsageError("An arena needs a game with several agents. For one agent, use compare.")
    return seats


def _lineups(
    first: str, second: str, seats: tuple[str, ...], own_seats: Mapping[str, tuple[str, ...]]
) -> list[_Lineup]:
    """A policy that trained for certain seats keeps them. With three or more, each side plays alone."""
    both = (first, second), (second, first)
    if kept := [_Lineup(player, own_seats[player], other) for player, other in both if player in own_seats]:
        fill_the_table = sorted(seat for lineup in kept for seat in lineup.seats) == sorted(seats)
        return kept[:1] if fill_the_table else kept
    orders = both[:1] if len(seats) == 2 else both
    return [_Lineup(player, (seat,), opponent) for player, opponent in orders for seat in seats]


def _stats(counts: Any) -> dict[str, Any]:
    stats = {"games": sum(counts), **dict(zip(_COUNTS, counts, strict=True))}
    for key, count in zip(RESULTS, counts, strict=True):
        stats[f"{key}_rate"] = count / sum(counts)
        stats[f"{key}_interval"] = ratings.wilson_interval(count, sum(counts))
    return stats
