"""Networks, and the modules that turn raw observations into their inputs."""

from rlkit.models.actor_critic import ActorCriticModel
from rlkit.models.inputs import Input, input_for

__all__ = ["ActorCriticModel", "Input", "input_for"]
