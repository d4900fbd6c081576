import csv
import json
from pathlib import Path

import imageio.v2 as imageio
import pytest

from tests.cli.test_cli import same_weights
from tests.runners.test_resume import log_of

TRAIN = "train ppo --env CartPole-v1 --seed 0 --n-envs 2 --horizon 50"


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def test_steps_is_the_total_and_more_steps_the_addition(rlkit):
    rlkit(f"{TRAIN} --iterations 1 --algo.lr linear:1e-2:1e-3:400 --run-dir a")
    for flags, steps in (("", 100), ("--steps 300", 300), ("--more-steps 200", 500), ("--steps 200", 500)):
        code, _, err = rlkit(f"resume a {flags}")
        assert (code, summary("a")["steps"]) == (0, steps)
        assert "stays at 0.001" in err if "more" in flags else not err
    rlkit(f"{TRAIN} --steps 500 --algo.lr linear:1e-2:1e-3:400 --run-dir b")
    assert same_weights("a", "b")
    assert [float(row["lr"]) for row in log_of("a")] == pytest.approx([0.01, 0.00775, 0.0055, 0.00325, 0.001])


def test_the_learning_rate_falls_over_the_steps_unless_it_is_given(rlkit):
    Path("c.toml").write_text("[algo]\nlr = 3e-4\n")
    for run, flags, second in (
        ("a", "", 5.5e-4),
        ("b", "--algo.lr=3e-4", 3e-4),
        ("c", "--config c.toml", 3e-4),
    ):
        rlkit(f"{TRAIN} --steps 200 --run-dir {run} {flags}")
        assert float(log_of(run)[1]["lr"]) == pytest.approx(second)


def test_a_run_is_never_extended_at_a_learning_rate_of_zero(rlkit):
    rlkit(f"{TRAIN} --steps 200 --algo.lr linear:1e-2:0:200 --run-dir a")
    code, _, err = rlkit("resume a --more-steps 200")
    assert code == 2
    assert rlkit(f"resume a --more-steps 200 {err[err.index('--algo.lr') :]}")[0] == 0
    assert float(log_of("a")[2]["lr"]) == 0.005
    assert "has reached 0" in rlkit(f"{TRAIN} --steps 300 --algo.lr linear:1e-2:0:100")[2]


def test_init_takes_only_the_weights(rlkit):
    rlkit("train ppo --env Taxi-v4 --steps 1 --agent.hidden 8 --tags reward_version=1 --run-dir a")
    line = "train ppo --env Taxi-v4 --env-args is_rainy=true --steps 1 --horizon 4 --algo.lr 0"
    line += " --init a --run-dir b"
    assert "reward_version is 2, not 1" in rlkit(f"{line} --tags reward_version=2")[2]
    assert rlkit(f"{line} --tags reward_version=2 --ignore-tags reward_version")[0] == 0
    assert same_weights("a", "b")
    assert (summary("b")["steps"], summary("b")["updates"]) == (32, 4)
    assert rlkit("resume b --more-steps 1")[0] == 0


def test_compare_runs_functions_and_random(rlkit):
    rlkit("train ppo --env rlkit_envs:JobShop-v0 --env-args n_jobs=3 --steps 1 --horizon 4 --run-dir =run")
    Path("rules.py").write_text("def first(observation, mask):\n    return mask.argmax()\n")
    line = "compare =run rules:first random --info-keys makespan"
    code, out, _ = rlkit(f"{line} --episodes 6 --seed 3 --out a --record-steps")
    assert code == 0
    assert "=run - random, return:" in out
    results = json.loads(Path("a/results.json").read_text())
    assert results["seeds"] == [3, 4, 5, 6, 7, 8]
    assert (
        results["policies"]["=run"]["returns"]
        == json.loads(rlkit("eval =run --episodes 6 --seed 3 --json")[1])["returns"]
    )
    with open("a/aggregate.csv") as file:
        table = list(csv.DictReader(file))
    assert [row["policy"] for row in table] == ["'=run", "rules:first", "random"]
    assert all(float(row["makespan_mean"]) == -float(row["return_mean"]) for row in table)
    steps = [json.loads(text) for text in Path("a/steps-2-rules-first.jsonl").read_text().splitlines()]
    assert len(steps) == 6 * 18
    assert [step["step"] for step in steps if "next_observation" in step] == [18] * 6
    assert sum(step["reward"] for step in steps) == sum(results["policies"]["rules:first"]["returns"])

    assert rlkit(f"{line} --manifest a/manifest.json --workers 2 --out b")[0] == 0
    assert json.loads(Path("b/results.json").read_text()) == results
    assert "already holds a comparison" in rlkit(f"{line} --out a")[2]


@pytest.mark.parametrize(
    ("line", "manifest", "message"),
    [
        ("compare random", "", "--env"),
        ("compare nowhere:f --env Taxi-v4", "", "Cannot load the policy"),
        (
            "compare random --env Taxi-v4 --manifest m.json",
            '[{"sed": 1}]',
            "episode 1 of m.json: Unknown key 'sed'",
        ),
        ("compare random --env Taxi-v4 --manifest m.json", "[1, -2]", "episode 2"),
        ("compare random --env Taxi-v4 --manifest m.json", "1,2", "not JSON"),
        ("resume .", "", "no config.toml"),
    ],
)
def test_mistakes_exit_2(rlkit, line, manifest, message):
    Path("m.json").write_text(manifest)
    code, _, err = rlkit(line)
    assert code == 2
    assert message in err


def test_playing_an_env_that_cannot_draw_says_so(rlkit):
    rlkit("train ppo --env rlkit_envs:Recall-v0 --steps 1 --run-dir a")
    code, _, error = rlkit("play a")
    assert (code, "This env cannot draw" in error) == (2, True)


def test_play_plot_and_export(rlkit, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    rlkit(f"{TRAIN} --steps 200 --run-dir a")
    result = json.loads(rlkit("eval a --episodes 1 --json")[1])
    assert f"return {result['return_mean']:.2f}" in rlkit("play a")[1]
    for name in ("a.gif", "a.mp4"):
        assert rlkit(f"play a --out {name} --max-frames 8")[0] == 0
        with imageio.get_reader(name) as reader:
            frames = [frame[..., :3] for frame in reader.iter_data()]
        assert frames[0].shape == (400, 600, 3)
        assert 1 < len(frames) <= 8
    assert rlkit("plot a --x seconds --out a.svg")[0] == 0
    assert "observation float32[N, 4], action int64[N]" in rlkit("export a/best --out a.onnx")[1]
