import csv
import importlib
import io
import json
import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit as library
from rlkit import UsageError, arena, evaluate, load_policy, train
from rlkit.adapters.games import from_pettingzoo
from rlkit.adapters.matches import Match
from rlkit.errors import RlkitWarning
from rlkit.evaluation.games import _random_returns, seats_compete
from rlkit.evaluation.ratings import elo, wilson_interval
from rlkit.runners.league import league_odds
from tests.cli.conftest import rlkit  # noqa: F401
from tests.games.toys import TIC_TAC_TOE, Relay, Scripted, first_legal

SMALL = {"n_envs": 4, "horizon": 8, "seed": 0, "quiet": True}
TENSORS = {"env": "rlkit_envs:TensorConnectFour-v0", "env_args": {"players": 2}, "mode": "device"}
LEAGUE = {"env": TIC_TAC_TOE, "opponent": "league", "league_size": 2, "league_every_steps": 100}


def log_of(folder):
    with Path(folder, "progress.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "tests.games.toys:Scripted"},
        {"env": "tests.games.toys:Relay", "critic_state": True},
        LEAGUE | {"agent": {"recurrent": "gru", "previous_reward": True}},
        LEAGUE | {"mode": "cpu", "workers": 2},
        {"env": TIC_TAC_TOE, "opponent": first_legal},
        TENSORS,
    ],
)
def test_a_resumed_game_equals_an_unbroken_one(settings):
    settings = settings | SMALL | {"algo": {"lr": 1e-3}}
    train("ppo", "whole", iterations=9, **settings)
    train("ppo", "parts", iterations=5, **settings)
    with warnings.catch_warnings(action="error", category=RlkitWarning):
        train("ppo", "parts", resume=True, iterations=9, quiet=True)
    whole, parts = (load_policy(run).agent.state_dict() for run in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)
    assert log_of("whole")[-1].get("league_score") == log_of("parts")[-1].get("league_score")


def test_the_league_draws_hard_members_more_and_drops_the_easiest():
    assert league_odds({"a": 0.5, "b": 0.75, "c": 1.0}, 0.5) == pytest.approx(
        {"self": 0.5, "a": 0.125 / 0.3225, "b": 0.03125 / 0.3225, "c": 0.005 / 0.3225}
    )
    with library.SerialSampler(TIC_TAC_TOE, 8, 32, seed=0) as sampler:
        agent = library.ActorCriticAgent(sampler.spec, seed=0)
        league = library.League(sampler, agent, size=2, every_steps=1)
        for _ in range(2):
            before = {name: state[0] for name, state in league.state_dict()["members"].items()}
            batch = sampler.collect(agent)
            agent.model.policy.layers[-1].bias.data += 1
            league.add(batch)
    opponents = {episode.info.get("opponent") for episode in batch.episodes}
    assert opponents == {None, "member 1", "member 2"}
    members = league.state_dict()["members"]
    (newcomer,) = [name for name, (_, _, games) in members.items() if not games]
    (kept,) = members.keys() - {newcomer}
    points = [e.info["win"] + e.info["draw"] / 2 for e in batch.episodes if e.info.get("opponent") == kept]
    assert members[kept][1] >= sum(points) / 2 > 0
    bias = "model.policy.layers.2.bias"
    assert (members[newcomer][0][bias] == 2).all()
    assert torch.equal(members[kept][0][bias], before[kept][bias])


def test_self_play_is_judged_against_a_fixed_opponent(rlkit):  # noqa: F811
    line = "--steps 24000 --seed 0 --n-envs 16 --horizon 32 --algo.epochs 4 --algo.no-compile"
    assert rlkit(f"train ppo --env {TIC_TAC_TOE} {line} --run-dir a")[0] == 0
    rows = [row for row in log_of("a") if row["eval_win_rate"]]
    assert float(rows[-1]["return_mean"]) == 0
    assert float(rows[-1]["eval_win_rate"]) > 0.7
    best = json.loads(rlkit("eval a/best --json")[1])
    assert best["win_rate"] - best["loss_rate"] == pytest.approx(best["return_mean"])
    assert best["win_rate"] > 0.7
    assert json.loads(Path(best["checkpoint"], "meta.json").read_text())["score"]["of"] == "eval_return_mean"

    assert rlkit(f"train ppo --env {TIC_TAC_TOE} --opponent a --iterations 1 --run-dir b")[0] == 0
    assert float(log_of("b")[0]["return_mean"]) < -0.2
    by_default, against_a, against_random = (
        rlkit(f"eval b --episodes 20 --json {flag}")[1] for flag in ("", "--opponent a", "--opponent random")
    )
    assert by_default == against_a != against_random

    results = json.loads(rlkit("arena a b random --games 61 --json")[1])
    assert next(iter(results["ratings"])) == "a"
    assert [[seat["games"] for seat in pair["by_seat"].values()] for pair in results["pairs"]] == [
        [31, 30]
    ] * 3
    assert "player_2" in rlkit("arena a random --games 4")[1]
    assert "a - random, return" in rlkit("compare a random --episodes 10")[1]
    assert rlkit("record a --episodes 5 --out games")[0] == rlkit("clone games --out cloned")[0] == 0
    assert rlkit("export a")[0] == 0


def test_a_team_is_evaluated_as_a_team():
    def name_it(observation):
        return int(observation[1])

    assert evaluate(name_it, Relay, 3).returns == pytest.approx([(6 + 8 + 9) / 3] * 3)
    assert evaluate(name_it, Relay, 3).results == {}
    alone = evaluate(name_it, Relay, 3, opponent=lambda observation: 1 - int(observation[1]))
    assert alone.returns == [2, 3, 4]
    with pytest.raises(UsageError, match="only one agent"):
        evaluate("random", "CartPole-v1", opponent="random")


def test_contests_are_told_from_teams_by_their_returns():
    assert seats_compete([[1, -1], [-1, 1], [0, 0]], False)
    assert seats_compete([[1, 0], [1, 0]], False)
    assert not seats_compete([[3, 3], [5, 5]], True)
    assert not seats_compete([[-20, -22], [-31, -30]], True)
    assert [seats_compete([[0, 0]] * 2, is_turn_based) for is_turn_based in (True, False)] == [True, False]


def test_a_game_that_ends_before_the_policys_turn_counts():
    fold = partial(Scripted, [(0, [-1, 1], {0: "terminated", 1: "terminated"})], 2)
    result = evaluate("random", fold, 4)
    assert (result.returns, result.lengths) == ([-1, 1, -1, 1], [1, 0, 1, 0])
    assert result.results == {"win_rate": 0.5, "draw_rate": 0, "loss_rate": 0.5}
    with pytest.raises(UsageError, match="no seat of the policy got a turn"):
        library.SerialSampler(fold, seats=["p1"])


def test_untrained_players_take_seats_with_different_spaces_in_the_arena():
    (pair,) = arena({"a": "random", "b": lambda observation: 0}, partial(Relay, sizes=(2, 2, 5)), 6)["pairs"]
    assert [seat["games"] for seat in pair["by_seat"].values()] == [1] * 6


def test_the_arena_plays_both_seats():
    players = {"a": first_legal, "b": first_legal}
    (pair,) = arena(players, TIC_TAC_TOE, 10)["pairs"]  # whoever opens takes a diagonal
    assert (pair["wins"], pair["draws"], pair["losses"]) == (5, 0, 5)
    assert [seat["win_rate"] for seat in pair["by_seat"].values()] == [1, 0]
    assert len(arena(players, Scripted, 6)["pairs"][0]["by_seat"]) == 6
    with pytest.raises(UsageError, match="use compare"):
        arena(players, "CartPole-v1")


def test_ratings_and_intervals_worked_out_by_hand():
    # With the extra draw, 7.5 points to 2.5 are odds of 3 to 1.
    assert elo(np.array([[0, 7], [2, 0]])) == pytest.approx(np.array([200, -200]) * math.log10(3))
    ratings = elo(np.array([[0, 1000, 1000], [0, 0, 1000], [0, 0, 0]]))
    assert ratings[0] == pytest.approx(-ratings[2])
    assert 1000 < ratings[0] < 2000
    assert wilson_interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


@pytest.mark.parametrize("settings", [{"env": TIC_TAC_TOE}, TENSORS])
def test_a_person_plays_in_the_terminal(rlkit, monkeypatch, settings):  # noqa: F811
    train("ppo", "a", iterations=1, **settings, **SMALL)
    monkeypatch.setattr("sys.stdin", io.StringIO("nine\n" + "0\n1\n2\n3\n4\n5\n6\n7\n8\n" * 30))
    code, out, _ = rlkit("play a --human")
    assert code == 0
    assert "'nine' is not a legal move" in out
    assert " X" in out
    assert out.splitlines()[-1] in ("You win.", "You lose.", "A draw.")
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert rlkit("play a --human")[0] == 0


def test_pettingzoos_own_ids_and_parallel_envs_work():
    run = train("ppo", env="mpe2:mpe/simple_spread-v4", iterations=1, env_args={"N": 2}, **SMALL)
    assert "eval_return_mean" not in log_of(run)[0]
    assert load_policy(run).spec.game.seats == ("agent_0", "agent_1")
    assert evaluate("random", "pettingzoo:classic/tictactoe-v3", 20, workers=2).results["win_rate"] > 0


@pytest.mark.parametrize(
    ("game", "opponent"),
    [("simple_tag_v4", "random"), ("simple_adversary_v3", "random"), ("simple_spread_v4", "self")],
)
def test_uneven_sides_are_a_contest(game, opponent):
    env = importlib.import_module(f"mpe2.{game}").parallel_env()
    returns = _random_returns(Match(from_pettingzoo(env), (), None))
    assert seats_compete(returns, False) == (opponent == "random")


def test_teammates_and_empty_seats_do_not_take_a_win_away():
    ends = dict.fromkeys(range(4), "terminated")
    teams = partial(Scripted, [(seat, [0] * 4, {}) for seat in range(3)] + [(3, [1, -1, 1, -1], ends)], 4)
    assert evaluate("random", teams, 4).metric("win") == [1, 0, 1, 0]

    class WithASpare(Scripted):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.agents.remove("p2")

    script = [(0, [0, 0, 0], {}), (1, [-1, -2, 0], {0: "terminated", 1: "terminated"})]
    result = evaluate("random", partial(WithASpare, script), 3, opponent="random")
    assert (result.returns, result.metric("win")) == ([-1, -2, -1], [1, 0, 1])


def test_a_game_without_the_policy_cannot_go_on_for_ever():
    script = [(0, [-1, 0], {0: "terminated"})] + [(1, [0, 0], {})] * 20_000
    assert evaluate("random", partial(Scripted, script, 2), 1, seats=["p0"]).results["loss_rate"] == 1
    assert evaluate("random", TIC_TAC_TOE, 4, step_limit=1).results["draw_rate"] == 1


def test_conditions_that_differ_are_refused_or_reported(rlkit):  # noqa: F811
    settings = {"env": TIC_TAC_TOE, "iterations": 1, **SMALL}
    train("ppo", "unmasked", masks=False, **settings)
    train("ppo", "first", seats=["player_1"], opponent="unmasked", **settings)
    assert 0 <= float(log_of("first")[0]["win_mean"]) <= 1
    assert "different opponents or seats" in rlkit("compare first unmasked")[2]
    twins = {name: load_policy("first") for name in "ab"}
    assert list(arena(twins, TIC_TAC_TOE, 2)["pairs"][0]["by_seat"]) == ["player_1", "all but player_1"]
    train("ppo", "unmasked", resume=True, iterations=2, quiet=True)
    with pytest.warns(RlkitWarning, match="opponent's weights are not those"):
        train("ppo", "first", resume=True, iterations=2, quiet=True)
    with pytest.raises(UsageError, match="opponent trained with the preprocessing none"):
        train("ppo", preprocess="pettingzoo.utils:BaseWrapper", opponent="first", **settings)
    with pytest.raises(UsageError, match="same agents"):
        train("ppo", env=Scripted, iterations=1, stages=[{"env_args": {"n_seats": 2}, "steps": 9}])
