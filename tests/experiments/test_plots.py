from pathlib import Path

import pytest

from rlkit import UsageError
from rlkit.experiments.plots import curves, plot_runs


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
    assert len(curves([fake_run(name, "10,1,0,0\n") for name in "ab"])) == 2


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
