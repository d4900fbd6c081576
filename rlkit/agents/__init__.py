"""Agents: the networks that choose actions. They hold no episode state."""

from rlkit.agents.actor_critic import ActorCriticAgent
from rlkit.agents.actor_q import ActorQAgent
from rlkit.agents.base import ActFunction, Agent
from rlkit.agents.network_agent import NetworkAgent
from rlkit.agents.own_modules import OwnModule
from rlkit.agents.q_agent import QAgent

AGENTS: dict[str, type[NetworkAgent]] = {
    agent.kind: agent for agent in (ActorCriticAgent, QAgent, ActorQAgent)
}

__all__ = [
    "AGENTS",
    "ActFunction",
    "ActorCriticAgent",
    "ActorQAgent",
    "Agent",
    "NetworkAgent",
    "OwnModule",
    "QAgent",
]
