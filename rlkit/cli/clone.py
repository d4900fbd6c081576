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
    # Read the agent class first, because it determines the agent's flags and their defaults.
    class_name = flags.typed_values(AgentCode, args, "clone", skips_unknown=True).get("agent_class")
    agent_class = classes.agent_class(PPO, class_name)
    defaults = agent_class.Settings(**classes.own_defaults(agent_class))
    values = flags.typed_values(CloneFlags, args, "clone", tables={"agent": defaults})
    agent_settings, settings = replace(defaults, **values.pop("agent")), CloneFlags(**values)
    make_agent = classes.agent_maker(agent_class, settings)
    demonstrations = Demonstrations.load(settings.demonstrations)
    seed = settings.seed if agent_settings.seed is None else agent_settings.seed
    agent = make_agent(
        demonstrations.spec, device=settings.device, **agent_settings.as_dict() | {"seed": seed}
    )
    stats = clone(agent, demonstrations, settings.out, **settings.as_dict(only=CloneSettings))
    print(f"Wrote {settings.out}: " + ", ".join(f"{name} {value:.3g}" for name, value in stats.items()))
