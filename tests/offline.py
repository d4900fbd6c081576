"""Runs a command where Ray can reach nothing: python -m tests.offline COMMAND ...

That is a network namespace with only loopback, and a temporary home with the file that keeps a Ray head from
asking cloud metadata services. Every test and benchmark that starts Ray goes through here. Linux only.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]


def offline(*command):
    return [sys.executable, __file__, *map(str, command)]


def is_offline():
    has_file = (Path.home() / "ray_bootstrap_config.yaml").exists()
    return has_file and [name for _, name in socket.if_nameindex()] == ["lo"]


def main(arguments):
    if arguments[0] != "--inside":
        os.execvp("unshare", [*UNSHARE, *offline("--inside", *arguments)])
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        os.environ |= {"RAY_worker_niceness": "0"}  # or other tests would starve the actors
        os.environ.pop("RAY_ADDRESS", None)
        assert is_offline()
        return subprocess.call(arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
