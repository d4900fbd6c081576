"""The device's one queue of work: copies, waits, events and graphs, and the counts of them."""

import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tests.stand_in.memory import is_on_device, is_pinned, unwatched


@dataclass
class Counts:
    syncs: int = 0
    """The times that the host waited for the device. A copy that blocks is one."""
    pinned_uploads: int = 0
    pageable_uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    graph_launches: int = 0
    operations: int = 0
    """Those launched one by one, outside any graph."""

    @property
    def uploads(self):
        return self.pinned_uploads + self.pageable_uploads


@contextmanager
def counted():
    """Gives the `Counts` of this block, in this process."""
    STREAM.counters.append(counts := Counts())
    try:
        yield counts
    finally:
        STREAM.counters.pop()


class Stream:
    def __init__(self):
        self.counters = []
        self.recording = None
        self.error = None
        """That of a failed call, which CUDA keeps for the next operation to raise."""
        self.unfinished = deque()
        """What happens only once the host waits: functions, and events."""

    def count(self, name, amount=1):
        for counts in self.counters:
            setattr(counts, name, getattr(counts, name) + amount)

    def synchronize(self, until=None):
        if self.recording:
            raise RuntimeError("stand-in: the host may not wait for the device while a graph is recorded")
        self.count("syncs")
        self.finish(until)

    def finish(self, until=None):
        with unwatched():
            while self.unfinished:
                if (work := self.unfinished.popleft()) is until:
                    return
                if not isinstance(work, Event):
                    work()

    def wait_stream(self, _):
        pass

    wait_event = wait_stream

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def transfer(self, target, source, non_blocking):
        """Copy between the host and the device."""
        target, source = target.detach(), source.detach()
        is_upload = is_on_device(target)
        uses_pinned = is_pinned(source if is_upload else target)
        if self.recording:
            if not (uses_pinned and non_blocking):
                raise RuntimeError("stand-in: a graph can only record a pinned copy that does not block")
            self.recording.steps.append(lambda: self.transfer(target, source, True))
            return
        if is_upload:
            self.count("pinned_uploads" if uses_pinned else "pageable_uploads")
            self.count("uploaded_bytes", source.nbytes)
        else:
            self.count("downloads")
        # CUDA finishes a download to pageable memory before it returns, whatever was asked.
        if not non_blocking or not (is_upload or uses_pinned):
            self.synchronize()
        target.copy_(source)
        if non_blocking and uses_pinned and is_upload:
            sent = _bytes_of(source).clone()
            self.unfinished.append(lambda: _require_unchanged(source, sent))
        elif non_blocking and uses_pinned:
            arriving = target.clone()
            target.copy_(_garbled(arriving))
            self.unfinished.append(lambda: target.copy_(arriving))


STREAM = Stream()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._time = None

    def record(self, stream=None):
        if self in STREAM.unfinished:
            STREAM.unfinished.remove(self)
        STREAM.unfinished.append(self)
        self._time = time.perf_counter()

    def synchronize(self):
        """It is no sync if an earlier wait has passed this event."""
        if self in STREAM.unfinished:
            STREAM.synchronize(until=self)

    def query(self):
        if self in STREAM.unfinished:
            STREAM.finish(until=self)
        return True

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Graph:
    def __init__(self):
        self.steps, self.generators, self.overwritten = [], [], []

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def replay(self):
        STREAM.count("graph_launches")
        with unwatched(), torch.no_grad():
            for step in self.steps:
                step()


@contextmanager
def recording(graph, pool=None, stream=None, capture_error_mode="global"):
    """Recording runs nothing on CUDA, so what it has changed in place is put back."""
    STREAM.synchronize()
    STREAM.recording = graph
    try:
        yield
    finally:
        STREAM.recording = None
        with unwatched():
            while graph.overwritten:
                tensor, before = graph.overwritten.pop()
                tensor.copy_(before)


def _bytes_of(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _garbled(tensor):
    if tensor.dtype == torch.bool:
        return ~tensor
    return (~_bytes_of(tensor)).view(tensor.dtype).view(tensor.shape)


def _require_unchanged(source, sent):
    if not torch.equal(_bytes_of(source), sent):
        raise RuntimeError("stand-in: pinned memory was changed before the upload from it was waited for")
