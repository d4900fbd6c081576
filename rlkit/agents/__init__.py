"""Agents: the weights that choose actions. They hold no episode state."""

from rlkit.agents.actor_critic import ActorCriticAgent
from rlkit.agents.actor_q import ActorQAgent
from rlkit.agents.base import Actor, Agent
from rlkit.agents.network_agent import NetworkAgent
from rlkit.agents.own_module import OwnModule
from rlkit.agents.q_agent import QAgent

AGENTS: dict[str, type[NetworkAgent]] = {
    agent.kind: agent for agent in (ActorCriticAgent, QAgent, ActorQAgent)
}

__all__ = [
    "AGENTS",
    "Actor",
    "ActorCriticAgent",
    "ActorQAgent",
    "Agent",
    "NetworkAgent",
    "OwnModule",
    "QAgent",
]
