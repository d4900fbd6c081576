import sys

import pytest

from rlkit.cli.main import main


@pytest.fixture
def rlkit(capsys, monkeypatch):
    """Runs a command line in this process, for its exit code, output and errors."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return call
