"""Episode statistics are the same from a list or a table, and from arrays or tensors."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlkit import SerialSampler, Tracker
from rlkit.buffers import Batch, EpisodeTable
from rlkit.buffers.episodes import side_by_side
from rlkit.runners.curriculum import Curriculum
from rlkit.samplers.episode_lengths import EpisodeLengths
from tests.toys import Counter

KEYS = "success", "cost", "crashed", "absent"


def batches(n_envs, horizon, chance, seed=0):
    """With random ends, and their episodes as a table."""
    random, last = np.random.default_rng(seed), np.ones((1, n_envs), bool)
    while True:
        ended = random.random((horizon, n_envs)) < chance
        row, env = ended.nonzero()
        n = len(row)
        values = random.random(n) < 0.5, np.where(random.random(n) < 0.2, np.inf, env), np.ones(n, bool)
        info = {key: (each, random.random(n) < 0.7) for key, each in zip(KEYS, values, strict=False)}
        table = EpisodeTable(random.normal(size=n).astype("f"), random.integers(1, 9, n), info, env, row)
        first, last = np.concatenate([last, ended]), ended[-1:]
        reward, valid = np.zeros(ended.shape, "f"), np.ones_like(ended)
        yield Batch(first, None, reward, reward, ended, ~valid, valid, first, episodes=table)


def figures(row):
    return {name: value for name, value in row.items() if "second" not in name}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("n_envs", "horizon", "chance"), [(1, 9, 0.5), (3, 4, 0.1), (300, 6, 0.6)])
def test_means_are_of_each_envs_latest_episodes(n_envs, horizon, chance, device):
    of_lists, of_tables = Tracker(7, KEYS), Tracker(7, KEYS)
    kept, ended = [[] for _ in range(n_envs)], np.zeros(n_envs)
    for _, batch in zip(range(12), batches(n_envs, horizon, chance), strict=False):
        episodes, counts = list(batch.episodes), batch.terminated.sum(0)
        for episode in episodes:
            kept[episode.env].append(episode)
        if episodes:
            kept = [own[-max(math.ceil(7 / n_envs), counts.min()) :] for own in kept]
        ended += counts
        row = of_lists.add(replace(batch, episodes=episodes))
        on_device = figures(of_tables.add(batch.to(torch.device(device))))
        assert on_device == pytest.approx(figures(row), nan_ok=True)
        assert row["even_episodes"] == n_envs * ended.min()
        if latest := [episode for own in kept for episode in own]:
            assert row["return_mean"] == pytest.approx(np.mean([each.total_reward for each in latest]))
        state, of_tables = of_tables.state_dict(), Tracker(7, KEYS)
        of_tables.load_state_dict(state)
    for flag in ("success", "crashed"):
        assert row[f"{flag}_mean"] == pytest.approx(np.mean([each.info.get(flag, 0) for each in latest]))
    costs = np.array([each.info.get("cost", np.inf) for each in latest])
    assert row["cost_mean"] == pytest.approx(costs[np.isfinite(costs)].mean())
    assert math.isnan(row["absent_mean"])
    assert of_lists.info_keys_seen == of_tables.info_keys_seen == set(KEYS[:3])


def test_a_state_that_lists_its_episodes_loads_whole():
    recent = [[3, [[1.0, 2, {"cost": 4, "crashed": True}], [2.0, 4, {}]]], [2, [[6.0, 9, {"cost": 1.0}]]]]
    tracker = Tracker(4, KEYS)
    tracker.load_state_dict(tracker.state_dict() | {"recent": recent})
    names = "even_episodes", "return_mean", "length_mean", "cost_mean", "crashed_mean"
    assert [tracker.row()[name] for name in names] == [4, 3, 5, 2.5, 1 / 3]
    other = Tracker(4, ["new"])
    other.load_state_dict(tracker.state_dict())
    assert other.row()["return_mean"] == 3
    assert math.isnan(other.row()["new_mean"])


@pytest.mark.parametrize(("rate", "stage"), [(0.25, 1), (0.45, 0)])
def test_a_curriculum_reads_successes_from_a_table_and_from_an_older_state(rate, stage):
    def curriculum():
        return Curriculum(SerialSampler(Counter, 1, 2), [{"env_args": {"length": 2}, "success_rate": rate}])

    new, old = curriculum(), curriculum()
    new.add(next(batches(50, 40, 0.5)).to(torch.device("cpu")))  # 70% say, and half of those succeed
    successes = [[100, [True] * 35 + [False] * 35 + [None] * 30]]
    old.load_state_dict({"stage": 0, "steps": 0, "successes": successes})
    old.add(next(batches(1, 2, 0)))
    assert new.stage == old.stage == stage


def test_episodes_under_way_are_counted_on_tensors():
    lengths, expected = EpisodeLengths(5), np.zeros(5)
    for _, batch in zip(range(9), batches(5, 4, 0.1), strict=False):
        lengths.add(batch.to(torch.device("cpu")))
        for ended in batch.terminated:
            expected = (expected + 1) * ~ended
        assert lengths.state_dict()["under_way"].tolist() == expected.tolist()


def test_the_tables_of_ranks_join_as_their_lists_do():
    tables = [next(batches(3, 5, 0.4, seed)).episodes for seed in range(2)]
    del tables[0].info["cost"]
    listed = side_by_side([list(table) for table in tables], 3)
    assert {episode.env for episode in listed} == set(range(6))
    assert list(side_by_side(tables, 3)) == sorted(listed, key=lambda each: (each.row, each.env))
