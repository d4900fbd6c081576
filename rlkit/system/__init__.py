"""All that depends on the machine. Each Linux-only means stands beside a portable one."""

import os
import sys


def uses_linux_apis() -> bool:
    """False on macOS and Windows, and wherever RLKIT_PORTABLE=1 forces their path."""
    return sys.platform == "linux" and os.environ.get("RLKIT_PORTABLE") != "1"
