"""`rlkit clone`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlkit import checks
from rlkit.algos import PPO
from rlkit.cli import flags
from rlkit.experiments.cloning import CloneSettings, clone
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.runners import classes
from rlkit.runners.config import AgentCode
from rlkit.runners.config_tables import as_keywords


@dataclass(frozen=True, kw_only=True)
class CloneFlags(AgentCode, CloneSettings):
    """Fit an agent to demonstrations. Go on from it with: rlkit train ppo --env ID --init OUT --steps N"""

    demonstrations: tyro.conf.Positional[Path]
    """What rlkit record wrote."""
    out: Path
    """A new folder for the weights."""
    seed: int | None = None
    """Seed of the first weights and the minibatches. Default: drawn, and recorded."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""


def main(args: Sequence[str]) -> None:
    # The class gives the agent's flags and their defaults, so it is read first.
    finder = argparse.ArgumentParser("rlkit clone", add_help=False, allow_abbrev=False)
    finder.add_argument("--agent-class", "--agent_class")
    kind = classes.agent_class(PPO, finder.parse_known_args(args)[0].agent_class)
    defaults = kind.Settings(**classes.own_defaults(kind))
    given = flags.parse(flags.with_tables(CloneFlags, agent=defaults), args, "rlkit clone")
    make_agent = classes.agent_maker(kind, given)
    demonstrations = Demonstrations.load(given.demonstrations)
    options = as_keywords(given.agent)
    options["seed"] = given.seed if given.agent.seed is None else given.agent.seed
    agent = make_agent(demonstrations.spec, device=given.device, **options)
    settings = {name: getattr(given, name) for name in checks.field_names(CloneSettings)}
    stats = clone(agent, demonstrations, given.out, **settings)
    print(f"Wrote {given.out}: " + ", ".join(f"{name} {value:.3g}" for name, value in stats.items()))
