"""The settings that the built-in agents share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rlkit.errors import UsageError
from rlkit.models.activations import Activation
from rlkit.models.sets import HEAD_SIZE
from rlkit.settings import Count, CountOrZero, OnlyIf, Seed, Settings

_WITH_MEMORY = OnlyIf(lambda settings: settings.recurrent, "without a memory. Set recurrent to lstm or gru")


@dataclass(frozen=True)
class NetworkSettings(Settings):
    section = "agent"

    hidden: tuple[Count, ...] | None = None
    """Widths of each head's hidden layers. Default: 64 64 for PPO and A2C, 128 128 for those in a turn-based
    game and for DQN and R2D1, 256 256 for the rest, and none after a lone CNN."""
    value_hidden: tuple[Count, ...] | None = None
    """Other widths for the value head, the critics, or a dueling agent's state value. Default: hidden."""
    activation: Activation = "relu"
    """Activation of the heads' hidden layers. In Python it may be the torch class, such as nn.GELU."""
    cnn: Literal["nature", "small"] = "nature"
    """The encoder of images. small suits sides of 36 to 64 pixels."""
    grid_cnn: bool = True
    """Encode small grids, such as a board's planes, with convolutions. Otherwise they are flattened."""
    attention: CountOrZero = 0
    """Layers in which candidates, the items of a Sequence or the nodes of a Graph attend to each other."""
    message_passing: CountOrZero = 2
    """Rounds of messages along a Graph's edges. They come before any attention."""
    embedding_size: Count = 64
    """The width of each such item's embedding. Attention has a head for each 16."""
    bfloat16: bool = False
    """Run the layers before the outputs in bfloat16. The weights stay float32."""
    threads: Count | None = None
    """The most torch threads to use. Default: all cores for images and large models, else 1."""
    seed: Seed | None = None
    """Seed of the first weights. Default: the run's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention and self.embedding_size % HEAD_SIZE:
            raise UsageError(
                f"Attention needs an embedding_size that is a multiple of {HEAD_SIZE}, such as 32."
            )


@dataclass(frozen=True)
class MemorySettings(NetworkSettings):
    recurrent: Literal["lstm", "gru"] | None = None
    """Give the agent a memory of its episode."""
    recurrent_size: Annotated[Count, _WITH_MEMORY] = 64
    """The memory's width."""
    previous_action: bool = False
    """Feed the memory the previous action."""
    previous_reward: bool = False
    """Feed the memory the previous reward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.recurrent and (self.previous_action or self.previous_reward):
            raise UsageError("The previous action and reward go into a memory. Set recurrent to lstm or gru.")


FREE_TO_CHANGE = ("seed", "threads", "bfloat16", "log_std")
"""The settings that do not change what trained weights mean."""
