"""Gives a run on a game its opponents, for training and for evaluation."""

from dataclasses import replace
from pathlib import Path

from rlkit.adapters.matches import RESULTS, SELF
from rlkit.checkpoints.players import load_player, names_a_run
from rlkit.config.run import LEAGUE, RunnerSettings
from rlkit.errors import UsageError
from rlkit.evaluation.games import default_opponent_in
from rlkit.runners.league import League
from rlkit.runners.learner import Learner
from rlkit.samplers import Sampler

_WORDS = SELF, LEAGUE


def with_opponents(settings: RunnerSettings, sampler: Sampler) -> RunnerSettings:
    """Fills in the opponents. Self-play in a contest is always evaluated, because its mean return is even."""
    opponent, eval_opponent = settings.opponent, settings.eval_opponent
    if not (game := sampler.spec.game):
        if opponent is not None or eval_opponent is not None:
            raise UsageError(f"{sampler.source.name} has only one agent. Leave out the opponents.")
        return settings
    if opponent is None:
        opponent = "random" if game.own_seats else SELF
    if eval_opponent is None and opponent in _WORDS:
        eval_opponent = "random" if opponent == LEAGUE else default_opponent_in(sampler.source)
        eval_opponent = None if eval_opponent == SELF else eval_opponent
    if eval_opponent == LEAGUE:
        raise UsageError("Evaluation needs a fixed opponent: a run, module:function or random.")
    opponent, eval_opponent = (
        str(Path(name).expanduser().absolute()) if names_a_run(name, _WORDS) else name  # type: ignore[arg-type]
        for name in (opponent, eval_opponent)
    )
    return replace(settings, opponent=opponent, eval_opponent=eval_opponent)


def evaluation_opponent(settings: RunnerSettings, trust_code: bool) -> object:
    name = settings.opponent if settings.eval_opponent is None else settings.eval_opponent
    return load_player(name, trust_code, _WORDS)[0]


def seat_opponents(settings: RunnerSettings, learner: Learner, trust_code: bool) -> League | None:
    """Returns the league, if the run has one."""
    if settings.opponent == LEAGUE:
        agent, size, every = learner.algo.agent, settings.league_size, settings.league_every_steps
        return League(learner.sampler, agent, size, every, learner=learner)
    if settings.opponent == SELF:
        learner.set_opponents({}, {SELF: 1.0})
    elif settings.opponent is not None:
        learner.set_opponents({"opponent": load_player(settings.opponent, trust_code)[0]}, None)
    return None


def summary(settings: RunnerSettings) -> dict[str, object]:
    """Returns the lines about opponents that a run prints as it starts."""
    is_team = settings.opponent == SELF and settings.eval_opponent in (None, SELF)
    named = {
        "opponent": "none: the seats are a team" if is_team else settings.opponent,
        "evaluated vs": settings.eval_opponent,
    }
    return {
        label: each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__)
        for label, each in named.items()
        if each is not None
    }


def result_keys(settings: RunnerSettings) -> tuple[str, ...]:
    """Returns the info keys to log besides the user's. Only a fixed opponent gives results that compare."""
    return () if settings.opponent in (None, *_WORDS) else RESULTS
