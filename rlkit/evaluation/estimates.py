"""Which of probabilities and values an agent has, and its values in the env's units."""

from collections.abc import Sequence

from torch import Tensor

from rlkit.agents import ActorCriticAgent, Agent, NetworkAgent, QAgent
from rlkit.algos.returns import unrescaled
from rlkit.models import Past


def why_no_probabilities(agent: Agent) -> str | None:
    if isinstance(agent, QAgent):
        return "A Q agent ranks actions by value, and has no probabilities. Use its actions or its values."
    if not (isinstance(agent, ActorCriticAgent) and agent.distribution.has_probabilities):
        return (
            f"This policy has no probabilities for {agent.spec.action_space}. They need discrete actions, "
            "and a distribution that defines probabilities()."
        )
    return None


def why_no_values(agent: Agent) -> str | None:
    if not isinstance(agent, NetworkAgent) or type(agent).estimate_value is NetworkAgent.estimate_value:
        return f"A {type(agent).__name__} has no values, because it does not define estimate_value()."
    if agent.spec.normalizes_rewards:
        return (
            "This agent learned from rewards that a wrapper was normalising, so its values have no fixed "
            "unit. Train without NormalizeReward or VecNormalize: rlkit scales rewards itself."
        )
    if agent.value_units is None:
        return (
            "The units of this agent's values are unknown, as for weights from a bare state_dict. "
            "Train it further, or call agent.set_value_units(scale) with the rewards' divisor."
        )
    return None


def values_of(
    agent: NetworkAgent, observation: Sequence[Tensor], mask: Tensor | None, past: Past | None
) -> Tensor:
    """Returns the values [N] in the env's units."""
    value = agent.estimate_value(observation, mask, past)
    return (unrescaled(value) if agent.values_are_rescaled else value) * agent.value_scale
