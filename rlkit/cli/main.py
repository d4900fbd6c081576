"""Picks the command, and turns errors into exit codes."""

import os
import sys
import traceback
from collections.abc import Sequence

import rlkit
from rlkit import checks
from rlkit.cli import doctor, evaluate, train
from rlkit.errors import NotEnoughMemoryError, RlkitError, UsageError

_COMMANDS = {"train": train.main, "eval": evaluate.main, "doctor": doctor.main}
_USAGE = """\
usage: rlkit COMMAND ...

  rlkit train ppo --env ID --steps N    train an agent into a run folder
  rlkit eval RUN                        run a trained policy for whole episodes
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
