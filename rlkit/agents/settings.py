"""The settings that the built-in agents share."""

from dataclasses import dataclass
from typing import Literal

from rlkit import checks, unused
from rlkit.errors import UsageError
from rlkit.models.cnn import CNNS
from rlkit.models.mlp import ACTIVATIONS


@dataclass(frozen=True)
class NetworkSettings:
    hidden: tuple[int, ...] | None = None
    """Widths of each head's hidden layers. Default: 64 64 for PPO and A2C, 128 128 for DQN and R2D1, 256 256
    for the rest, and none after a lone CNN."""
    activation: Literal["tanh", "relu"] = "relu"
    """Activation of the hidden layers."""
    cnn: Literal["nature", "small"] = "nature"
    """The encoder of images. small suits sides of 36 to 64 pixels."""
    grid_cnn: bool = True
    """Encode small grids, such as a board's planes, with convolutions. Otherwise they are flattened."""
    bfloat16: bool = False
    """Run the layers before the outputs in bfloat16. The weights stay float32."""
    threads: int | None = None
    """The most torch threads to use. Default: all cores for images and large models, else 1."""
    seed: int | None = None
    """Seed of the first weights. Default: the run's."""

    def __post_init__(self) -> None:
        checks.choice("activation", self.activation, ACTIVATIONS)
        checks.choice("cnn", self.cnn, CNNS)
        checks.fields(self, checks.seed, "seed")
        checks.fields(self, checks.count, "threads")
        checks.fields(self, checks.flag, "grid_cnn", "bfloat16")
        if self.hidden is not None:
            if not isinstance(self.hidden, list | tuple):
                raise UsageError(f"hidden must be a list of widths, such as (64, 64), not {self.hidden!r}")
            widths = tuple(checks.count("each hidden width", n) for n in self.hidden)
            object.__setattr__(self, "hidden", widths)

    def unused(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class MemorySettings(NetworkSettings):
    recurrent: Literal["lstm", "gru"] | None = None
    """Give the agent a memory of its episode."""
    recurrent_size: int = 64
    """The memory's width."""
    previous_action: bool = False
    """Feed the memory the previous action."""
    previous_reward: bool = False
    """Feed the memory the previous reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.fields(self, checks.count, "recurrent_size")
        checks.fields(self, checks.flag, "previous_action", "previous_reward")
        if self.recurrent is not None:
            checks.choice("recurrent", self.recurrent, ("lstm", "gru"))
        elif self.previous_action or self.previous_reward:
            raise UsageError("The previous action and reward go into a memory. Set recurrent to lstm or gru.")

    def unused(self) -> dict[str, str]:
        return unused.unless(
            self.recurrent, "without a memory. Set recurrent to lstm or gru", "recurrent_size"
        )


FREE_TO_CHANGE = ("seed", "threads", "bfloat16", "log_std")
"""The settings that do not change what trained weights mean."""
