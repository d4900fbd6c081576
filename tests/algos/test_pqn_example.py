"""examples/pqn.py as an algorithm of a user's. tests/test_docs_and_examples.py sees that it learns."""

import json
from pathlib import Path

import pytest

from examples.pqn import PQN
from rlkit import Batch
from rlkit.cli.main import main
from tests.algos.test_maths import column, flags
from tests.capture.pairs import Pair, graphs, make


def test_q_lambda_returns_by_hand():
    # Row 4 bootstraps: 1 + 3. Row 3 is terminated. Row 1 is truncated: 2 + 10 / 2. Row 0: 1 + (7 + 4) / 4.
    ends = flags(0, 0, 0, 1, 0), flags(0, 1, 0, 0, 0), flags(1, 1, 0, 1, 1)
    batch = Batch(None, None, None, column(1, 2, 99, 5, 1), *ends, None)
    returns = make(PQN, gamma=0.5, q_lambda=0.5)[1].returns(batch, column(2, 4, 10, 1, 8, 6))
    assert returns[batch.valid].tolist() == [3.75, 7, 5, 4]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")
def test_it_is_captured():
    (pair := Pair(PQN)).assert_alike(updates=2)
    assert graphs(pair.captured) == [1, 1]


def test_it_trains_resumes_and_evaluates_from_the_command_line(capsys):
    train = "train examples.pqn:PQN --env Taxi-v4 --steps 1 --algo.q-lambda 0.5 --run-dir a"
    assert main(train.split()) == 0
    assert main(["resume", "a", "--more-steps", "1"]) == 0
    assert "q_lambda = 0.5" in Path("a/config.toml").read_text()
    capsys.readouterr()
    assert main(["eval", "a", "--episodes", "1", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 1
