"""`python -m rlkit` is the `rlkit` command."""

import os
import sys

if __name__ == "__main__":
    # `python -m` has put the current folder first, where a stray file would pass for a library.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
    from rlkit.cli.main import main

    sys.exit(main())
