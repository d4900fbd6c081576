from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from rlkit import UsageError, plot
from rlkit.cli.main import main
from rlkit.experiments.curves import curves, labels_for
from rlkit.experiments.plots import plot_runs


def fake_run(name, rows, seed=0, lr=0.1, env="A$b$-v0"):
    Path(name).mkdir(parents=True)
    Path(name, "config.toml").write_text(f"env = '{env}'\nseed = {seed}\n[algo]\nlr = {lr}\n")
    Path(name, "progress.csv").write_text(f"steps,seconds,return_mean,lag\n{rows}")
    return Path(name)


def test_seeds_make_one_curve_with_a_band():
    fake_run("all/a", "0,0,,0\n10,1,0,0\n30,2,4,0\n")
    fake_run("all/b", "10,1,2,0\n20,2,10,0\n25,3,1", seed=1)
    fake_run("all/c", "10,5,7,0\n", lr=0.2)
    with pytest.warns(UserWarning, match="all/b ends at 20 steps"):
        seeds, other = curves([Path("all")])
    assert (seeds.label, other.label) == ("algo.lr=0.1 (2 seeds)", "algo.lr=0.2")
    assert [values[[0, -1]].tolist() for values in seeds[1:]] == [[10, 20], [1, 6], [0, 2], [2, 10]]
    assert curves([Path("all/c")], x="seconds")[0].x.tolist() == [5]


def test_the_same_seed_twice_is_not_two_seeds():
    found = curves([fake_run(name, "10,1,0,0\n") for name in "abc"])
    assert [curve.label for curve in found] == ["A$b$-v0", "b", "c"]


def test_png_and_svg_with_the_users_text_as_text():
    run = fake_run("a", "10,1,0,0\n30,2,4,0\n")
    for name in ("out/plot.png", "out/plot.svg"):
        plot_runs([run], Path(name))
    assert Path("out/plot.png").read_bytes().startswith(b"\x89PNG")
    assert "A$b$-v0" in Path("out/plot.svg").read_text()
    assert "Oblique" not in Path("out/plot.svg").read_text()  # the font of maths


@pytest.mark.parametrize(
    ("path", "out", "y", "message"),
    [
        ("a", "p.png", "return", "Did you mean 'return_mean'"),
        ("a", "p.png", "return_mean", "no value of return_mean yet"),
        ("a", "p.txt", "lag", r"\.png or \.svg"),
        ("nowhere", "p.png", "lag", "no run folder"),
    ],
)
def test_mistakes_are_explained(path, out, y, message):
    fake_run("a", "10,1,,0\n")
    with pytest.raises(UsageError, match=message):
        plot_runs([Path(path)], Path(out), y=y)


def test_two_algorithms_are_named_by_that_alone():
    for name, flags in (("a", "ppo"), ("b", "dqn --algo.lr 5e-4"), ("c", "dqn --algo.lr 0.01234567")):
        assert main(f"train {flags} --env CartPole-v1 --iterations 1 --run-dir runs/{name}".split()) == 0
    labels = [
        [curve.label for curve in curves(map(Path, runs), y="episodes")]
        for runs in (["runs/a", "runs/b"], ["runs"])
    ]
    assert labels == [["ppo", "dqn"], ["ppo", "dqn, algo.lr=0.0005", "dqn, algo.lr=0.0123"]]


@pytest.mark.parametrize(
    ("experiments", "labels"),
    [
        ([{"algorithm": "ppo", "env": "A"}, {"algorithm": "dqn", "env": "B"}], ["ppo, A", "dqn, B"]),
        ([{"algo.lr": 0.10001}, {"algo.lr": 0.10002}], ["algo.lr=0.10001", "algo.lr=0.10002"]),
        ([{"env_args": ["a=1", f"b={b}"]} for b in (1, 2)], ["b=1", "b=2"]),
        ([{f"algo.{key}": n for key in "abcde"} for n in (1, 2)], ["algo.a=1, +4 more", "algo.a=2, +4 more"]),
    ],
)
def test_a_label_says_briefly_what_differs(experiments, labels):
    assert labels_for(experiments) == labels


@pytest.mark.parametrize(("n_curves", "name"), [(2, "W" * 300), (45, "short")])
def test_the_legend_fits_and_leaves_the_axes_their_room(n_curves, name):
    plot_runs(
        [fake_run(f"r{i}", "0,1,0,0\n9,2,4,0\n", env=f"{name}{i}") for i in range(n_curves)], Path("p.png")
    )
    ink = np.asarray(Image.open("p.png").convert("L")) < 128
    assert not ink[[0, -1]].any()
    assert not ink[:, [0, -1]].any()
    assert ink.sum(0).max() > 400  # the vertical axis, in pixels


def test_a_file_that_was_not_named_is_replaced_only_if_it_is_a_plot_of_ours(capsys):
    fake_run("a", "10,1,0,0\n")
    Figure().savefig("curves.png")
    own = Path("curves.png").read_bytes()
    assert main(["plot", "a"]) == 2
    assert "rlkit did not draw" in capsys.readouterr().err
    assert Path("curves.png").read_bytes() == own
    assert main(["plot", "a", "--out", "curves.png"]) == 0
    assert main(["plot", "a"]) == 0


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsteps,return_mean\r\n10,1\r\n20,3\r\n,\r\n\r\n",
        '"","steps","return_mean"\n"1",0,\n"2",1e1,1\n"3",20,3',
        "steps, return_mean, notes\n20, 3,\n15, nan,\n10, 1, fine\n",
    ],
)
def test_a_log_is_read_as_people_save_it_and_needs_no_config(text):
    Path("mine").mkdir()
    Path("mine/progress.csv").write_bytes(text.encode())
    (curve,) = curves([Path("mine")])
    assert (curve.label, curve.x.tolist(), curve.mean.tolist()) == ("mine", [10, 20], [1, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps,return_mean\n10,1\n".encode("utf-16"), "Save it as CSV in UTF-8"),
        (b"steps;return_mean\n10;1,5\n", "but with 'steps;return_mean'"),
        (b"steps,return_mean\n10,1\n20,1,5\n", "Line 3 .* not 2 plain numbers"),
        (b'steps,return_mean\n10,"1,5"\n', "Line 2 .* not 2 plain numbers"),
        (b"", "does not begin with the names"),
    ],
)
def test_a_log_that_cannot_be_read_is_explained(content, message):
    (fake_run("a", "") / "progress.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        curves([Path("a")])


def test_plot_takes_one_path_or_several_and_returns_the_figure():
    runs = [fake_run("a", "10,1,0,0\n30,2,4,0\n"), fake_run("b", "10,1,5,0\n", lr=0.2)]
    for given in ("a", runs[0], ("a",)):
        (line,) = plot(given, x="seconds").axes[0].lines
        assert line.get_xydata().tolist() == [[1, 0], [2, 4]]
    assert sorted(Path().iterdir()) == runs
    assert isinstance(figure := plot(["a", runs[1]], out="p.svg"), Figure)
    assert len(figure.axes[0].lines) == 2
    assert "<svg" in Path("p.svg").read_text()
    for mistake in (3, [3], []):
        with pytest.raises(UsageError, match="run"):
            plot(mistake)


def run_with_log(name, log, seed=0):
    run = fake_run(name, "")
    (run / "config.toml").write_text(f"seed = {seed}\nn_envs = 4\ninfo_keys = ['cost']\n")
    (run / "progress.csv").write_text(log)
    return run


def test_only_means_of_training_episodes_lose_their_biased_rows():
    names = "return_mean", "length_mean", "cost_mean", "eval_return_mean", "q_mean", "loss"
    rows = [f"{steps},{even}{',1' * 6}\n" for steps, even in ((10, 0), (20, 0), (30, 4), (40, 8))]
    run = run_with_log("a", f"steps,even_episodes,{','.join(names)}\n{''.join(rows)}")
    assert [curves([run], y=name)[0].x[0] for name in names] == [30, 30, 30, 10, 10, 10]


@pytest.mark.parametrize(
    "log",
    [
        "steps,episodes,return_mean\n10,3,99\n20,4,1\n30,9,2\n",
        "steps,episodes,return_mean,even_episodes\n10,3,99,\n20,4,1,\n30,9,2,4\n",
    ],
)
def test_an_older_log_starts_once_it_has_an_episode_for_each_env(log):
    assert curves([run_with_log("a", log)])[0].mean.tolist() == [1, 2]


def test_runs_too_short_for_unbiased_rows_are_drawn_with_a_warning():
    logs = "10,0,9\n20,0,5\n", "10,4,1\n20,4,3\n", "10,0,1\n20,0,3\n25,4,3\n"
    a, b, c = (run_with_log(f"r{i}", f"steps,even_episodes,return_mean\n{logs[i]}", i) for i in range(3))
    for runs, ends in (([a], [9, 5]), ([a, b], [5, 4]), ([b, c], [1, 3])):
        with pytest.warns(UserWarning, match="leans towards short episodes"):
            assert curves(runs)[0].mean[[0, -1]].tolist() == ends


@pytest.mark.parametrize(
    ("key", "y", "n_curves"),
    [("opponent", "return_mean", 2), ("eval_env", "return_mean", 1), ("eval_env", "eval_return_mean", 2)],
)
def test_runs_that_measure_other_things_are_not_seeds_of_one(key, y, n_curves):
    for seed, name in enumerate("ab"):
        Path(name).mkdir()
        Path(name, "config.toml").write_text(f'seed = {seed}\n{key} = "{name}"')
        Path(name, "progress.csv").write_text(f"steps,{y}\n1,5\n2,6\n")
    assert len(curves([Path("a"), Path("b")], y=y)) == n_curves
