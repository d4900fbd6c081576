"""The time-out for envs that run in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse, stuck_for
from rlkit.errors import EnvError
from rlkit.system.watchdog import watchdog


@contextmanager
def watched(pulse: Pulse, timeout: float) -> Iterator[None]:
    """Raise inside an env's call that takes more than `timeout` seconds."""
    patience = timeout

    def is_stuck() -> bool:
        return pulse.still_for() > patience and pulse.place[1] is not Phase.IDLE

    def fail() -> NoReturn:
        nonlocal patience
        if pulse.place[1] is not Phase.CLOSE:
            raise EnvError(stuck_for(timeout))
        # Closing goes on to the other envs, and must end soon even if all of them are stuck.
        waited, patience = patience, patience / 3
        raise EnvError(f"it was given up on after {waited:.2g} s. With timeout=inf it would be waited for")

    pulse.watch()
    with watchdog(is_stuck, fail, POLL_SECONDS):
        yield
