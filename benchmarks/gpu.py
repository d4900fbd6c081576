"""Steps a second in each mode on one device, with the split of each batch's time.

The cells share one process, since importing torch and starting CUDA can take longer than a cell.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import Literal

import tyro

from gpu_cells import MODES, PARTS, Cell, Result, Sizes, Variant, WorkName, cells_of, measure

TITLES = (
    *("Work", "Mode", "Envs", "Variant", "Steps/s", "Batch, ms"),
    *(f"{part}, ms" for part in PARTS),
    *("Last return", "Start-up, s", "Notes"),
)


def results_of(cells: list[Cell], patience: float, *options) -> Iterator[tuple[Cell, Result]]:
    """After a cell that hangs, crashes or leaves CUDA unusable, the rest get a new process."""
    context, left = get_context("spawn"), list(cells)
    while left:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_measure_all, args=(theirs, left, *options))
        process.start()
        theirs.close()
        try:
            while left:
                result, goes_on = Result(note=f"FAILED: no result in {patience:g} s"), False
                try:
                    result, goes_on = ours.recv() if ours.poll(patience) else (result, False)
                except EOFError:
                    result = Result(note="FAILED: its process died")
                yield left.pop(0), result
                if not goes_on:
                    break
            else:
                process.join(patience)
        finally:
            process.kill()
            process.join()


def _measure_all(connection, cells: list[Cell], *options) -> None:
    for cell in cells:
        try:
            connection.send((measure(cell, *options), True))
        except Exception as error:
            traceback.print_exc()
            result = Result(note=f"FAILED: {type(error).__name__}: {error}".splitlines()[0][:200])
            connection.send((result, goes_on := "cuda" not in traceback.format_exc().lower()))
            if not goes_on:
                return


def row_of(cell: Cell, result: Result, alone: float | None) -> list[object]:
    def shown(number: float | None, form: str) -> str:
        return "" if number is None else format(number, form)

    share = f"{result.rate / alone:.0%} of the emulators alone" if alone and result.rate else ""
    return [
        *(cell.title, cell.mode, f"{cell.n_envs:,}", cell.variant, shown(result.rate, ",.0f")),
        *(shown(result.milliseconds.get(part), ",.1f") for part in ("batch", *PARTS)),
        shown(result.last_return, ".1f"),
        shown(result.start_up, ".1f"),
        "; ".join(filter(None, [share, result.note])),
    ]


def table_writer(out: Path | None) -> Callable[..., None]:
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "benchmark.md").write_text("")

    def write(*cells: object) -> None:
        print(line := f"| {' | '.join(map(str, cells))} |", flush=True)
        if out:
            with open(out / "benchmark.md", "a") as file:
                print(line, file=file)

    write(*TITLES)
    write(*["---"] * len(TITLES))
    return write


def main(
    works: tuple[WorkName, ...] = ("tensor-ppo", "pong", "tensor-dqn", "dqn", "sac", "cartpole"),
    modes: tuple[Literal[MODES], ...] = MODES,
    variants: tuple[Variant, ...] = ("captured",),
    device: str = "cuda",
    seconds: float = 3,
    patience: float = 90,
    profile: Literal["python", "kernels"] | None = None,
    out: Path | None = None,
    sizes: tyro.conf.OmitArgPrefixes[Sizes] = Sizes(),  # noqa: B008
) -> None:
    """Print a Markdown table. The times are those of one batch, and overlap outside serial and device mode.

    Args:
        works: the first and third run in device mode, and the rest in the other modes.
        modes: `emulators` is Pong with random actions and without rlkit, on as many workers as async has.
        seconds: of training for each figure, after any graphs have been built.
        patience: the seconds after which a cell counts as failed.
        profile: train on for a second under this profiler, and leave its report in --out.
        out: a folder, whose benchmark.md gets each row as it comes.
    """
    if not (cells := cells_of(works, modes, variants, sizes)):
        sys.exit("None of these works runs in any of these modes.")
    if profile and not out:
        sys.exit("--profile needs --out.")
    write, alone, failed = table_writer(out), {}, False
    for cell, result in results_of(cells, patience, device, seconds, profile, out):
        write(*row_of(cell, result, alone.get((cell.title, cell.n_envs))))
        failed |= result.rate is None
        if cell.mode == "emulators":
            alone[cell.title, cell.n_envs] = result.rate
    sys.exit(int(failed))


if __name__ == "__main__":
    tyro.cli(main)
