"""The action server, which runs batched inference for all workers' envs, and the workers' link to it.

Observations and actions are in shared memory. A link carries one byte in each direction per group and row.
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

_OBSERVED, _GO, _END = b"o", b"g", b"c"
# Workers synchronise after this many rows, which limits how far a slow one must catch up after a stop.
_MAX_ROWS_APART = 128
_MAX_WAIT_SECONDS = 3e-3

Links = Sequence[Mapping[socket.socket, range]]
"""For each group: the socket to every worker that has envs in it, and those envs' indices in the group."""
Check = Callable[[], object] | None


class ServerLink:
    """A worker's source of actions when the action server chooses them."""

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
    """Serves two groups of columns in turn, so that workers step one while it runs inference on the other.

    While it waits for workers it calls `check(stop)`, which may raise.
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
        self._worker_groups = {
            link: [index for index, members in enumerate(links) if link in members]
            for group in links
            for link in group
        }
        """The groups that each worker asks for, in order, in every row."""
        for link in self._worker_groups:
            link.settimeout(POLL_SECONDS if check else None)

    def serve(self, buffer: Tree, agent: Agent, stop: Stop | None) -> Report:
        """Choose the actions for one batch, which the workers have already been asked to collect."""
        self.actor.begin(buffer, agent, stop)
        check = partial(self._check, stop) if self._check else None
        # Inference costs as much for part of a group as for all of it. Only a GPU can afford the extra calls.
        may_run_async, row = agent.device.type != "cpu" and len(self._worker_groups) > 1, 0
        with torch_threads(min(self._threads, agent.useful_threads)):
            while self._serve_in_lockstep(row, check):
                row += 1
                if may_run_async and row < (end := min(self.actor.block_end, row + _MAX_ROWS_APART)):
                    row = self._serve_async(row, end, stop, check)
        return Report(inference_seconds=self.actor.seconds, states=self.actor.first_states())

    def _serve_in_lockstep(self, row: int, check: Check) -> bool:
        """Serves one row to all workers. Returns False if the batch ends at this row."""
        self._heartbeat.cells[Heartbeat.BEATS] += 1
        for index, links in enumerate(self._links):
            for link in links:
                _receive(link, self._heartbeat, check)
            continues = self.actor.choose(index, row)
            for link in links:
                _send(link, _GO if continues else _END)
        return continues

    def _serve_async(self, start: int, end: int, stop: Stop | None, check: Check) -> int:
        """Serves these rows at each worker's own pace, so that a slow reset blocks no other worker.

        Returns the row that all workers have reached, which is before `end` only after a stop.
        """
        rows = [np.full(sum(map(len, links.values())), start - 1) for links in self._links]
        furthest_row, max_wait = start - 1, 0.0
        with closing(_Requests(self._worker_groups, start, self._heartbeat, check)) as requests:
            while True:
                end = furthest_row + 1 if stop and stop() else end
                if not (links := requests.next_batch(end, max_wait)):
                    return end
                index = requests.next_request[links[0]].group
                ready = np.zeros(len(rows[index]), bool)
                for link in links:
                    env_indices, row = self._links[index][link], requests.next_request[link].row
                    (
                        rows[index][env_indices.start : env_indices.stop],
                        ready[env_indices.start : env_indices.stop],
                    ) = row, True
                    furthest_row = max(furthest_row, row)
                started = time.perf_counter()
                self.actor.choose_some(index, rows[index], ready)
                # Wait for the other workers only as long as an extra inference call would take.
                max_wait = min(time.perf_counter() - started, _MAX_WAIT_SECONDS)
                self._heartbeat.cells[Heartbeat.BEATS] += 1
                for link in links:
                    _send(link, _GO)
                    requests.advance(link)


class _Request(NamedTuple):
    row: int
    group: int


class _Requests:
    """Tracks the row and group that each worker needs next, and which workers are waiting for actions."""

    def __init__(
        self,
        worker_groups: Mapping[socket.socket, Sequence[int]],
        row: int,
        heartbeat: Heartbeat,
        check: Check,
    ) -> None:
        self._worker_groups, self._heartbeat, self._check = worker_groups, heartbeat, check
        self.next_request = {link: _Request(row, groups[0]) for link, groups in worker_groups.items()}
        self._waiting: list[socket.socket] = []
        self._selector, self._checked_at = selectors.DefaultSelector(), time.perf_counter()
        for link in worker_groups:
            self._selector.register(link, selectors.EVENT_READ)

    def next_batch(self, end: int, max_wait: float) -> list[socket.socket]:
        """Returns workers that wait for the same group in rows before `end`, or [] once all reach `end`."""
        due = {link for link, request in self.next_request.items() if request.row < end}
        self._waiting = [link for link in self._waiting if link in due]  # after a stop
        wait_start = None
        while due:
            self._listen(due)
            if self._waiting:
                group, wait_start = (
                    self.next_request[self._waiting[0]].group,
                    wait_start or time.perf_counter(),
                )
                same_group = [link for link in due if self.next_request[link].group == group]
                waiting = [link for link in same_group if link in self._waiting]
                if len(waiting) == len(same_group) or time.perf_counter() - wait_start >= max_wait:
                    return waiting
        return []

    def advance(self, link: socket.socket) -> None:
        """Consume a request that has been answered, and move the worker to its next group or row."""
        _receive(link, self._heartbeat)
        self._waiting.remove(link)
        (row, group), groups = self.next_request[link], self._worker_groups[link]
        self.next_request[link] = (
            _Request(row + 1, groups[0]) if group == groups[-1] else _Request(row, groups[-1])
        )

    def close(self) -> None:
        self._selector.close()

    def _listen(self, due: set[socket.socket]) -> None:
        """Poll for requests. Each stays unread until it is answered, so leftovers remain for the next row."""
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.WAITING
        # Busy-poll while a worker waits, because a selector's timeout is in whole milliseconds.
        events = self._selector.select(0 if self._waiting else POLL_SECONDS)
        now = time.perf_counter()
        if self._check and now - self._checked_at >= POLL_SECONDS:
            self._checked_at = now
            self._check()
        for key, _ in events:
            link: Any = key.fileobj
            if link not in due:
                self._selector.unregister(link)
            elif link not in self._waiting:
                self._waiting.append(link)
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
