"""Picks the command, and turns errors into exit codes."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import rlkit
from rlkit import checks
from rlkit.cli import arena, clone, compare, doctor, evaluate, export, play, plot, record, sweep, train
from rlkit.errors import NotEnoughMemoryError, RlkitError, RlkitWarning, UsageError
from rlkit.output import DISK_FULL, tolerant_output
from rlkit.system import signals

_COMMANDS = {
    "train": train.train,
    "resume": train.resume,
    "eval": evaluate.main,
    "compare": compare.main,
    "arena": arena.main,
    "plot": plot.main,
    "play": play.main,
    "export": export.main,
    "sweep": sweep.main,
    "record": record.main,
    "clone": clone.main,
    "doctor": doctor.main,
}
_PRINTING_RESULTS = "eval", "compare", "arena"
_USAGE = """\
usage: rlkit COMMAND ...

  rlkit train ALGO --env ID --steps N   train an agent into a run folder
  rlkit resume RUN                      go on from a run's latest checkpoint
  rlkit eval RUN                        run a trained policy for whole episodes
  rlkit compare A B ...                 runs, functions and random play on the same episodes
  rlkit arena A B ...                   all pairs in a game, with results and ratings
  rlkit plot RUN ...                    learning curves, with bands over seeds
  rlkit play RUN                        watch a policy, record it, or play against it
  rlkit export RUN                      write a policy as ONNX
  rlkit sweep FILE.toml                 a grid or a search of settings, over seeds
  rlkit record POLICY --out DIR         keep a policy's episodes
  rlkit clone DIR --out WEIGHTS         fit an agent to them, for train --init
  rlkit doctor                          check this machine and its devices
  rlkit COMMAND --help                  list a command's settings
  rlkit --version"""


@tolerant_output()
def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0 for success, 1 for a failure, 2 for a usage error, 128 + N for signal N."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help", "--version"):
        print(rlkit.__version__ if args == ["--version"] else _USAGE)
        return 0 if args else 2
    try:
        checks.known("command", args[:1], _COMMANDS)
        # Handle signals during a sweep, so that its runs can save instead of being killed with it.
        on_signal = signals.handled(signals.interrupt) if args[0] == "sweep" else nullcontext()
        with on_signal, warnings.catch_warnings():
            warnings.simplefilter("default", RlkitWarning)
            warnings.showwarning = _show_warning
            _COMMANDS[args[0]](args[1:])
        if args[0] in _PRINTING_RESULTS:
            _require_output_written()
    except (RlkitError, OSError) as error:
        is_mistake = isinstance(error, UsageError | NotEnoughMemoryError)
        if "--debug" in args:
            traceback.print_exception(error)
        elif not is_mistake and error.__cause__ and not isinstance(error.__cause__, RlkitError):
            # Print only the cause's traceback, which points into the user's code. rlkit's would bury it.
            traceback.print_exception(error.__cause__)
        print(f"rlkit: {error}", file=sys.stderr)
        return 2 if is_mistake else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _require_output_written() -> None:
    """Raise if a full disk cut the results short. A closed pipe is fine: the reader wants no more."""
    sys.stdout.flush()
    if getattr(error := getattr(sys.stdout, "error", None), "errno", None) in DISK_FULL:
        raise RlkitError(f"The results could not be written: {error}")


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    """Prints rlkit's warnings without the source location, which is of no use to the user."""
    is_ours = issubclass(category, RlkitWarning)
    sys.stderr.write(
        f"rlkit: {message}\n"
        if is_ours
        else warnings.formatwarning(message, category, filename, lineno, line)
    )
