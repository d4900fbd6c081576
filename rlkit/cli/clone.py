"""`rlkit clone`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from rlkit import checks
from rlkit.agents.actor_critic import ActorCriticAgent, ActorCriticSettings
from rlkit.cli import flags
from rlkit.experiments.cloning import CloneSettings, clone
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.runners.config_tables import as_keywords


@dataclass(frozen=True, kw_only=True)
class CloneFlags(CloneSettings):
    """Fit an agent to demonstrations. Go on from it with: rlkit train ppo --env ID --init OUT --steps N"""

    demonstrations: tyro.conf.Positional[Path]
    """What rlkit record wrote."""
    out: Path
    """A new folder for the weights."""
    seed: int | None = None
    """Seed of the first weights and the minibatches. Default: drawn, and recorded."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    agent: ActorCriticSettings = field(default_factory=ActorCriticSettings)


def main(args: Sequence[str]) -> None:
    given = flags.parse(CloneFlags, args, "rlkit clone")
    demonstrations = Demonstrations.load(given.demonstrations)
    options = as_keywords(given.agent)
    options["seed"] = given.seed if given.agent.seed is None else given.agent.seed
    agent = ActorCriticAgent(demonstrations.spec, device=given.device, **options)
    settings = {name: getattr(given, name) for name in checks.field_names(CloneSettings)}
    stats = clone(agent, demonstrations, given.out, **settings)
    print(f"Wrote {given.out}: " + ", ".join(f"{name} {value:.3g}" for name, value in stats.items()))
