"""`rlkit clone`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rlkit.algos import PPO
from rlkit.cli import flags
from rlkit.config import classes
from rlkit.config.run import AgentCode
from rlkit.experiments.cloning import CloneSettings, clone
from rlkit.experiments.demonstrations import Demonstrations
from rlkit.settings import Flag


@dataclass(frozen=True, kw_only=True)
class CloneFlags(AgentCode, CloneSettings):
    """Fit an agent to demonstrations. Go on from it with: rlkit train ppo --env ID --init OUT --steps N"""

    demonstrations: Annotated[Path, Flag.POSITIONAL]
    """What rlkit record wrote."""
    out: Path
    """A new folder for the weights."""
    seed: int | None = None
    """Seed of the first weights and the minibatches. Default: drawn, and recorded."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""


def main(args: Sequence[str]) -> None:
    # The class decides the agent's flags and their defaults, so it is read first.
    named = flags.typed_values(AgentCode, args, "clone", skips_unknown=True).get("agent_class")
    kind = classes.agent_class(PPO, named)
    defaults = kind.Settings(**classes.own_defaults(kind))
    typed = flags.typed_values(CloneFlags, args, "clone", tables={"agent": defaults})
    agent_settings, given = replace(defaults, **typed.pop("agent")), CloneFlags(**typed)
    make_agent = classes.agent_maker(kind, given)
    demonstrations = Demonstrations.load(given.demonstrations)
    seed = given.seed if agent_settings.seed is None else agent_settings.seed
    agent = make_agent(demonstrations.spec, device=given.device, **agent_settings.as_dict() | {"seed": seed})
    stats = clone(agent, demonstrations, given.out, **given.as_dict(only=CloneSettings))
    print(f"Wrote {given.out}: " + ", ".join(f"{name} {value:.3g}" for name, value in stats.items()))
