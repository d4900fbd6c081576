"""The time-out for envs that run in this process."""

from contextlib import AbstractContextManager
from typing import NoReturn

from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, stuck_for
from rlkit.errors import EnvError
from rlkit.system.watchdog import Watchdog


class WatchedPulse(Pulse):
    def __init__(self) -> None:
        super().__init__()
        self._watchdog = Watchdog(POLL_SECONDS)

    def timed(self, timeout: float) -> AbstractContextManager[None]:
        """In this block, raise inside an env's call that takes more than `timeout` seconds."""
        patience = timeout

        def is_stuck() -> bool:
            return self.still_for() > patience and self.place[1] is not Phase.IDLE

        def fail() -> NoReturn:
            nonlocal patience
            if self.place[1] is not Phase.CLOSE:
                raise EnvError(stuck_for(timeout))
            # Closing goes on to the other envs, and must end soon even if all of them are stuck.
            waited, patience = patience, patience / 3
            raise EnvError(
                f"it was given up on after {waited:.2g} s. With timeout=inf it would be waited for"
            )

        self.watch()
        return self._watchdog.watching(is_stuck, fail)
