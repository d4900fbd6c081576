"""One declaration gives a setting its check, its flag, its help, its TOML key and its line in the docs."""

import math
import runpy
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest

from rlkit import CpuSampler, SerialSampler, UsageError, train
from rlkit.algos import ALGORITHMS
from rlkit.cli import flags
from rlkit.cli.main import main
from rlkit.config.tables import resolve
from rlkit.settings import AUTO, Count, Flag, Fraction, OnlyIf, Settings
from tests.toys import ROOT


@dataclass(frozen=True)
class Base(Settings):
    size: Count = 4
    """How many, in % of all."""
    rate: float = 0.5
    widths: tuple[Count, ...] | None = None
    kind: Literal["a", "b"] = "a"
    fast: bool = AUTO
    """Hurry. Default: if it is large."""
    share: Annotated[Fraction, OnlyIf(lambda own: own.kind == "b", "with kind {0.kind}. Choose b")] = 1.0
    secret: Annotated[int, Flag.HIDDEN] = 0


@dataclass(frozen=True)
class Larger(Base):
    section = "larger ones"

    size: Count = 8


def test_values_come_out_in_their_declared_types():
    settings = Base(size=1e3, rate=2, widths=[2.0, 3], fast=None)
    assert repr(list(settings.as_dict().values())) == "[1000, 2.0, (2, 3), 'a', None, 1.0, 0]"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"size": 0}, "size must be a whole number of at least 1, not 0"),
        ({"size": None}, "size must be a whole number"),
        ({"secret": True}, "secret must be a whole number"),
        ({"rate": "1"}, "rate must be a number"),
        ({"rate": math.nan}, "rate must be a number"),
        ({"widths": 3}, r"widths must be a list, such as \[3\]"),
        ({"widths": [3, 0]}, "each of widths must be a whole number"),
        ({"kind": ["a"]}, "kind must be one of a, b"),
        ({"fast": "yes"}, "fast must be true or false"),
        ({"share": 2}, "share must be a finite number from 0 to 1"),
        ({"sise": 2}, "Did you mean 'size'"),
        ({"share": 0.5}, "share=0.5 does nothing with kind a. Choose b, or leave it out."),
    ],
)
def test_a_bad_value_is_refused_by_name(given, message):
    with pytest.raises(UsageError, match=message):
        Base.from_keywords(given).refuse_unused()


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("", {}),
        ("--size 1_000 --rate -1e-3", {"size": 1000, "rate": -0.001}),
        ("--size=9007199254740993 --rate -inf", {"size": 2**53 + 1, "rate": -math.inf}),
        ("--widths 1e1 2 --kind b", {"widths": [10, 2], "kind": "b"}),
        ("--widths --fast", {"widths": [], "fast": True}),
        ("--widths None --no_fast", {"widths": None, "fast": False}),
        ("--fast False", {"fast": False}),
        ("--fast None", {"fast": None}),
    ],
)
def test_flags_give_only_what_was_typed(line, values):
    assert flags.typed_values(Base, line.split(), "try") == values


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--secret 1", "Unknown flag --secret"),
        ("--siz 1", "Did you mean '--size'"),
        ("--rate fast", "--rate: 'fast' is not a number"),
        ("--size nan", "not a whole number"),
        ("--size", "expected one argument"),
        ("--size 1 2", "'2' belongs to no flag"),
    ],
)
def test_a_bad_flag_is_explained(line, message):
    with pytest.raises(UsageError, match=message):
        flags.parse(Base, line.split(), "try")


def test_help_has_sections_and_one_default_for_each_flag(capsys):
    with pytest.raises(SystemExit):
        flags.typed_values(Larger, ["-h"], "try", tables={"algo": Base(fast=False)})
    shown = " ".join(capsys.readouterr().out.split())
    assert "larger ones: --size N How many, in % of all. Default: 8." in shown
    assert "--fast, --no-fast Hurry. Default: if it is large. --share" in shown
    assert "--algo.fast, --algo.no-fast Hurry. Default: off. --algo.share" in shown


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_flag_of_train_has_help_and_at_most_one_default(algorithm):
    run = resolve({"algorithm": algorithm})[1]
    for settings in (run, run.agent, run.algo):
        for option in flags.options_of(type(settings), settings):
            assert option.help.partition("Default:")[0], option.flags
            assert option.help.count("Default:") <= 1, option.flags


def test_a_users_setting_is_a_flag_a_key_and_checked(capsys):
    Path("mine.py").write_text(
        "import dataclasses, rlkit\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class MySettings(rlkit.PPO.Settings):\n"
        "    n_heads: int = 2\n"
        "class Mine(rlkit.PPO):\n"
        "    Settings = MySettings\n"
    )
    line = "train mine:Mine --env CartPole-v1 --steps 1 --horizon 4 --run-dir a --algo.n-heads 3"
    assert main(line.split()) == 0
    assert tomllib.loads(Path("a/config.toml").read_text())["algo"]["n_heads"] == 3
    with pytest.raises(UsageError, match="n_heads must be a whole number"):
        train("mine:Mine", env="CartPole-v1", steps=1, algo={"n_heads": 2.5})


def test_a_sampler_refuses_the_settings_of_another_mode():
    with pytest.raises(UsageError, match=r"workers=2 does nothing in serial mode.*CpuSampler"):
        SerialSampler("CartPole-v1", workers=2)
    with pytest.raises(UsageError, match="Use GpuSampler"):
        CpuSampler("CartPole-v1", mode="gpu")


def test_the_page_of_settings_is_current():
    script = runpy.run_path(ROOT / "docs/write_settings.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["TEXT"], "Run: make docs"


@dataclass(frozen=True)
class Users(ALGORITHMS["ppo"].Settings):
    lr: float = 1e-3
    gamma: float = 0.9
    layers: Literal[1, 2] = 1
    weight: int | float = 1
    named: tuple[str, float] = ("a", 1.0)
    switches: tuple[bool, ...] = ()
    unknown: "Missing | None" = None  # noqa: F821


def test_a_field_that_is_declared_again_keeps_its_checks():
    assert str(Users(lr="linear:1:0:5").lr) == "linear:1.0:0.0:5"
    with pytest.raises(UsageError, match="gamma"):
        Users(gamma=5)


def test_a_users_own_types_are_read_from_flags():
    args = "--layers 2 --weight 0.5 --named=b 2 --switches True false --compile true"
    given = flags.parse(Users, args.split(), "x")
    read = given.layers, given.weight, given.named, given.switches, given.compile
    assert read == (2, 0.5, ("b", 2.0), (True, False), True)
    for mistake, words in (("--named b 2 3", "takes 2 values"), ("--no-compile False", "takes no value")):
        with pytest.raises(UsageError, match=words):
            flags.parse(Users, mistake.split(), "x")
