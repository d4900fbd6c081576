"""What a runner asks of an algorithm."""

from typing import Any, Protocol

from rlkit.agents import NetworkAgent
from rlkit.buffers import Batch


class Algo(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def agent(self) -> NetworkAgent: ...

    @property
    def settings(self) -> Any:
        """A dataclass of its resolved settings."""

    @property
    def updates(self) -> int:
        """The gradient steps taken so far."""

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a batch, and give figures for the log."""

    def state_dict(self) -> dict[str, Any]:
        """All that it has gathered beside the agent's weights: numbers, arrays and tensors, nested."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
