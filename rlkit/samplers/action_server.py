"""One batched inference for the envs of all workers, and the workers' end of the link to it.

Observations and actions are in shared memory. A link carries one byte each way for a group's row.
"""

import socket
from collections.abc import Callable, Sequence
from functools import partial

from rlkit.adapters.pulse import POLL_SECONDS, Phase, Pulse
from rlkit.agents import Agent
from rlkit.buffers import Array, Tree, pin
from rlkit.samplers.chooser import Chooser, Stop
from rlkit.samplers.collector import Report
from rlkit.system.resources import torch_threads

_OBSERVED, _GO, _CUT = b"o", b"g", b"c"


class PeerLost(Exception):
    """The other end of a link has closed. The pool finds out why."""


class ServerLink:
    """A worker's actions, when the server chooses them."""

    seconds = 0.0

    def __init__(self, link: socket.socket, pulse: Pulse) -> None:
        self._link, self._pulse = link, pulse

    def observed(self) -> None:
        _send(self._link, _OBSERVED)

    def choose(self, index: int, row: int) -> bool:
        return _receive(self._link, self._pulse) == _GO

    def first_states(self) -> dict[int, Array]:
        return {}


class ActionServer:
    """Serves two groups of columns in turn, so that the workers step one while it works on the other.

    `links` has, for each group, a socket to every worker with envs in it. While it waits it calls
    `check(stop)`, which may raise.
    """

    def __init__(
        self,
        groups: Sequence[range],
        links: Sequence[Sequence[socket.socket]],
        seed: int,
        threads: int,
        pulse: Pulse,
        check: Callable[[Stop | None], object] | None = None,
    ) -> None:
        self.chooser, self._links = Chooser(groups, seed, pulse), links
        self._threads, self._pulse, self._check = threads, pulse, check
        for link in {link for group in links for link in group}:
            link.settimeout(POLL_SECONDS if check else None)

    def serve(self, buffer: Tree, agent: Agent, stop: Stop | None) -> Report:
        """Act for one batch, which the workers have been asked to collect."""
        if agent.device.type == "cuda":
            pin(buffer, agent.device)
        self.chooser.begin(buffer, agent, stop)
        check = partial(self._check, stop) if self._check else None
        with torch_threads(min(self._threads, agent.useful_threads)):
            for row in range(len(buffer.valid)):
                self._pulse.cells[Pulse.ROWS] += 1
                for index, links in enumerate(self._links):
                    for link in links:
                        _receive(link, self._pulse, check)
                    goes_on = self.chooser.choose(index, row)
                    for link in links:
                        _send(link, _GO if goes_on else _CUT)
                if not goes_on:
                    break
        return Report(inference_seconds=self.chooser.seconds, states=self.chooser.first_states())


def _send(link: socket.socket, token: bytes) -> None:
    try:
        link.sendall(token)
    except ConnectionError:
        raise PeerLost from None


def _receive(link: socket.socket, pulse: Pulse, check: Callable[[], object] | None = None) -> bytes:
    pulse.cells[Pulse.PHASE] = Phase.WAITING
    while True:
        try:
            token = link.recv(1)
            break
        except TimeoutError:
            if check:
                check()
        except ConnectionError:
            raise PeerLost from None
    if not token:
        raise PeerLost
    pulse.cells[Pulse.PHASE] = Phase.IDLE
    return token
