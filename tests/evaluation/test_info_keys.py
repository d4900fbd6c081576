"""Keys of an episode's last info as metrics."""

import csv
import json
from pathlib import Path

import gymnasium
import pytest
import torch

from rlkit import compare
from rlkit.cli.main import main
from rlkit.errors import RlkitWarning
from tests.toys import Counter

INFO = {"length": 40, "return": 50, "info_length": 60, "q": 70, "eval_return": 80, "fuel": torch.tensor([90])}
LABELS = ["info_length", "info_return", "info_info_length", "info_q", "info_eval_return", "fuel"]


def telling(info=INFO):
    return Counter(change=lambda _, result: [*result[:4], info])


gymnasium.register("Telling-v0", telling)


def test_each_key_gets_a_column_of_its_own(capsys):
    def means(figures, prefix=""):
        return [float(figures[f"{prefix}{name}_mean"]) for name in ("return", *LABELS)]

    keys, expected = f"--info-keys {' '.join(INFO)}", [6, 40, 50, 60, 70, 80, 90]
    line = f"train ppo --env Telling-v0 --iterations 1 --eval-every-steps 1 --run-dir run {keys}"
    assert main(line.split()) == 0
    (row,) = csv.DictReader(Path("run/progress.csv").read_text().splitlines())
    assert (means(row), means(row, "eval_"), row["length_mean"]) == (expected, expected, "3")
    assert main(f"compare run --episodes 1 --out compared {keys}".split()) == 0
    assert means(json.loads(Path("compared/results.json").read_text())["policies"]["run"]) == expected
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "1", "--json"]) == 0
    assert means(json.loads(capsys.readouterr().out)) == expected


def test_asking_for_success_keeps_the_rate_from_is_success():
    with pytest.warns(RlkitWarning, match="'success'"):
        result = compare({"a": "random"}, lambda: telling({"is_success": True}), 2, info_keys=["success"])
    assert result["policies"]["a"]["success_rate"] == 1
