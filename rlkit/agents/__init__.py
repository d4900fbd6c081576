"""Agents: the weights that choose actions. They hold no episode state."""

from rlkit.agents.actor_critic import ActorCriticAgent
from rlkit.agents.base import Actor, Agent
from rlkit.agents.network_agent import NetworkAgent, OwnModule

AGENTS: dict[str, type[NetworkAgent]] = {agent.kind: agent for agent in (ActorCriticAgent,)}

__all__ = ["AGENTS", "Actor", "ActorCriticAgent", "Agent", "NetworkAgent", "OwnModule"]
