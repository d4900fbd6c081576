"""Timing trainers beside each other: each has a fresh process, warms up, and then takes turns with the rest.

It imports neither torch nor rlkit, so that importing them counts as start-up.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from typing import NamedTuple

# Graphs are built in these, after capture has begun. An async worker hears of it two batches late.
SETTLING_BATCHES = 3
# Before this, a few lucky episodes can reach a target.
MIN_STEPS_TO_TARGET = 5_000


@dataclass(frozen=True)
class Method:
    rounds: int = 3
    """The timed turns of each trainer, for each seed."""
    seconds: float = 2.0
    """The least length of a turn."""
    seeds: int = 1
    """Each seed has fresh processes, and pays for start-up and warm-up again."""
    patience: float = 0.0
    """After its rounds, a trainer that is short of the target goes on until it has trained this long."""


class Report(NamedTuple):
    """All times are in seconds, and leave out the waits between turns."""

    rate: float
    """Steps a second in the latest turn."""
    start_up: float
    """Until the first batch has been learned from."""
    warm_up: float
    """From then until the first turn."""
    compiling: float
    """What the settling batches took beyond their usual time. It is part of the two above."""
    to_target: float
    """From the first batch on, so with any compiling that comes later."""
    trained: float
    last_return: float


class Reading(NamedTuple):
    seconds: float
    steps: int
    batches: int


class Clock:
    """`next_turn` gets a report, or None after the warm-up. It gives a turn's seconds, or None to stop."""

    def __init__(self, next_turn: Callable[[Report | None], float | None], target: float = math.inf) -> None:
        self._next_turn, self._target, self._zero = next_turn, target, time.perf_counter()
        self._now, self._reached = Reading(0.0, 0, 0), math.inf
        self._first = self._ready = self._warm = self._turn = self._length = None

    def ready(self) -> None:
        """Say that the trainer runs from here on as it will to the end. Only the first call counts."""
        self._ready = self._ready or self._now._replace(seconds=time.perf_counter() - self._zero)

    def tick(self, steps: int, mean_return: float) -> bool:
        """Call it after each batch. True when training should stop."""
        now = self._now = Reading(time.perf_counter() - self._zero, steps, self._now.batches + 1)
        self._first = self._first or now
        if steps >= MIN_STEPS_TO_TARGET and mean_return >= self._target:
            self._reached = min(self._reached, now.seconds)
        if not self._warm:
            if self._ready and now.batches == self._ready.batches + SETTLING_BATCHES:
                self._warm = now
                return self._wait(None)
        elif not self._turn:
            self._turn = now  # a batch late, since async workers sampled that one during the wait
        elif now.seconds - self._turn.seconds >= self._length:
            return self._wait(self._report(mean_return))
        return False

    def _wait(self, report: Report | None) -> bool:
        self._turn, self._length = None, self._next_turn(report)
        self._zero = time.perf_counter() - self._now.seconds
        return self._length is None

    def _report(self, mean_return: float) -> Report:
        seconds, steps, batches = (now - then for now, then in zip(self._now, self._turn, strict=True))
        settling, first = self._warm.seconds - self._ready.seconds, self._first.seconds
        return Report(
            rate=steps / seconds,
            start_up=first,
            warm_up=self._warm.seconds - first,
            compiling=max(0.0, settling - SETTLING_BATCHES * seconds / batches),
            to_target=self._reached - first,
            trained=self._now.seconds - first,
            last_return=mean_return,
        )


Trainer = Callable[[Clock, int], None]
"""Trains with this seed until the clock says to stop."""


def rates(trainer: Trainer, rounds: int, seconds: float) -> list[float]:
    """Steps a second in each round, in this process."""
    found = []

    def next_turn(report: Report | None) -> float | None:
        if report:
            found.append(report.rate)
        return seconds if len(found) < rounds else None

    trainer(Clock(next_turn), 0)
    return found


def in_a_fresh_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fastest(trainers: dict[str, Trainer], method: Method) -> dict[str, Trainer]:
    """Only the fastest of a peer's settings."""
    if len(trainers) == 1:
        return trainers
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        # Twice each, so that one slow moment of the machine does not leave the peer with a poor setting.
        best = max(
            trainers, key=lambda name: max(pool.submit(rates, trainers[name], 2, method.seconds / 8).result())
        )
    return {best: trainers[best]}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_comparisons(works: Iterable[tuple[str, float, dict[str, Trainer]]], method: Method) -> None:
    """For each work: its name, its target return and its trainers, of which the first is the peer."""
    times = "Start-up, s", "Warm-up, s", "Compiling, s", "To target, s"
    print_header("Work", "Trainer", "Steps/s", "Ratio (each round)", *times, "Last return")
    for name, target, trainers in works:
        seeds = [_take_turns(trainers, target, seed, method) for seed in range(method.seeds)]
        timed = {
            label: [report.rate for seed in seeds for report in seed[label][: method.rounds]]
            for label in trainers
        }
        peer = next(iter(trainers))
        for label, own in timed.items():
            ratios = [a / b for a, b in zip(own, timed[peer], strict=True)]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            ratio = "" if label == peer else f"**{statistics.median(ratios):.2f}** ({each})"
            last = Report(*map(statistics.median, zip(*(seed[label][-1] for seed in seeds), strict=True)))
            reached = f"{last.to_target:.1f}" if last.to_target < math.inf else f"over {last.trained:.0f}"
            print_row(
                name,
                label,
                f"{statistics.median(own):,.0f}",
                ratio,
                *(f"{seconds:.1f}" for seconds in (last.start_up, last.warm_up, last.compiling)),
                reached if target < math.inf else "",
                f"{last.last_return:.1f}",
            )


def _take_turns(
    trainers: dict[str, Trainer], target: float, seed: int, method: Method
) -> dict[str, list[Report]]:
    with ExitStack() as stack:
        turns = {
            label: stack.enter_context(_warmed_up(each, target, seed)) for label, each in trainers.items()
        }
        reports = {label: [] for label in trainers}
        for _ in range(method.rounds):
            for label, turn in turns.items():
                reports[label].append(turn(method.seconds))
        for label, own in reports.items():
            while target < math.inf and own[-1].to_target == math.inf and own[-1].trained < method.patience:
                own.append(turns[label](method.seconds))
    return reports


@contextmanager
def _warmed_up(trainer: Trainer, target: float, seed: int):
    """Gives a function that lets the trainer run for some seconds, and gives its report."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, trainer, target, seed))
    process.start()
    theirs.close()

    def turn(seconds: float) -> Report:
        ours.send(seconds)
        return ours.recv()

    try:
        ours.recv()
        yield turn
    finally:
        ours.close()
        process.join()


def _serve(connection, trainer: Trainer, target: float, seed: int) -> None:
    def next_turn(report: Report | None) -> float | None:
        with suppress(EOFError, ConnectionError):
            connection.send(report)
            return connection.recv()
        return None

    # A run's own lines stay out of the table. Warnings, such as that of running eagerly, still show.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    trainer(Clock(next_turn, target), seed)
