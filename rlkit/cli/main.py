"""Picks the command, and turns errors into exit codes."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import rlkit
from rlkit import checks
from rlkit.cli import clone, compare, doctor, evaluate, export, play, plot, record, resume, sweep, train
from rlkit.errors import NotEnoughMemoryError, RlkitError, RlkitWarning, UsageError

_COMMANDS = {
    "train": train.main,
    "resume": resume.main,
    "eval": evaluate.main,
    "compare": compare.main,
    "plot": plot.main,
    "play": play.main,
    "export": export.main,
    "sweep": sweep.main,
    "record": record.main,
    "clone": clone.main,
    "doctor": doctor.main,
}
_USAGE = """\
usage: rlkit COMMAND ...

  rlkit train ALGO --env ID --steps N   train an agent into a run folder
  rlkit resume RUN                      go on from a run's latest checkpoint
  rlkit eval RUN                        run a trained policy for whole episodes
  rlkit compare A B ...                 runs, functions and random play on the same episodes
  rlkit plot RUN ...                    learning curves, with bands over seeds
  rlkit play RUN                        watch a policy, or record it
  rlkit export RUN                      write a policy as ONNX
  rlkit sweep FILE.toml                 a grid or a search of settings, over seeds
  rlkit record POLICY --out DIR         keep a policy's episodes
  rlkit clone DIR --out WEIGHTS         fit an agent to them, for train --init
  rlkit doctor                          check this machine and its devices
  rlkit COMMAND --help                  list a command's settings
  rlkit --version"""


def main(argv: Sequence[str] | None = None) -> int:
    """0 is done, 2 the user's mistake, 1 a failure while running, and 130 or 143 a signal."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help", "--version"):
        print(rlkit.__version__ if args == ["--version"] else _USAGE)
        return 0 if args else 2
    # For my_module:MyEnv-v0, as under `python -m`.
    sys.path.insert(0, os.getcwd())
    try:
        checks.known("command", args[:1], _COMMANDS)
        with warnings.catch_warnings():
            warnings.simplefilter("default", RlkitWarning)
            warnings.showwarning = _show_warning
            _COMMANDS[args[0]](args[1:])
    except (RlkitError, OSError) as error:
        is_mistake = isinstance(error, UsageError | NotEnoughMemoryError)
        if "--debug" in args:
            traceback.print_exception(error)
        elif not is_mistake and error.__cause__ and not isinstance(error.__cause__, RlkitError):
            # The cause's traceback points into the user's own env, and ours would only bury it.
            traceback.print_exception(error.__cause__)
        print(f"rlkit: {error}", file=sys.stderr)
        return 2 if is_mistake else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _show_warning(
    message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    """Ours are for the user, who has no use for the line of rlkit that gave one."""
    is_ours = issubclass(category, RlkitWarning)
    sys.stderr.write(
        f"rlkit: {message}\n"
        if is_ours
        else warnings.formatwarning(message, category, filename, lineno, line)
    )
