"""Networks, and the modules that turn raw observations into their inputs."""

from rlkit.models.actor_critic import ActorCriticModel
from rlkit.models.features import Encoded, Features
from rlkit.models.inputs import Input, input_for
from rlkit.models.recurrent import Memory, Past

__all__ = ["ActorCriticModel", "Encoded", "Features", "Input", "Memory", "Past", "input_for"]
