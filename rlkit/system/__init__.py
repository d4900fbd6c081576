"""Code that depends on the machine. Every Linux-specific part has a portable fallback."""

import os
import sys


def uses_linux_apis() -> bool:
    """Returns False on macOS and Windows, and when RLKIT_PORTABLE=1 forces the portable fallbacks."""
    return sys.platform == "linux" and os.environ.get("RLKIT_PORTABLE") != "1"
