"""Writes settings.md from the settings' declarations. `make docs` runs it, and a test checks the page."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlkit import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, ActorCriticAgent, AlgoSettings, QAgent
from rlkit.agents.settings import MemorySettings, NetworkSettings
from rlkit.algos.off_policy import OffPolicySettings
from rlkit.algos.on_policy import OnPolicySettings
from rlkit.cli.flags import Option, options_of
from rlkit.config.run import RunConfig
from rlkit.settings import Settings

INTRODUCTION = """\
# Settings

Each setting has one name. It is a keyword in Python, a key of `config.toml` and a flag of `rlkit train`:
`minibatch_size=64` for the algo is `minibatch_size = 64` under `[algo]`, and `--algo.minibatch-size 64`.
Settings such as `lr` also take a [schedule](algorithms.md#schedules).

In Python, the sampler takes the settings of the environment and the sampler, `Runner` those of
checkpoints, evaluation and logs, and `train` the limits. [Some defaults](algorithms.md#defaults) differ on
the command line, where `rlkit train ALGO --help` shows them.

An agent or algorithm has the settings of every heading that includes it. If one appears under several, the
most specific heading gives its default.
"""
# Each lists only what it adds to its base class, or changes.
AGENTS = {
    "Every agent": NetworkSettings,
    "ActorCriticAgent and QAgent": MemorySettings,
    "ActorCriticAgent": ActorCriticAgent.Settings,
    "QAgent": QAgent.Settings,
}
ALGORITHMS = {
    "Every algorithm": AlgoSettings,
    "PPO and A2C": OnPolicySettings,
    "PPO": PPO.Settings,
    "A2C": A2C.Settings,
    "Algorithms with a replay": OffPolicySettings,
    "DQN and R2D1": DQN.Settings,
    "R2D1": R2D1.Settings,
    "DDPG, TD3 and SAC": DDPG.Settings,
    "TD3": TD3.Settings,
    "SAC": SAC.Settings,
}


def table(title: str, options: Iterable[Option]) -> str:
    lines = [f"### {title}", "", "| Setting | Meaning |", "|---|---|"]
    for option in options:
        choices = f"One of {option.metavar[1:-1].replace(',', ', ')}. " if "{" in option.metavar else ""
        lines.append(f"| `{option.setting.name}` | {choices}{option.help.replace('**', '^')} |")
    return "\n".join(lines) + "\n"


def additions(kind: type[Settings]) -> list[Option]:
    inherited = {(option.setting.name, option.help) for option in options_of(kind.__bases__[-1])}
    return [option for option in options_of(kind) if (option.setting.name, option.help) not in inherited]


def parts() -> Iterator[str]:
    yield from (INTRODUCTION, "## The run\n")
    for section, options in itertools.groupby(options_of(RunConfig), lambda option: option.section):
        yield table(section.capitalize(), options)
    for heading, kinds in (("Agents", AGENTS), ("Algorithms", ALGORITHMS)):
        yield f"## {heading}\n"
        yield from (table(title, additions(kind)) for title, kind in kinds.items())


PAGE, TEXT = Path(__file__).with_name("settings.md"), "\n".join(parts())

if __name__ == "__main__":
    PAGE.write_text(TEXT, encoding="utf-8")
