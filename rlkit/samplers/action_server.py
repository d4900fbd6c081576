"""One batched inference for the envs of all workers, and the workers' end of the link to it.

Observations and actions are in shared memory. A link carries one byte each way for a group's row.
"""

import selectors
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlkit.adapters.heartbeat import POLL_SECONDS, Heartbeat, Phase, Stop
from rlkit.agents import Agent
from rlkit.buffers import Array, Tree
from rlkit.samplers.actor import Actor
from rlkit.samplers.collector import Report
from rlkit.system.resources import torch_threads
from rlkit.workers.worker import PeerLost

_OBSERVED, _GO, _CUT = b"o", b"g", b"c"
# Workers meet again after this many rows, which bounds what a slow one has to catch up after a stop.
_MAX_ROWS_APART = 128
_MAX_PATIENCE = 3e-3

Links = Sequence[Mapping[socket.socket, range]]
"""For each group: a socket to every worker with envs in it, and those envs' places in the group."""
Check = Callable[[], object] | None


class ServerLink:
    """A worker's actions, when the server chooses them."""

    seconds = 0.0

    def __init__(self, link: socket.socket, heartbeat: Heartbeat) -> None:
        self._link, self._heartbeat = link, heartbeat

    def observed(self) -> None:
        _send(self._link, _OBSERVED)

    def choose(self, index: int, row: int) -> bool:
        return _receive(self._link, self._heartbeat) == _GO

    def first_states(self) -> dict[int, Array]:
        return {}


class ActionServer:
    """Serves two groups of columns in turn, so that the workers step one while it works on the other.

    While it waits it calls `check(stop)`, which may raise.
    """

    def __init__(
        self,
        groups: Sequence[range],
        links: Links,
        seed: int,
        threads: int,
        heartbeat: Heartbeat,
        check: Callable[[Stop | None], object] | None = None,
    ) -> None:
        self.actor, self._links = Actor(groups, seed, heartbeat), links
        self._threads, self._heartbeat, self._check = threads, heartbeat, check
        self._turns = {
            link: [index for index, members in enumerate(links) if link in members]
            for group in links
            for link in group
        }
        """The groups that each worker asks for, in order, in every row."""
        for link in self._turns:
            link.settimeout(POLL_SECONDS if check else None)

    def serve(self, buffer: Tree, agent: Agent, stop: Stop | None) -> Report:
        """Act for one batch, which the workers have been asked to collect."""
        self.actor.begin(buffer, agent, stop)
        check = partial(self._check, stop) if self._check else None
        # A call for some of a group costs as much as one for all of it, which only a GPU can spare.
        may_part, row = agent.device.type != "cpu" and len(self._turns) > 1, 0
        with torch_threads(min(self._threads, agent.useful_threads)):
            while self._serve_together(row, check):
                row += 1
                if may_part and row < (end := min(self.actor.block_end, row + _MAX_ROWS_APART)):
                    row = self._serve_apart(row, end, stop, check)
        return Report(inference_seconds=self.actor.seconds, states=self.actor.first_states())

    def _serve_together(self, row: int, check: Check) -> bool:
        """One row for all workers. False if the batch ends there."""
        self._heartbeat.cells[Heartbeat.BEATS] += 1
        for index, links in enumerate(self._links):
            for link in links:
                _receive(link, self._heartbeat, check)
            goes_on = self.actor.choose(index, row)
            for link in links:
                _send(link, _GO if goes_on else _CUT)
        return goes_on

    def _serve_apart(self, start: int, end: int, stop: Stop | None, check: Check) -> int:
        """These rows, at each worker's own pace, so that one env's slow reset holds up no other worker.

        Gives the row that all have come to, which is before `end` only after a stop.
        """
        rows = [np.full(sum(map(len, links.values())), start - 1) for links in self._links]
        latest, patience = start - 1, 0.0
        with closing(_Requests(self._turns, start, self._heartbeat, check)) as requests:
            while True:
                end = latest + 1 if stop and stop() else end
                if not (links := requests.next_call(end, patience)):
                    return end
                index = requests.wanted[links[0]].group
                ready = np.zeros(len(rows[index]), bool)
                for link in links:
                    places, row = self._links[index][link], requests.wanted[link].row
                    rows[index][places.start : places.stop], ready[places.start : places.stop] = row, True
                    latest = max(latest, row)
                started = time.perf_counter()
                self.actor.choose_some(index, rows[index], ready)
                # Waiting for the rest is worth as much time as another call would take.
                patience = min(time.perf_counter() - started, _MAX_PATIENCE)
                self._heartbeat.cells[Heartbeat.BEATS] += 1
                for link in links:
                    _send(link, _GO)
                    requests.move_on(link)


class _Request(NamedTuple):
    row: int
    group: int


class _Requests:
    """What each worker is to be given next, and which have asked for it."""

    def __init__(
        self, turns: Mapping[socket.socket, Sequence[int]], row: int, heartbeat: Heartbeat, check: Check
    ) -> None:
        self._turns, self._heartbeat, self._check = turns, heartbeat, check
        self.wanted = {link: _Request(row, groups[0]) for link, groups in turns.items()}
        self._asking: list[socket.socket] = []
        self._selector, self._checked_at = selectors.DefaultSelector(), time.perf_counter()
        for link in turns:
            self._selector.register(link, selectors.EVENT_READ)

    def next_call(self, end: int, patience: float) -> list[socket.socket]:
        """Workers that wait for the same group in rows before `end`. Empty once all have come to `end`."""
        due = {link for link, request in self.wanted.items() if request.row < end}
        self._asking = [link for link in self._asking if link in due]  # after a stop
        since = None
        while due:
            self._listen(due)
            if self._asking:
                group, since = self.wanted[self._asking[0]].group, since or time.perf_counter()
                alike = [link for link in due if self.wanted[link].group == group]
                asking = [link for link in alike if link in self._asking]
                if len(asking) == len(alike) or time.perf_counter() - since >= patience:
                    return asking
        return []

    def move_on(self, link: socket.socket) -> None:
        """It has been answered."""
        _receive(link, self._heartbeat)
        self._asking.remove(link)
        (row, group), groups = self.wanted[link], self._turns[link]
        self.wanted[link] = _Request(row + 1, groups[0]) if group == groups[-1] else _Request(row, groups[-1])

    def close(self) -> None:
        self._selector.close()

    def _listen(self, due: set[socket.socket]) -> None:
        """A request stays unread until it is answered, so any that is left over is there for the next row."""
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.WAITING
        # Patience is too short for a selector's time-out, which is in whole milliseconds.
        events = self._selector.select(0 if self._asking else POLL_SECONDS)
        now = time.perf_counter()
        if self._check and now - self._checked_at >= POLL_SECONDS:
            self._checked_at = now
            self._check()
        for key, _ in events:
            link: Any = key.fileobj
            if link not in due:
                self._selector.unregister(link)
            elif link not in self._asking:
                self._asking.append(link)
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.IDLE


def _send(link: socket.socket, token: bytes) -> None:
    try:
        link.sendall(token)
    except ConnectionError:
        raise PeerLost from None


def _receive(link: socket.socket, heartbeat: Heartbeat, check: Check = None) -> bytes:
    heartbeat.cells[Heartbeat.PHASE] = Phase.WAITING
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
    heartbeat.cells[Heartbeat.PHASE] = Phase.IDLE
    return token
