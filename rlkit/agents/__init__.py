"""Agents: the weights that choose actions. They hold no episode state."""

from rlkit.agents.actor_critic import ActorCriticAgent, AgentSettings
from rlkit.agents.base import Actor, Agent

__all__ = ["Actor", "ActorCriticAgent", "Agent", "AgentSettings"]
